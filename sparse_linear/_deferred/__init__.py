"""`updates="deferred"`: the updater, its record of missed steps, and the guard."""

from sparse_linear._deferred import updater, views
from sparse_linear.optim._optimizer import observers
from sparse_linear.optim._updaters import kinds

kinds.insert(0, updater.deferred_updater)
observers.append(views.take_over_loaded_moments)

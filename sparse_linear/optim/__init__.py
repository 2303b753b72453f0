"""Optimizers and clipping for models that mix dense and row-sparse gradients."""

from sparse_linear._core.names import publish
from sparse_linear.optim._adagrad import Adagrad
from sparse_linear.optim._adam import Adam, AdamW
from sparse_linear.optim._clip import clip_grad_norm_, clip_grad_value_
from sparse_linear.optim._ftrl import FTRL
from sparse_linear.optim._sgd import SGD

__all__ = ["FTRL", "SGD", "Adagrad", "Adam", "AdamW", "clip_grad_norm_", "clip_grad_value_"]

publish(__name__, formerly="_algorithms")

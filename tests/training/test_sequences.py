"""Seeded runs of uses, in any order, of a factored gradient and a deferred weight.

Each use alone has its test elsewhere. Here one meets the state that the others have left.
"""

import copy
import random

import pytest
import torch
from support import batch_of, integers
from torch import nn
from torch.testing import assert_close

import sparse_linear as sl

pytestmark = [
    pytest.mark.usefixtures("defer_small_weights"),
    pytest.mark.filterwarnings("ignore:deferral is off"),
]

FEATURES, WIDTH = 400, 8
RULES = {"SGD": {"momentum": 0.9, "weight_decay": 0.1}, "AdamW": {}, "Adagrad": {}}


class Run:
    """A layer in training, with what its user has kept of it."""

    def __init__(self, package, rule, device, **options):
        torch.manual_seed(0)
        self.layer = sl.SparseLinear(FEATURES, WIDTH, False, dtype=torch.float64).to(device)
        self.weight = self.layer.weight
        self.optimizer = getattr(package, rule)([self.weight], 0.1, **RULES[rule], **options)
        self.backward()
        self.kept, self.view, self.state = self.grad.clone(), torch.zeros(()), {}

    @property
    def grad(self):
        return self.weight.grad

    def loss(self, entries=2, alpha=1):
        x = batch_of([entries, 1], FEATURES).to(self.weight.device)
        return (sl.addmm(None, x, self.weight, alpha=alpha) * self.integers(2, WIDTH)).sum()

    def integers(self, *shape):
        return integers(*shape, dtype=self.weight.dtype, device=self.weight.device)

    def backward(self, **options):
        (loss := self.loss(**options)).backward()
        return loss

    def step(self):
        self.optimizer.step()

    def next_step(self):
        self.optimizer.zero_grad()
        loss = self.backward()
        self.step()
        return loss

    def swap(self):
        self.kept, self.weight.grad = self.grad, self.kept

    def keep(self, **things):
        vars(self).update(things)

    def load(self):
        if self.state:
            self.layer.load_state_dict(self.state["layer"])
            self.optimizer.load_state_dict(copy.deepcopy(self.state["optimizer"]))

    def states(self):
        return {"layer": self.layer.state_dict(), "optimizer": self.optimizer.state_dict()}


def coo(run):
    return torch.sparse_coo_tensor(
        [[3, 3, 9]], run.integers(3, WIDTH), run.weight.shape, check_invariants=True
    )


SMALL_USES = {
    "backward": Run.backward,
    "long backward": lambda run: run.backward(entries=150),
    "scaled backward": lambda run: run.backward(alpha=2),
    "used twice": lambda run: (run.loss() + run.loss(entries=40)).backward(),
    "autograd.grad": lambda run: run.keep(kept=torch.autograd.grad(run.loss(), run.weight)[0]),
    "step": Run.step,
    "next step": Run.next_step,
    "zero_grad": lambda run: run.optimizer.zero_grad(set_to_none=False),
    "norm": lambda run: run.grad.norm(1),
    "clip": lambda run: nn.utils.clip_grad_value_(run.weight, 2, foreach=True),
    "scale": lambda run: run.grad.mul_(-2).dim(),
    "scale the data": lambda run: run.grad.data.div_(2).dim(),
    "add itself": lambda run: run.grad.add_(run.grad).dim(),
    "add rows": lambda run: run.grad.add_(coo(run)).dim(),
    "add the kept": lambda run: run.grad.add_(run.kept).dim(),
    "add to the kept": lambda run: run.kept.add_(run.grad).dim(),
    "copy the kept": lambda run: run.grad.copy_(run.kept).dim(),
    "scale the kept": lambda run: run.kept.mul_(2).dim(),
    "zero the kept": lambda run: run.kept.zero_().dim(),
    "keep it": lambda run: run.keep(kept=run.grad),
    "keep an alias": lambda run: run.keep(kept=run.grad.detach()),
    "keep a clone": lambda run: run.keep(kept=run.grad.clone()),
    "keep a sum": lambda run: run.keep(kept=run.grad + run.kept),
    "keep a clamp": lambda run: run.keep(kept=run.grad.clamp(-1, 1)),
    "swap": Run.swap,
    "read": lambda run: run.grad.abs(),
    "read the kept": lambda run: run.kept.abs(),
}
WIDE_USES = {
    "keep a view": lambda run: run.keep(view=run.grad[3]),
    "keep a view of the kept": lambda run: run.keep(view=run.kept.T),
    "write to the view": lambda run: run.view.add_(1).clone(),
    "drop the view": lambda run: run.keep(view=torch.zeros(())),
    "write a row": lambda run: run.grad[5].add_(1).clone(),
    "write a row of the kept": lambda run: run.kept[5].add_(1).clone(),
    "set the data": lambda run: setattr(run.grad, "data", run.kept * 2),
    "share the data": lambda run: setattr(run.grad, "data", run.kept),
    "penalty": lambda run: (run.loss() + run.weight.sum()).backward(),
    "read the weight": lambda run: run.weight.detach().clone(),
    "read a row of the weight": lambda run: run.weight[7].detach().clone(),
    "write a row of the weight": lambda run: run.weight.data[7].fill_(1).clone(),
    "keep a view of the weight": lambda run: run.keep(view=run.weight.data[7]),
    "new rate": lambda run: run.optimizer.param_groups[0].update(lr=torch.rand(()).item() / 8),
    "save": lambda run: run.keep(state=copy.deepcopy(run.states())),
    "load": Run.load,
}
USES = SMALL_USES | WIDE_USES


def results_of(run, names):
    found = [USES[name](run) for name in names]
    found += [each + 0 for each in (run.grad, run.kept, run.view, run.weight)]
    return [each for each in found if each is not None]


def check(names, rule="SGD", device="cpu", updates="deferred"):
    got = results_of(Run(sl.optim, rule, device, updates=updates), names)
    want = results_of(Run(torch.optim, rule, device), names)
    assert_close(got, want, rtol=1e-5, atol=1e-6, msg=lambda details: f"{names}\n{details}")


def drawn(seed):
    """A few kinds of use, many times each, reach rarer states than all the kinds once."""
    choose = random.Random(seed)
    kinds = ["backward", *choose.sample([*SMALL_USES], 6), *choose.sample([*WIDE_USES], seed % 4)]
    return choose.choices(kinds, k=16)


@pytest.mark.parametrize("updates", ["dense", "deferred"])
@pytest.mark.parametrize("rule", RULES)
def test_any_run_of_uses_equals_pytorch_s(device, rule, updates):
    for seed in range(30):
        check(drawn(seed), rule, device, updates)


@pytest.mark.parametrize("before", ["long backward", "scaled backward", "norm", "add rows"])
def test_a_gradient_of_rows_and_factors_can_be_added_to_itself(device, before):
    check([before, "long backward", "backward", "add itself"], device=device)

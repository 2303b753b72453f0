"""A step that native code repeats has the bits, and the errors, of the loops in Python."""

import copy
import random

import pytest
import torch
from interrupts import is_interrupted
from support import batch_of
from torch import nn
from torch.testing import assert_close

import sparse_linear as sl
from sparse_linear._core.native import cpu_module

RULES = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1, "updates": "lazy"}),
    ("SGD", {"momentum": 0.9, "dampening": 0.5}),
    ("Adagrad", {"lr_decay": 0.1}),
    ("Adagrad", {"rowwise": True, "weight_decay": 0.1}),
    ("Adam", {"amsgrad": True, "updates": "lazy"}),
    ("AdamW", {"maximize": True}),
    ("FTRL", {"l1": 0.1}),
]
each_rule = pytest.mark.parametrize(("name", "options"), RULES, ids=str)


class Run:
    def __init__(self, repeats, name="AdamW", options=(), dtype=torch.float32):
        torch.manual_seed(0)
        tables = [sl.SparseLinear(50, 6, bias, dtype=dtype) for bias in (False, False, True)]
        self.model = nn.ModuleList([*tables, nn.Linear(6, 2, dtype=dtype)])
        self.weight, self.bias = tables[2].parameters()
        groups = [
            {"params": self.model[:3].parameters()},
            {"params": self.model[3].parameters(), "lr": 0.01},
        ]
        self.optimizer = getattr(sl.optim, name)(groups, 0.1, **dict(options))
        self.repeats, self.steps = repeats, 0

    def backward(self):
        torch.manual_seed(self.steps)
        out = sum(table(batch_of([3, 0, 9], 50)) for table in self.model[:3])
        self.model[3](out).sin().sum().backward()

    def step(self):
        self.optimizer._may_repeat &= self.repeats
        self.optimizer.step()
        self.steps += 1

    def train(self, steps):
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.backward()
            self.step()
        return self

    def everything(self):
        return copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict()["state"]))


@pytest.fixture
def repeated(monkeypatch):
    """What native code has answered, each time that it was offered a step."""
    answers, repeat_step = [], cpu_module.repeat_step

    def offer(*arguments):
        answers.append(repeat_step(*arguments))
        return answers[-1]

    monkeypatch.setattr(cpu_module, "repeat_step", offer)
    torch.set_num_threads(3)
    return answers


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@each_rule
def test_later_steps_are_repeated(repeated, name, options, dtype):
    got, want = (Run(repeats, name, options, dtype).train(8) for repeats in (True, False))
    assert repeated == [True] * 6
    assert_close(got.everything(), want.everything(), rtol=0, atol=0)


def replace_state(run):
    state = run.optimizer.state[run.weight]
    state.update({name: value * 2 for name, value in state.items() if value is not None})


def step_by_another(run):
    sl.optim.Adagrad([run.weight]).step()


def share_a_count(run):
    first, second = (run.optimizer.state[p] for p in run.model[3].parameters())
    if "step" in first:
        second["step"] = first["step"]


def list_twice(run):
    parameters = run.optimizer.param_groups[1]["params"]
    parameters.pop() if len(parameters) > 2 else parameters.append(parameters[0])


def switch(key, values):
    def change(run):
        group = run.optimizer.param_groups[0]
        if key in group and type(run.optimizer) is not sl.optim.FTRL:
            group[key] = values[run.steps % 2]

    return change


CHANGES = {
    "accumulate": Run.backward,
    "clip": lambda run: nn.utils.clip_grad_norm_(run.model.parameters(), 0.1),
    "scale": lambda run: run.weight.grad.mul_(0.5),
    "write": lambda run: run.weight.grad[7].fill_(1),
    "zero": lambda run: run.optimizer.zero_grad(False),
    "dense": lambda run: setattr(run.weight, "grad", run.weight.grad + 1),
    "COO": lambda run: setattr(run.weight, "grad", (run.weight.grad + 0).to_sparse(1)),
    "strided": lambda run: setattr(run.bias, "grad", run.bias.grad.repeat(2)[::2]),
    "negated": lambda run: setattr(run.bias, "grad", run.bias.grad._neg_view()),
    "no gradient": lambda run: setattr(run.weight, "grad", None),
    "new data": lambda run: setattr(run.weight, "data", run.weight.data * 2),
    "transposed data": lambda run: setattr(run.weight, "data", run.weight.data.T.contiguous().T),
    "new state": replace_state,
    "no state": lambda run: run.optimizer.state.pop(run.bias, None),
    "load": lambda run: run.optimizer.load_state_dict(run.everything_of_optimizer),
    "lr": switch("lr", (0.2, torch.tensor(0.05))),
    "updates": switch("updates", ("lazy", "dense")),
    "another optimizer": step_by_another,
    "one count": share_a_count,
    "listed twice": list_twice,
}


def train_with(run, changes):
    run.train(3)
    for change in changes:
        run.everything_of_optimizer = copy.deepcopy(run.optimizer.state_dict())
        run.optimizer.zero_grad()
        run.backward()
        CHANGES[change](run)
        run.step()
        run.train(3)
    return run.everything()


@pytest.mark.parametrize("change", CHANGES)
@each_rule
def test_a_change_before_a_step_is_seen(repeated, name, options, change):
    got, want = (train_with(Run(each, name, options), [change] * 2) for each in (True, False))
    assert True in repeated
    assert_close(got, want, rtol=0, atol=0)


@each_rule
def test_changes_in_any_order(name, options):
    changes = random.Random(name).sample([*CHANGES], len(CHANGES))
    got, want = (train_with(Run(each, name, options), changes) for each in (True, False))
    assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda run: setattr(run.model[3].bias.grad, "data", torch.ones(1, 2)),
        lambda run: setattr(run.model[3].bias.grad, "data", torch.ones(2).double()),
        lambda run: setattr(run.weight.grad, "data", torch.ones(49, 6)),
        lambda run: run.optimizer.param_groups[1].update(lr=float("nan")),
        lambda run: run.optimizer.state[run.bias].pop("exp_avg"),
    ],
    ids=["shape", "type", "rows", "option", "state"],
)
def test_an_error_is_python_s_and_changes_nothing(spoil):
    messages = set()
    for run in (Run(repeats).train(4) for repeats in (True, False)):
        spoil(run)
        before = run.everything()
        with pytest.raises(ValueError, match=r"gradient of shape|lr|also needs") as error:
            run.step()
        messages.add(str(error.value))
        assert_close(run.everything(), before, rtol=0, atol=0)
    assert len(messages) == 1


@pytest.mark.parametrize("change", ["write", "COO"])
def test_a_gradient_that_would_be_refused_is_not_offered(repeated, change):
    run = Run(True)
    for _ in range(5):
        run.optimizer.zero_grad()
        run.backward()
        CHANGES[change](run)
        run.step()
    assert not repeated


def test_autograd_sees_a_repeated_step(repeated):
    run = Run(True).train(3)
    loss = run.model[3](torch.ones(6, requires_grad=True)).sum()
    run.step()
    assert repeated[-1]
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_ctrl_c_leaves_a_repeated_step_whole_or_untaken():
    states = [Run(True).train(3).everything()]
    (run := Run(True).train(3)).step()
    states.append(run.everything())
    for line in range(1000):
        run = Run(True).train(3)
        was_interrupted = is_interrupted(run.step, line)
        count = run.optimizer.state[run.weight]["step"]
        assert_close(run.everything(), states[int(count) - 3], rtol=0, atol=0)
        if not was_interrupted:
            break
    assert 5 < line < 999

"""Tables that share a step get the bits that each would get from an optimizer of its own."""

import itertools
import threading

import pytest
import torch
from interrupts import is_interrupted
from torch.testing import assert_close

import sparse_linear as sl
from sparse_linear._core.native import cpu_module
from sparse_linear.optim._sgd import SgdRule

pytestmark = pytest.mark.usefixtures("defer_small_weights")

RULES = [
    ("SGD", {"momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1}),
    ("Adagrad", {"lr_decay": 0.1}),
    ("Adagrad", {"rowwise": True}),
    ("AdamW", {}),
]


class Run:
    def __init__(self, is_shared, name="AdamW", tables=None, **options):
        torch.manual_seed(0)
        self.tables = tables() if tables else [sl.Embedding(500, width) for width in (40, 3, 16, 9)]
        weights = [table.weight for table in self.tables]
        groups = [weights] if is_shared else [[weight] for weight in weights]
        options = {"updates": "deferred"} | options
        self.optimizers = [getattr(sl.optim, name)(group, 0.1, **options) for group in groups]
        self.random = torch.Generator().manual_seed(0)

    def backward(self):
        for table in self.tables:
            table.zero_grad()
            table(torch.randint(500, (300,), generator=self.random)).sin().sum().backward()
        return self

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()
        return self

    def train(self, steps):
        for _ in range(steps):
            self.backward().step()
        return self

    def everything(self):
        states = [
            state for each in self.optimizers for state in each.state_dict()["state"].values()
        ]
        return [
            (table.weight.detach(), state) for table, state in zip(self.tables, states, strict=True)
        ]


@pytest.fixture
def calls(monkeypatch):
    """What each shared call has returned. A test may set what happens just before one."""
    update_all = cpu_module.update_all

    class Calls(list):
        def before(self):
            pass

        def __call__(self, *steps):
            self.before()
            self.append(update_all(*steps))
            return self[-1]

    monkeypatch.setattr(cpu_module, "update_all", seen := Calls())
    monkeypatch.setattr(cpu_module, "repeat_step", lambda *_: False)  # see test_repeated_step.py
    torch.set_num_threads(3)
    return seen


@pytest.mark.parametrize("updates", ["dense", "deferred", "lazy"])
@pytest.mark.parametrize(("name", "options"), RULES, ids=str)
def test_one_call_steps_them_all(calls, name, options, updates):
    got, want = (Run(shared, name, updates=updates, **options).train(12) for shared in (1, 0))
    assert_close(got.everything(), want.everything(), rtol=0, atol=0)
    if name != "Adagrad" or updates != "deferred":  # that has nothing to defer
        assert [len(each) for each in calls] == [4] * 11
    assert ([False] * 4 in calls) == (name == "AdamW" and updates == "deferred")


def test_16_bit_tables_round_as_they_would_alone(calls):
    def tables():
        return [sl.Embedding(500, 16, dtype=torch.bfloat16) for _ in range(3)]

    got, want = (Run(shared, "SGD", tables, updates="dense").train(4) for shared in (1, 0))
    assert_close(got.everything(), want.everything(), rtol=0, atol=0)
    assert len(calls) == 3


def test_views_of_one_tensor_are_stepped_in_order(calls):
    def tables():
        memory = torch.randn(503, 16)
        return [sl.Embedding(500, 16, _weight=memory[at : at + 500]) for at in range(4)]

    got, want = (Run(shared, tables=tables, updates="dense").train(9) for shared in (1, 0))
    assert_close(got.everything(), want.everything(), rtol=0, atol=0)
    assert len(calls) == 8


def test_a_table_that_is_listed_twice_takes_two_steps():
    got, want = runs = [Run(shared).train(1) for shared in (1, 0)]
    for run in runs:
        run.optimizers[-1].param_groups[0]["params"].append(run.tables[-1].weight)
        run.train(4)
    assert_close([t.weight for t in got.tables], [t.weight for t in want.tables], rtol=0, atol=0)


def test_a_checkpoint_by_a_signal_s_handler_loses_no_waiting_step(calls):
    got, want = (Run(shared, "SGD", momentum=0.9).train(3).backward() for shared in (1, 0))
    calls.before = got.tables[1].state_dict
    want.tables[1].state_dict()
    assert_close(got.step().everything(), want.step().everything(), rtol=0, atol=0)
    assert calls[-1] == [True, False, True, True]


@pytest.mark.parametrize("steps_too", [False, True])
def test_another_thread_may_use_a_table_while_its_step_waits(calls, steps_too):
    def use(run):
        run.out = run.tables[0](torch.arange(500))
        if steps_too:
            run.tables[0].zero_grad()
            run.tables[0](torch.tensor([7])).sum().backward()
            for table in run.tables[1:]:
                table.zero_grad()
            run.step()

    got, want = (Run(shared, "SGD", momentum=0.9).train(3).backward() for shared in (1, 0))
    calls.before = lambda: use(got)
    gradients = [table.weight.grad for table in want.tables]
    use(want)
    for table, gradient in zip(want.tables, gradients, strict=True):
        table.weight.grad = gradient
    for run in (got, want):
        run.step().optimizers[0].zero_grad()
        run.out.sum().backward()
        run.optimizers[0].step()
    assert_close(got.everything(), want.everything())


def test_the_call_waits_for_a_lock_and_releases_it():
    lock, order = threading.Lock(), []
    weight, rule = torch.ones(2, 1), SgdRule(1.0, 1.0, 0.0, 0.0, 1.0, False)
    deferral = cpu_module.History(), torch.zeros(2, dtype=torch.int32)
    arguments = ((weight, None, None, None), (None, weight.clone()), rule, False, None, *deferral)
    lock.acquire()
    reader = threading.Timer(0.05, lambda: (order.append(weight.sum().item()), lock.release()))
    reader.start()
    cpu_module.update_all((arguments, lock, 0))
    reader.join()
    assert (order, weight.sum().item(), lock.locked()) == ([2], 0, False)
    with pytest.raises(TypeError):
        cpu_module.update_all(((None, *arguments[1:]), lock, 1))
    assert not lock.locked()


def is_same(first, second):
    pairs = zip([first[0], *first[1].values()], [second[0], *second[1].values()], strict=True)
    return all(torch.equal(*pair) for pair in pairs)


@pytest.mark.parametrize("updates", ["dense", "deferred"])
def test_each_takes_an_interrupted_step_whole_or_not_at_all(updates):
    def ready():
        return (
            Run(True, tables=lambda: [sl.Embedding(500, 2) for _ in range(2)], updates=updates)
            .train(2)
            .backward()
        )

    ends, outcomes = [ready().everything(), ready().step().everything()], set()
    for line in itertools.count():
        if not is_interrupted((run := ready()).step, line):
            break
        for at, got in enumerate(run.everything()):
            outcomes.add(tuple(is_same(got, end[at]) for end in ends))
    assert outcomes == {(True, False), (False, True)}


def test_an_error_in_one_thread_is_raised_and_stops_only_its_own_step(calls):
    got, want = (Run(True, "Adagrad", updates="dense").train(2).backward() for _ in range(2))
    terms = got.tables[2].weight.grad.terms
    terms.factors = (terms.factors[0]._replace(offsets=terms.factors[0].offsets + 1),)
    want.tables[2].weight.grad = None
    with pytest.raises(cpu_module.MalformedBatch):
        got.step()
    assert_close(got.everything(), want.step().everything(), rtol=0, atol=0)

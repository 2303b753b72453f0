"""A step straight from a gradient's factors has the same bits, whichever way it is taken."""

import itertools
import random

import pytest
import torch
from support import DTYPES, assert_equal, batch_of, integers
from torch.testing import assert_close

import sparse_linear as sl
from sparse_linear._core import strategies
from sparse_linear._core.native import cpu_module

pytestmark = pytest.mark.usefixtures("defer_small_weights")

RULES = [
    ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
    ("Adagrad", {}),
    ("Adagrad", {"rowwise": True}),
    ("AdamW", {}),
    ("FTRL", {"l1": 0.1}),
]


def trained(name, options, batches, width, dtype, device="cpu", sparse_grad=False):
    torch.manual_seed(0)
    layer = sl.SparseLinear(batches[0].shape[1], width, False, sparse_grad=sparse_grad)
    optimizer = getattr(sl.optim, name)(layer.to(device, dtype).parameters(), 0.1, **options)
    for x in batches:
        optimizer.zero_grad()
        upstream = integers(len(x), width, dtype=dtype, device=device)
        layer(x.to(device)).backward(-upstream if options.get("maximize") else upstream)
        optimizer.step()
    return [layer.weight, *optimizer.state[layer.weight].values()]


@pytest.mark.parametrize(
    ("width", "dtype"), [(1, DTYPES[0]), (5, DTYPES[1]), (40, DTYPES[0]), (70, DTYPES[3])], ids=str
)
@pytest.mark.parametrize("updates", ["dense", "deferred", "lazy"])
@pytest.mark.parametrize(("name", "options"), RULES, ids=str)
@pytest.mark.filterwarnings("ignore:deferral is off .* torch.bfloat16")
def test_the_fused_step_has_the_bits_of_the_step_on_rows(
    device, name, options, updates, width, dtype
):
    options = options if name == "FTRL" else options | {"updates": updates}
    batches = [batch_of(lengths, 300) for lengths in ([9, 0, 60], [0], [], [200, 3])]
    got, want = (trained(name, options, batches, width, dtype, device, flag) for flag in (0, 1))
    assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("updates", ["dense", "deferred", "lazy"])
@pytest.mark.parametrize(("name", "options"), [*RULES, ("SGD", {"momentum": 0.9})], ids=str)
def test_each_narrow_width_steps_as_float64_does(instruction_set, name, options, updates):
    options = options if name == "FTRL" else options | {"updates": updates}
    batches = [batch_of([9, 0, 20], 300) for _ in range(4)]
    for width in range(1, 19):
        got, want = (trained(name, options, batches, width, dtype) for dtype in DTYPES[:2])
        assert_close(got, want, check_dtype=False, rtol=1e-4, atol=1e-5)
        if name != "FTRL":  # this option takes the general loop
            general = trained(name, options | {"maximize": True}, batches, width, torch.float32)
            assert_close(got, general, rtol=0, atol=0)


@pytest.mark.parametrize("updates", ["dense", "deferred", "lazy"])
def test_a_batch_far_larger_than_the_weight_is_summed_at_once(updates):
    x = sl.one_hot(torch.randint(90, (4096,)), 100)
    layer = sl.SparseLinear(100, 64)
    optimizer = sl.optim.AdamW(layer.parameters(), updates=updates)
    upstream = integers(4096, 64)
    layer(x).backward(upstream)
    assert sum(part.nbytes for part in layer.weight.grad.terms.parts()) < 2 * layer.weight.nbytes
    layer(x).backward(upstream)
    assert_equal(layer.weight.grad.clone(), 2 * x.to_dense().T @ upstream)
    optimizer.step()
    arguments = ("AdamW", {"updates": updates}, [x, x], 64, torch.float32, "cpu")
    assert_close(trained(*arguments), trained(*arguments, sparse_grad=True), rtol=0, atol=0)


def assert_every_strategy_agrees(*arguments):
    torch.set_num_threads(2)
    want = trained(*arguments, sparse_grad=True)
    for method, rest in itertools.product(
        cpu_module.methods, ("serial,reach=3", "parallel,reach=0")
    ):
        strategies.pin(cpu_module, f"{method},{rest}")
        assert_close(trained(*arguments), want, rtol=0, atol=0)


def unsorted_and_sorted(lengths, features, scale=1):
    batches = [batch_of(lengths, features) for _ in range(2)]
    batches += [x.coalesce() for x in batches]
    return [x.with_values(torch.randn(x.nnz) * scale) for x in batches]


@pytest.mark.parametrize("width", [1, 3, 16, 24, 44, 70, 130, 257, 1100])
@pytest.mark.parametrize("updates", ["dense", "deferred", "lazy"])
def test_every_strategy_gives_the_same_step(instruction_set, updates, width):
    batches = unsorted_and_sorted([900, 0, 5, 300], 200_000 // max(width, 8))
    assert_every_strategy_agrees("AdamW", {"updates": updates}, batches, width, torch.float32)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("name", "options"), RULES, ids=str)
def test_every_strategy_agrees_for_each_rule_and_type(instruction_set, name, options, dtype):
    batches = unsorted_and_sorted([90, 0, 5, 30], 100)
    assert_every_strategy_agrees(name, options, batches, 131, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("width", [1, 2, 3, 7, 13, 26])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"updates": "lazy", "amsgrad": True}),
        ("SGD", {"updates": "lazy", "momentum": 0.9, "weight_decay": 0.1}),
        ("Adagrad", {"updates": "lazy", "weight_decay": 0.1}),
        ("FTRL", {"l1": 0.1}),
    ],
    ids=str,
)
def test_a_pass_over_all_rows_changes_only_the_touched(
    instruction_set, name, options, width, dtype
):
    batches = unsorted_and_sorted([500, 0, 5, 400], 601)
    assert_every_strategy_agrees(name, options, batches, width, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("width", [1, 3, 8])
@pytest.mark.parametrize("rows", [2, 300], ids=["whole", "in parts"])
@pytest.mark.parametrize(
    ("tinies", "slope"),
    [(0, 1), (0, -1), (1, -1e-3), (1, -1e-30)],
    ids=["zero", "minus zero", "denormal", "underflow"],
)
def test_a_row_whose_gradient_is_zero_is_still_touched(
    instruction_set, tinies, slope, rows, width, dtype
):
    x = sl.multi_hot(torch.arange(0, 301, 2).repeat(rows, 1), 301)
    x = x.with_values(torch.full((x.nnz,), tinies * torch.finfo(dtype).tiny, dtype=dtype))
    want = torch.ones(301, width, dtype=dtype)
    want[::2] = 0.5
    torch.set_num_threads(2)
    signs = set()
    for method in cpu_module.methods:
        strategies.pin(cpu_module, f"{method},parallel")
        weight = torch.ones_like(want, requires_grad=True)
        optimizer = sl.optim.AdamW([weight], lr=1, weight_decay=0.5, updates="lazy")
        moment = torch.full_like(want, -0.0)
        optimizer.state[weight] = {"step": 1, "exp_avg": moment, "exp_avg_sq": want.clone()}
        sl.addmm(None, x, weight).backward(torch.full((rows, width), slope, dtype=dtype))
        optimizer.step()
        assert_equal(weight.detach(), want)
        signs.add(optimizer.state[weight]["exp_avg"].signbit().numpy().tobytes())
    assert len(signs) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_parts_that_cancel_to_a_flushed_denormal_are_still_touched(instruction_set, dtype):
    x = sl.multi_hot(torch.arange(0, 301, 2).repeat(300, 1), 301)
    upstream, tiny = torch.zeros(300, 1, dtype=dtype), torch.finfo(dtype).tiny
    upstream[0], upstream[-1] = 2 * tiny, -2.5 * tiny
    weight = torch.ones(301, 1, dtype=dtype, requires_grad=True)
    optimizer = sl.optim.AdamW([weight], lr=1, weight_decay=0.5, updates="lazy")
    torch.set_num_threads(1)  # a new worker would keep the flushing for good
    torch.set_flush_denormal(True)
    try:
        sl.addmm(None, x, weight).backward(upstream)
        optimizer.step()
    finally:
        torch.set_flush_denormal(False)
    assert weight.flatten().tolist() == [0.5, 1] * 150 + [0.5]


@pytest.mark.parametrize(("width", "used"), [(1, 3000), (1, 99), (6, 2000), (9, 2900)])
@pytest.mark.parametrize("updates", ["dense", "deferred", "lazy"])
@pytest.mark.parametrize(("name", "options"), RULES, ids=str)
def test_a_step_on_sums_in_parts(name, options, updates, width, used):
    options = options if name == "FTRL" else options | {"updates": updates}
    batches = [
        batch_of([400] * 90, 3001, columns=torch.randint(used, (36_000,)) + k) for k in (0, 1)
    ]
    batches = [x.with_values(torch.randn(x.nnz)) for x in batches]
    torch.set_num_threads(1)
    want = trained(name, options, batches, width, torch.float32, sparse_grad=True)
    torch.set_num_threads(3)
    strategies.pin(cpu_module, "parallel")
    assert_close(trained(name, options, batches, width, torch.float32), want, rtol=0, atol=0)
    steps = {choice[8] for choice in cpu_module.chosen_strategies() if "step" in choice[0]}
    assert steps == {"parts"}


def assert_hashing_agrees(name, options, x, width, threads):
    batches = [x.with_values(torch.randn(x.nnz)) for _ in range(2)]
    torch.set_num_threads(threads)
    strategies.pin(cpu_module, "buckets")
    want = trained(name, options, batches, width, torch.float32)
    strategies.pin(cpu_module, "hashed,parallel")
    assert_close(trained(name, options, batches, width, torch.float32), want, rtol=0, atol=0)
    return {choice[8] for choice in cpu_module.chosen_strategies() if "step" in choice[0]}


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("updates", ["deferred", "lazy"])
@pytest.mark.parametrize(("name", "options"), RULES[1:4], ids=str)
def test_a_hashed_step_of_each_width(instruction_set, name, options, updates, index_type):
    x = batch_of([300, 0, 1, 17, 150], 2001, index_type=index_type)
    for width in range(1, 33):
        used = assert_hashing_agrees(name, options | {"updates": updates}, x, width, 1 + width % 5)
        assert used == {"hashed"}


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("entries", [0, 1, 65_535, 65_536])
@pytest.mark.parametrize(
    "spread",
    [
        pytest.param(lambda k: k, id="distinct"),
        pytest.param(lambda k: k * 0 + 999_999, id="one column"),
        pytest.param(lambda k: k % 90 * 10_946, id="colliding"),  # a Fibonacci number
        pytest.param(lambda k: torch.randint_like(k, 1_000_000), id="random"),
    ],
)
def test_a_hashed_step_up_to_its_most_entries(spread, entries, threads):
    columns = spread(torch.arange(entries))
    x = batch_of([entries // 2, entries - entries // 2], 1_000_000, columns=columns)
    used = assert_hashing_agrees("Adagrad", {}, x, 2, threads)
    assert ("hashed" in used) == (entries < 65_536)


@pytest.mark.parametrize("features", [1, 2, 7, 64, 65])
@pytest.mark.parametrize("updates", ["dense", "deferred", "lazy"])
@pytest.mark.parametrize(("name", "options"), RULES, ids=str)
def test_every_strategy_agrees_when_a_batch_has_every_column(name, options, updates, features):
    options = options if name == "FTRL" else options | {"updates": updates}
    columns = torch.arange(features).flip(0).repeat(2)
    x = batch_of([features - 1, 0, features + 1], features, columns=columns)
    batches = [x.with_values(torch.randn(x.nnz)) for _ in range(3)]
    for width in (1, 3, 20):
        assert_every_strategy_agrees(name, options, batches, width, torch.float32)


@pytest.mark.parametrize("seed", range(40))
def test_every_strategy_agrees_on_a_random_problem(seed):
    rng = random.Random(seed)
    name, options = rng.choice(RULES)
    updates = {} if name == "FTRL" else {"updates": rng.choice(["dense", "deferred", "lazy"])}
    features, rows, longest, width = (int(most ** rng.random()) for most in (5000, 200, 200, 70))
    index_type = rng.choice([torch.int32, torch.int64])
    lengths = [rng.randint(0, longest) for _ in range(rows)]
    batches = [batch_of(lengths, features, index_type=index_type) for _ in range(3)]
    batches = [x.with_values(torch.randn(x.nnz)) for x in (*batches, batches[0].coalesce())]
    assert_every_strategy_agrees(name, options | updates, batches, width, torch.float32)


def test_every_strategy_agrees_when_later_rows_have_other_columns_than_the_first():
    spans = [(0, 2000)] * 9 + [(0, 400), (1600, 2000), (900, 1100), (0, 1200), (800, 2000)] * 3
    columns = torch.cat([torch.randint(*span, (300,)).sort().values for span in spans])
    x = batch_of([300] * len(spans), 2000, columns=columns)
    batches = [x.with_values(torch.randn(x.nnz))]
    assert_every_strategy_agrees("Adagrad", {}, batches, 2, torch.float32)


@pytest.mark.parametrize("width", [1, 16, 70])
@pytest.mark.parametrize("last", [[1, 1], [2, 0], [0, 2]], ids=str)
def test_one_entry_in_each_row_or_only_as_many_in_all(instruction_set, last, width):
    x = batch_of([1] * 9000 + last, 2400)
    weight, upstream = integers(2400, width), integers(len(x), width)
    want = x.to_dense() @ weight, weight - x.to_dense().T @ upstream
    torch.set_num_threads(2)
    for method, reach in itertools.product(("rows", "twice", "buckets", "transposed"), (0, 3)):
        strategies.pin(cpu_module, f"{method},parallel,reach={reach}")
        optimizer = sl.optim.SGD([moved := weight.clone().requires_grad_()], 1.0)
        (out := sl.addmm(None, x, moved)).backward(upstream)
        optimizer.step()
        assert_close((out, moved), want, rtol=0, atol=0)


def test_every_strategy_keeps_a_sum_s_denormal_terms(instruction_set):
    batches = unsorted_and_sorted([30] * 9, 40, scale=1e-38)
    assert_every_strategy_agrees("SGD", {"momentum": 0.9}, batches, 40, torch.float32)


def test_every_strategy_agrees_when_a_few_columns_have_most_entries():
    columns = torch.tensor([0, 1, 2, 3, 4996, 4997, 4998, 4999]).repeat(17_000)
    x = batch_of([8] * 17_000, 5000, columns=columns)
    batches = [x.with_values(torch.randn(x.nnz))]
    assert_every_strategy_agrees("Adagrad", {}, batches, 17, torch.float32)


@pytest.mark.parametrize(("lengths", "is_by_columns"), [([1] * 60_000, False), ([600] * 100, True)])
def test_many_short_rows_are_not_visited_for_each_block(lengths, is_by_columns):
    strategies.pin(cpu_module, "guess")
    trained("Adagrad", {}, [batch_of(lengths, 20_000).coalesce()], 80, torch.float32)
    assert ("columns" in {choice[8] for choice in cpu_module.chosen_strategies()}) == is_by_columns

"""Every CPU strategy gives the right answer, and the same bits as the others."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_equal, batch_of, computed, expected, operands, run_python

import sparse_linear as sl
from sparse_linear._core import strategies
from sparse_linear._core.native import cpu_module

SWITCHES = ["serial,cached,reach=0", "parallel,streamed,reach=1", "parallel,cached,reach=3"]
PINS = [",".join(pin) for pin in itertools.product(cpu_module.methods, SWITCHES)]


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize(
    ("width", "dtype"),
    [
        *((width, torch.float32) for width in (1, 2, 3, 5, 12, 16, 17, 36, 44, 50, 64, 300, 1100)),
        *((3, torch.float64), (70, torch.float64), (5, torch.float16), (160, torch.bfloat16)),
    ],
    ids=str,
)
def test_each_strategy(instruction_set, width, dtype, is_sorted):
    torch.set_num_threads(2)
    x = batch_of([0, 1, 3, 400, 0, 9, 150, 2], 200_000 // max(width, 20), dtype=dtype)
    x = x.coalesce() if is_sorted else x
    exact = operands(x, width, "cpu")
    real = operands(x.with_values(torch.randn(x.nnz).to(dtype)), width, "cpu", torch.randn)
    want, first, methods = expected(*exact), computed(*real), set()
    for pin in PINS:
        strategies.pin(cpu_module, pin)
        for arguments, answers in ((exact, want), (real, first)):
            for got, answer in zip(computed(*arguments), answers, strict=True):
                assert_equal(got, answer, pin)
        assert_equal(computed(*real, sparse_grad=True).of_weight, first.of_weight, pin)
        methods |= {choice[8] for choice in cpu_module.chosen_strategies()}
    assert len(methods) >= 3


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("width", [0, 1, 7, 64])
def test_few_features_give_exactly_their_touched_rows(width, index_type):
    torch.set_num_threads(2)
    x = batch_of([1] * 300, 200, index_type=index_type)
    x, *_, upstream = arguments = operands(x, width, "cpu")
    touched, parts = x.indices.unique().long(), (x.offsets, x.indices, x.values)
    want = expected(*arguments).of_weight[touched]

    def allocate(count):
        return torch.full((1, count), -1), torch.full((count, width), torch.nan)

    for pin in PINS:
        strategies.pin(cpu_module, pin)
        row_ids, values = cpu_module.sparse_weight_gradient(*parts, 200, upstream, allocate, 1.0)
        assert_equal(row_ids[0], touched, pin)
        assert_equal(values, want, pin)
        with pytest.raises(cpu_module.MalformedBatch):
            cpu_module.sparse_weight_gradient(*parts, int(touched[-1]), upstream, allocate, 1.0)


@pytest.mark.parametrize("lengths", [[0, 90, 7] * 400, [40_000], [3, 40_000, 0, 0]], ids=len)
@pytest.mark.parametrize(
    ("features", "width", "dtype", "index_type"),
    [
        (30_001, 1, torch.float32, torch.int32),
        (1, 3, torch.float32, torch.int64),
        (200, 16, torch.float32, torch.int32),
        (777, 5, torch.float64, torch.int64),
    ],
    ids=str,
)
def test_a_gradient_summed_in_parts(instruction_set, features, width, dtype, index_type, lengths):
    x = batch_of(lengths, features, dtype=dtype, index_type=index_type)
    exact = operands(x, width, "cpu")
    real = operands(x.with_values(torch.randn(x.nnz).to(dtype)), width, "cpu", torch.randn)
    upstream = exact[3].double().repeat_interleave(x.offsets.diff().long(), 0)
    want = torch.zeros(features, width).double()
    want.index_add_(0, x.indices.long(), x.values[:, None] * upstream)
    first = computed(*real).of_weight
    for threads, sparse_grad in itertools.product((1, 2, 3, 9), (False, True)):
        torch.set_num_threads(threads)
        strategies.pin(cpu_module, "parallel")
        assert_equal(computed(*real, sparse_grad=sparse_grad).of_weight, first)
        assert_equal(got := computed(*exact, sparse_grad=sparse_grad).of_weight, want)
        assert "parts" in {choice[8] for choice in cpu_module.chosen_strategies()}
    assert_equal(got._indices()[0], x.indices.unique())
    assert_equal(computed(*exact, alpha=2).of_weight, 2 * want)
    out = sl.addmm(None, x, exact[1].requires_grad_())
    x.indices.data[-1] = features
    with pytest.raises(IndexError, match=f"column {features}"):
        out.sum().backward()


@pytest.mark.parametrize("width", [1, 150])
@pytest.mark.parametrize("disorder", ["reversed", "two swapped", "rotated"])
def test_one_unsorted_row_after_many_sorted_ones(width, disorder):
    torch.set_num_threads(2)
    x = batch_of([300] * 8, 4000).coalesce()
    last = x.indices[x.offsets[-2] :]
    orders = {"reversed": last.flip(0), "rotated": last.roll(100)}
    last.copy_(orders.get(disorder, torch.cat([last[:2].flip(0), last[2:]])))
    arguments = operands(x, width, "cpu")
    want = expected(*arguments).of_weight
    for pin in PINS:
        strategies.pin(cpu_module, pin)
        assert_equal(computed(*arguments).of_weight, want, pin)


@pytest.mark.parametrize("threads", [2, 3, 8])
@pytest.mark.parametrize(
    ("width", "dtype"), [(17, torch.float32), (300, torch.float32), (600, torch.bfloat16)], ids=str
)
@pytest.mark.parametrize("rows", [1, 2, 515])
@pytest.mark.parametrize("method", ["blocks", "relay"])
def test_sums_that_cross_blocks_groups_and_threads(
    instruction_set, method, rows, width, dtype, threads
):
    torch.set_num_threads(threads)
    x = batch_of([60] * rows, 5000, dtype=dtype).coalesce()
    x = x.with_values(torch.randn(x.nnz).to(dtype))
    weight, bias = torch.randn(5000, width).to(dtype), torch.randn(rows, width).to(dtype)
    strategies.pin(cpu_module, "rows,serial")
    want = sl.addmm(bias, x, weight, alpha=3)
    strategies.pin(cpu_module, f"{method},parallel,reach=0")
    assert_equal(sl.addmm(bias, x, weight, alpha=3), want)
    assert cpu_module.chosen_strategies()[0][8] == method
    x.indices.data[x.nnz // 2] = 5000
    with pytest.raises(IndexError, match="column 5000"):
        sl.addmm(bias, x, weight)


@pytest.mark.parametrize("width", [1, 5, 50, 300])
def test_the_int8_product_has_the_same_bits_under_each(instruction_set, width):
    layer = sl.QuantizedSparseLinear.from_float(sl.SparseLinear(900, width))
    x = batch_of([0, 1, 3, 400, 9], 900)
    want = layer(x)
    for pin in PINS:
        strategies.pin(cpu_module, pin)
        assert_equal(layer(x), want, pin)


@pytest.mark.parametrize("column", [-1, 900])
@pytest.mark.parametrize("width", [1, 24])
@pytest.mark.parametrize("pin", PINS)
def test_none_trusts_a_batch_that_changes_before_backward(pin, width, column):
    strategies.pin(cpu_module, pin)
    x, weight = batch_of([40] * 9, 900).coalesce(), torch.ones(900, width, requires_grad=True)
    out = sl.addmm(None, x, weight)
    x.indices.data[100] = column
    for call in (out.sum().backward, lambda: sl.addmm(None, x, weight)):
        with pytest.raises(IndexError, match=f"column {column}"):
            call()


def test_the_table_is_bounded_and_shared_by_threads():
    x = batch_of([2, 1], 5)

    def check(width):
        weight = torch.ones(5, width)
        assert_equal(sl.addmm(None, x, weight), x.to_dense() @ weight)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(1, 1500)))
    assert 256 < len(cpu_module.chosen_strategies()) <= 512


@pytest.mark.parametrize("setting", ["fastest", "serial,parallel", "reach=4"])
def test_a_wrong_pin_is_refused(setting):
    with pytest.raises(ValueError, match=r"SPARSE_LINEAR_STRATEGY .* blocks"):
        strategies.pin(cpu_module, setting)


@pytest.mark.slow
def test_a_script_s_choices_are_shown_and_follow_the_pin(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import sys, sparse_linear as sl\n"
        "sl.SparseLinear(99, int(sys.argv[2]))(sl.one_hot([3], 99))"
    )
    command = ("-m", "sparse_linear", "--strategies", script, "--width", 40)
    shown = run_python(*command, SPARSE_LINEAR_STRATEGY="Blocks, reach=3").stdout
    words = shown.splitlines()[1].split()
    assert (words[:3], words[-1]) == (["forward", "float32", "40"], "blocks,serial,cached,reach=3")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [1, 20, 37])
@pytest.mark.parametrize("lengths", [[], [3, 0], [700] * 9], ids=len)
def test_a_gradient_overwrites_all_of_its_memory_and_no_more(
    instruction_set, lengths, width, dtype
):
    torch.set_num_threads(3)
    x, *_, upstream = arguments = operands(batch_of(lengths, 1001, dtype=dtype), width, "cpu")
    want = expected(*arguments).of_weight
    for pin in PINS:
        strategies.pin(cpu_module, pin)
        room = torch.full((1003, width), torch.nan, dtype=dtype)
        cpu_module.weight_gradient(x.offsets, x.indices, x.values, 1001, upstream, room[1:-1], 1.0)
        assert_equal(room[1:-1], want, pin)
        assert room[[0, -1]].isnan().all()

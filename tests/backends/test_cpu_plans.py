"""The choice of a CPU strategy, and of the type that a kernel runs on."""

import itertools
from types import SimpleNamespace

import emulation
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

MEGABYTE = 1 << 20
LIMIT = 2**31 - 1


def plans():
    return emulation.module("_cpu_plans")


def forward(lengths, features, width, address=0, threads=4, cache=MEGABYTE):
    """For float32."""
    offsets = [0, *itertools.accumulate(lengths)]
    return SimpleNamespace(**plans().forward(offsets, features, width, address, threads, cache))


def gradient(width, dtype="float32", alpha=1, is_dense=True, features=10**6):
    kind = getattr(plans().Type, dtype)
    summing, threads = plans().weight_gradient(
        [0, 10**5], features, kind, width, alpha, is_dense, 4, MEGABYTE
    )
    return summing.name, threads


def test_small_work_stays_on_one_thread():
    assert forward([100], 100_000, 128).threads == 1
    assert forward([100] * 256, 100_000, 128).threads == 4


def test_only_a_weight_beyond_the_cache_is_prefetched():
    fits, exceeds = (forward([5] * 99, 4096, 128, cache=c * MEGABYTE) for c in (2, 1))
    assert (fits.prefetch_distance, fits.sweeps) == (0, False)
    assert (exceeds.prefetch_distance, exceeds.sweeps) == (64, True)


def test_long_rows_that_share_columns_go_by_blocks():
    shared = forward([1500] * 256, 20_000, 128)
    assert (shared.block_columns, shared.slices, shared.sweeps) == (196, 2, False)
    assert forward([1500] * 256, 2_000_000, 128).block_columns == 0


def test_a_block_shrinks_to_fit_a_small_cache():
    plan = forward([3300] * 128, 120_000, 96, threads=2, cache=MEGABYTE // 2)
    assert (plan.block_columns * 96 * 4 // 1024, plan.slices) == (127, 2)


def test_threads_share_the_width_of_one_long_row():
    assert forward([1, 50_000, 1], 10**6, 256).slices == 4
    assert forward([500] * 100, 10**6, 256).slices == 1


@settings(max_examples=300)
@given(
    st.lists(st.integers(0, 10**5), max_size=40),
    st.integers(1, LIMIT),
    st.integers(1, 5000),
    st.sampled_from([0, 4, 64]),
    st.integers(1, 64),
    st.sampled_from([1 << 10, 1 << 18, 1 << 21]),
)
def test_forward_plans_can_be_run(lengths, features, width, address, threads, cache):
    plan = forward(lengths, features, width, address, threads, cache)
    assert plan.threads in (1, threads)
    assert plan.threads % plan.slices == 0
    assert plan.slices == 1 or width * 4 >= plan.slices * 192
    assert not (plan.sweeps and plan.block_columns)
    assert not plan.bypasses_cache or address % 64 == width * 4 % 64 == 0


@pytest.mark.parametrize(
    ("arguments", "strategy"),
    [
        ({"width": 16}, ("scatter", 4)),
        ({"width": 16, "features": 1000}, ("scatter", 1)),
        ({"width": 16, "is_dense": False}, ("in_buckets", 4)),
        ({"width": 16, "alpha": 2}, ("in_buckets", 4)),
        ({"width": 16, "dtype": "float64"}, ("in_buckets", 4)),
        ({"width": 4, "dtype": "bfloat16"}, ("in_buckets", 4)),
        ({"width": 0}, ("in_buckets", 4)),
        ({"width": 32}, ("in_buckets", 4)),
        ({"width": 33}, ("transposed", 4)),
        ({"width": 33, "dtype": "float16"}, ("transposed", 4)),
    ],
    ids=str,
)
def test_weight_gradient_strategies(arguments, strategy):
    assert gradient(**arguments) == strategy


@given(st.integers(0, LIMIT), st.integers(1, LIMIT))
def test_buckets_are_few_and_follow_the_entries(nnz, features):
    buckets = -(-features >> plans().bucket_shift(nnz, features))
    assert 1 <= buckets <= min(max(nnz // 16, 1), 1024)


def test_ranges_are_for_narrow_sums_that_stay_in_the_cache():
    def chosen(length=40, features=10**6, width=1, threads=2):
        offsets = list(range(0, 4096 * length + 1, length))
        return plans().sums_in_ranges(offsets, features, width, threads, MEGABYTE // 2)

    assert chosen()
    assert chosen(features=5000, width=16)
    assert not chosen(features=5000, width=17)
    assert not chosen(width=16)
    assert not chosen(features=10**8)
    assert not chosen(threads=16)


def test_a_bitmap_is_used_only_if_small_and_well_filled():
    assert plans().ranks_with_bitmap(18, 128)
    assert not plans().ranks_with_bitmap(18, 127)
    assert not plans().ranks_with_bitmap(19, 10**6)


@pytest.mark.parametrize(
    ("choose", "sizes"),
    [
        ("with_real_type", {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}),
        ("with_sum_type", {"float32": 4, "float64": 8}),
        ("with_index_type", {"int32": 4, "int64": 8}),
    ],
)
def test_no_type_is_taken_for_another(choose, sizes):
    choose = getattr(plans(), choose)
    for name, kind in (plans().Type.__members__ | {"unknown": plans().Type(99)}).items():
        if name in sizes:
            assert choose(kind) == sizes[name]
        else:
            with pytest.raises(RuntimeError, match="element type"):
                choose(kind)

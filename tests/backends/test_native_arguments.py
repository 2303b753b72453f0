"""The native module's own checks, on which memory safety rests whatever Python passes."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fuzz import CALLS, fuzz
from support import misaligned

import sparse_linear as sl
from sparse_linear._core.coordinates import offsets_of_lengths
from sparse_linear._core.native import cpu_module


def forward(**changes):
    arguments = {
        "offsets": torch.tensor([0, 1, 2]),
        "indices": torch.tensor([0, 2]),
        "values": torch.ones(2),
        "weight": torch.ones(3, 4),
        "bias": torch.ones(4),
        "out": torch.empty(2, 4),
        "alpha": 1.0,
        "beta": 1.0,
    } | changes
    cpu_module.forward(*arguments.values())
    return arguments["out"]


def test_good_arguments_pass():
    assert forward().eq(2).all()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("offsets", torch.tensor([], dtype=torch.int64)),
        ("offsets", torch.tensor([0.0, 1, 2])),
        ("indices", torch.tensor([[0], [2]])),
        ("indices", torch.tensor([0, 2], dtype=torch.int16)),
        ("values", torch.ones(1)),
        ("values", torch.ones(2).half()),
        ("indices", torch.zeros(1, dtype=torch.int64).expand(2)),
        ("indices", misaligned(torch.tensor([0, 2]))),
        ("out", misaligned(torch.empty(2, 4))),
        ("out", torch.empty(4, 2).T),
        ("weight", torch.ones(3, 4).int()),
        ("weight", torch.tensor(1.0)),
        ("bias", torch.ones(3)),
        ("bias", torch.ones(3, 4)),
        ("out", torch.empty(1, 4)),
        ("out", torch.empty(2, 3)),
    ],
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        forward(**{name: value})


@pytest.mark.parametrize(("name", "shape"), [("values", (2,)), ("weight", (3, 4)), ("bias", (4,))])
def test_a_strided_negated_or_misaligned_input_is_read_as_it_looks(name, shape):
    assert forward(**{name: misaligned(torch.ones(shape))}).eq(2).all()
    assert forward(**{name: torch.ones(1).expand(shape)}).eq(2).all()
    assert forward(**{name: torch._neg_view(-torch.ones(shape))}).eq(2).all()


def test_more_threads_than_the_kernels_use_do_no_harm():
    offsets, sums = torch.arange(50_001), torch.empty(50_000, 4)
    batch = {"offsets": offsets, "indices": offsets[1:] % 3, "values": torch.ones(50_000)}
    torch.set_num_threads(300)
    assert forward(**batch, out=sums).eq(2).all()


@pytest.mark.parametrize("threads", [2, 3, 7])
def test_threads_that_help_one_another_write_every_row(threads):
    lengths = torch.arange(300_000) % 3
    lengths[[5, -1]] = 100_000  # so that some threads are done long before others
    offsets, out = offsets_of_lengths(lengths), torch.full((len(lengths), 4), torch.nan)
    entries = {"indices": torch.arange(offsets[-1]) % 3, "values": torch.ones(offsets[-1])}
    torch.set_num_threads(threads)
    assert forward(offsets=offsets, **entries, out=out).eq(lengths[:, None] + 1).all()


@pytest.mark.parametrize("shape", [(4,), (3, 1, 4)])
def test_a_product_needs_a_matrix(shape):
    with pytest.raises(ValueError, match="weight must be a matrix"):
        cpu_module.product(sl.one_hot([0], 3), torch.ones(shape), None, 1, 1)


def test_a_result_has_at_most_64_dimensions():
    def batch(dimensions):
        return sl.SparseBatch([0, 1], [2], [5.0], (*[1] * (dimensions - 1), 3))

    assert sl.addmm(None, batch(64), torch.ones(3, 2)).flatten().tolist() == [5, 5]
    with pytest.raises(ValueError, match="at most 64 dimensions"):
        sl.addmm(None, batch(65), torch.ones(3, 2))


@pytest.mark.parametrize("rows", [(), (0,), (2,), (2, 0), (2, 3)])
@pytest.mark.parametrize("width", [0, 4])
def test_a_result_is_an_ordinary_tensor(rows, width):
    x, weight = sl.as_batch(torch.ones(*rows, 3)), torch.ones(3, width)
    got, want = sl.addmm(None, x, weight), torch.full((*rows, width), 3.0)
    torch.testing.assert_close(got, want, check_stride=True)
    assert got.resize_(100).numel() == 100
    with torch.inference_mode():
        assert sl.addmm(None, x, weight).is_inference()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_a_large_result_keeps_its_memory_while_any_view_of_it_lives(dtype):
    x, weight = sl.as_batch(torch.ones(3, 700, 1)), torch.ones(1, 512, dtype=dtype)
    want = torch.ones(3, 700, 512, dtype=dtype)
    torch.testing.assert_close(sl.addmm(None, x, weight), want, check_stride=True)
    kept = [sl.addmm(None, x, weight, alpha=alpha)[-1, -1] for alpha in range(5)]
    assert [row.unique().tolist() for row in kept] == [[alpha] for alpha in range(5)]
    with torch.inference_mode():
        assert sl.addmm(None, x, weight).is_inference()


def test_a_large_result_can_be_changed_in_place_saved_and_shared():
    x, weight = sl.as_batch(torch.ones(2100, 1)), torch.ones(1, 512, requires_grad=True)
    out = sl.addmm(None, x, weight).mul_(2)
    out.sum().backward()
    assert weight.grad.eq(4200).all()
    assert pickle.loads(pickle.dumps(out)).eq(2).all()
    shared = sl.addmm(None, x, weight.detach()).share_memory_()
    sl.addmm(None, x, weight, alpha=3)
    assert shared.eq(1).all()


def test_other_objects_are_refused():
    with pytest.raises(TypeError, match=r"torch\.Tensor"):
        forward(weight=[[1.0]])


def test_a_freed_storage_is_refused():
    weight = torch.ones(3, 4)
    weight.untyped_storage().resize_(0)  # as FSDP does between uses
    with pytest.raises((RuntimeError, ValueError), match="storage"):
        forward(weight=weight)


@pytest.mark.parametrize(
    "change",
    [
        {"shape": (2, 4)},
        {"shape": ()},
        {"values": torch.ones(2).double()},
        {"values": torch.ones(2, device="meta")},
        {"values": torch.ones(2).half(), "weight": torch.ones(3, 4).bfloat16(), "bias": None},
        {"values": torch.ones(2).int(), "weight": torch.ones(3, 4).int(), "bias": None},
        {"weight": torch.ones(3, 4).to_sparse()},
        {"weight": torch.ones(3, 4, 1)},
        {"weight": torch.ones(3, 4).numpy()},
        {"bias": torch.ones(1)},
        {"bias": torch.ones(4, 1)},
        {"bias": torch.ones(4).double()},
        {"bias": 1.0},
        {"alpha": torch.ones(())},
        {"beta": 0.0},
    ],
)
def test_operands_fit_only_if_they_need_no_check_or_cast(change):
    fit = {
        "shape": (2, 3),
        "values": torch.ones(2),
        "weight": torch.ones(3, 4),
        "bias": torch.ones(4),
    }

    def do_fit(weight, bias, alpha=2, beta=0.5, **x):
        return cpu_module.device_if_fit(SimpleNamespace(**x), weight, bias, alpha, beta)

    assert do_fit(**fit) == torch.device("cpu")
    assert do_fit(**fit | change) is None


@pytest.mark.parametrize("count", [0, 5, 100_001])
@pytest.mark.parametrize("as_array", [torch.Tensor.numpy, torch.Tensor.detach])
def test_copies_are_whole_and_private_and_checked_to_the_end(count, as_array):
    parts = [torch.tensor([0, count]), torch.arange(count).int(), torch.rand(count).double()]
    copies = cpu_module.checked_copies(*map(as_array, parts), 1, count + 1)
    for part, copy in zip(parts, copies, strict=True):
        torch.testing.assert_close(copy, part, rtol=0, atol=0)
        assert not np.shares_memory(copy.numpy(), part.numpy())
    parts[0][-1] += count == 0
    with pytest.raises(cpu_module.MalformedBatch):
        cpu_module.checked_copies(*map(as_array, parts), 1, max(count - 1, 0))


def test_corrupt_calls_are_refused_or_answered():
    outcomes = fuzz(seed=0, calls=1500)
    for name in CALLS:
        assert outcomes[name, "answered"] > 0
        assert (outcomes[name, "refused"] == 0) == (name == "fingerprint")

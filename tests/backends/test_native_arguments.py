"""The native module's own checks, on which memory safety rests whatever Python passes."""

import pytest
import torch
from fuzz import CALLS, fuzz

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
        "threads": 1,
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
        ("values", torch.ones(1).expand(2)),
        ("values", torch.frombuffer(bytearray(9), dtype=torch.float32, offset=1)),
        ("weight", torch.ones(4, 3).T),
        ("weight", torch.ones(3, 4).int()),
        ("weight", torch.tensor(1.0)),
        ("bias", torch.ones(3)),
        ("bias", torch.ones(3, 4)),
        ("out", torch.empty(1, 4)),
        ("out", torch.empty(2, 3)),
        ("threads", 0),
    ],
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        forward(**{name: value})


def test_an_absurd_number_of_threads_is_capped():
    offsets, sums = torch.arange(50_001), torch.empty(50_000, 4)
    batch = {"offsets": offsets, "indices": offsets[1:] % 3, "values": torch.ones(50_000)}
    assert forward(**batch, out=sums, threads=2**31 - 1).eq(2).all()


def test_other_objects_are_refused():
    with pytest.raises(TypeError, match=r"torch\.Tensor"):
        forward(weight=[[1.0]])


def test_a_freed_storage_is_refused():
    weight = torch.ones(3, 4)
    weight.untyped_storage().resize_(0)  # as FSDP does between uses
    with pytest.raises((RuntimeError, ValueError), match="storage"):
        forward(weight=weight)


def test_corrupt_calls_are_refused_or_answered():
    outcomes = fuzz(seed=0, calls=1500)
    for name in CALLS:
        assert outcomes[name, "answered"] > 0
        assert (outcomes[name, "refused"] == 0) == (name == "fingerprint")  # it takes any object

"""Test data, and the dense float64 computation that results are compared with.

Most data are small integers, whose sums are exact in any order, so comparisons are for equality.
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch

import sparse_linear as sl

ROOT = Path(__file__).parent.parent
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
# PyTorch's compiler and forward AD warn about what they themselves do.
COMPILER_WARNINGS = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning:torch",
    "ignore:`torch.jit.* is deprecated:FutureWarning",
    "ignore:The .grad attribute of a Tensor that is not a leaf:UserWarning:torch",
)
TORCHSCRIPT = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="PyTorch has removed it")


def integers(*shape, dtype=torch.float32, device="cpu"):
    return torch.randint(-3, 4, shape).to(device, dtype)


def batch_of(lengths, features, *, columns=None, index_type=torch.int32, dtype=torch.float32):
    """Rows of the given lengths, with unsorted and repeated columns."""
    offsets = torch.tensor(np.cumsum([0, *lengths]), dtype=index_type)
    nnz = int(offsets[-1])
    columns = torch.randint(max(features, 1), (nnz,)) if columns is None else columns
    values = integers(nnz, dtype=dtype)
    return sl.SparseBatch(offsets, columns.to(index_type), values, (len(lengths), features))


def rows_of(x):
    return torch.repeat_interleave(x.offsets.cpu().long().diff())


def densified(x):
    """Differentiable, and independent of the package's own `to_dense`."""
    dense = torch.zeros((len(x.offsets) - 1, x.shape[-1]), dtype=torch.float64)
    place = (rows_of(x), x.indices.cpu().long())
    return dense.index_put(place, x.values.cpu().double(), accumulate=True).view(x.shape)


class Results(NamedTuple):
    out: torch.Tensor
    of_weight: torch.Tensor
    of_bias: torch.Tensor
    of_values: torch.Tensor


def computed(x, weight, bias, upstream, **options):
    weight, bias, values = (t.detach().requires_grad_() for t in (weight, bias, x.values))
    out = sl.addmm(bias, x.with_values(values), weight, **options)
    return Results(out.detach(), *torch.autograd.grad(out, (weight, bias, values), upstream))


def expected(x, weight, bias, upstream, alpha=1, beta=1):
    weight, bias, upstream = (t.detach().cpu().double() for t in (weight, bias, upstream))
    dense = densified(x).detach()
    return Results(
        alpha * dense @ weight + beta * bias,
        alpha * dense.T @ upstream,
        beta * upstream.sum(0),
        alpha * (upstream @ weight.T)[rows_of(x), x.indices.cpu().long()],
    )


def operands(x, width, device, make=integers):
    """The batch on the device, with a weight, a bias and an upstream gradient for it."""
    shapes = [(x.shape[-1], width), (width,), (*x.shape[:-1], width)]
    return x.to(device), *(make(*shape).to(device, x.dtype) for shape in shapes)


def shifted(tensor):
    """A copy that starts one element past an aligned address."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def assert_equal(got, want, note=""):
    """`got` is exactly `want` rounded once to its type, with NaNs in the same places."""
    got = got.detach().cpu()
    got = got if got.layout == torch.strided else got.to_dense()
    want = torch.as_tensor(want).detach().cpu().to(got.dtype)
    if got.shape != want.shape or not torch.equal(got, want):
        message = lambda details: f"{note}\n{details}"  # noqa: E731
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True, msg=message)


def check_every_operation(x, width, device, **scales):
    arguments = operands(x, width, device)
    want = expected(*arguments, **scales)
    for sparse_grad in (False, True):
        got = computed(*arguments, sparse_grad=sparse_grad, **scales)
        for name, result, answer in zip(Results._fields, got, want, strict=True):
            assert result.dtype == x.dtype
            assert_equal(result, answer, f"{name} at width {width}, {sparse_grad=}")
    assert_equal(got.of_weight._indices()[0], x.indices.unique(), "the gradient's rows")


def run_python(*arguments, cwd=ROOT, check=True, **environment):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=600
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def python_of(page, for_a_gpu=False):
    """The code of a page of the manual, as one script. gpu/test_manual.py runs that for a GPU."""
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return "\n".join(block for block in blocks if ('"cuda"' in block) == for_a_gpu)


def misaligned(tensor):
    """A copy that starts at an odd byte, as a tensor in a mapped file may."""
    data = bytearray(b"-" + tensor.reshape(-1).numpy().tobytes())
    return torch.frombuffer(data, dtype=tensor.dtype, offset=1).view(tensor.shape)

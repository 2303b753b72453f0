"""`addmm` follows `torch.addmm`, and autocast follows `nn.Linear`."""

import math

import pytest
import torch
from support import assert_equal, batch_of, densified, integers, operands

import sparse_linear as sl


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("shape", [(), (1,), (4,), (1, 4), (3, 1), (3, 4), (2, 1, 1), (2, 3, 4)])
def test_bias_broadcasts(device, shape, dense):
    x, weight, bias = (integers(*size, device=device) for size in ((2, 3, 5), (5, 4), shape))
    got = sl.addmm(bias, x if dense else sl.as_batch(x), weight, beta=2, alpha=-3)
    assert_equal(got, 2 * bias - 3 * x @ weight)


@pytest.mark.parametrize("dense", [False, True])
def test_a_beta_of_zero_ignores_the_bias(device, dense):
    x, weight = integers(2, 5, device=device), integers(5, 4, device=device)
    bias = torch.full((4,), math.nan, device=device, requires_grad=True)
    out = sl.addmm(bias, x if dense else sl.as_batch(x), weight, beta=0)
    out.sum().backward()
    assert_equal(out, x @ weight)
    assert_equal(bias.grad, torch.zeros(4))


@pytest.mark.parametrize("has_bias", [False, True])
def test_inference_gives_the_bits_of_training(device, has_bias):
    layer = sl.SparseLinear(50, 9, has_bias, device)
    x = batch_of([7, 0, 30], 50).to(device)
    with torch.inference_mode():
        inferred = layer(x)
    assert_equal(inferred, layer(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("sparse_grad", [False, True])
def test_autocast(device, dtype, sparse_grad):
    x, weight, bias, upstream = operands(batch_of([3000, 2], 40), 5, device)
    weight.requires_grad_()
    with torch.autocast(device.type, dtype):
        out = sl.addmm(bias, x, weight, sparse_grad=sparse_grad)
        with torch.no_grad():
            assert sl.addmm(bias, x, weight).dtype == dtype
        assert sl.addmm(bias, x.to_dense(), weight).dtype == dtype
        assert sl.addmm(None, x, weight.double()).dtype == torch.float64
    out.backward(upstream.to(dtype))
    assert (out.dtype, weight.grad.dtype) == (dtype, torch.float32)
    assert_equal(out, densified(x) @ weight.cpu().double() + bias.cpu())
    assert_equal(weight.grad, densified(x).T @ upstream.cpu().double())

"""Logits at chosen positions, beside the dense layer."""

import pytest
import scipy.sparse as sp
import torch
from support import COMPILER_WARNINGS, DTYPES, assert_equal, batch_of, densified, integers, rows_of
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import sparse_linear as sl

pytestmark = COMPILER_WARNINGS


def parts(at, width, device, dtype=torch.float32, make=integers):
    shapes = [(at.shape[-1],), (*at.shape[:-1], width), (at.shape[-1], width)]
    return [make(*shape).to(device, dtype).requires_grad_() for shape in shapes]


def dense_logits(bias, h, weight, at):
    logits = torch.nn.functional.linear(h.cpu().double(), weight.cpu().double()).flatten(0, -2)
    logits = logits if bias is None else logits + bias.cpu().double()
    return logits[rows_of(at), at.indices.cpu().long()]


@pytest.mark.parametrize("sparse_grad", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_logits_and_gradients_are_the_dense_ones_rounded_once(kernel_device, dtype, sparse_grad):
    for width, lengths in [(0, [2, 1]), (1, [3, 0, 40]), (37, [0, 9, 1, 0]), (8, []), (8, [0])]:
        at = batch_of(lengths, 11).to(kernel_device)
        leaves = parts(at, width, kernel_device, dtype, lambda *shape: integers(*shape) * 7)
        upstream = integers(at.nnz, dtype=dtype, device=kernel_device)
        out = sl.sampled_addmm(*leaves, at, sparse_grad=sparse_grad)
        exact = [leaf.detach().cpu().double().requires_grad_() for leaf in leaves]
        want = dense_logits(*exact, at)
        assert (out.shape, out.dtype) == (at.shape, dtype)
        assert_equal(out.indices, at.indices)
        assert_equal(out.values, want)
        got = torch.autograd.grad(out.values, leaves, upstream)
        assert [each.is_sparse for each in got] == [sparse_grad, False, sparse_grad]
        for pair in zip(
            got, torch.autograd.grad(want, exact, upstream.cpu().double()), strict=True
        ):
            assert_equal(*pair)


@pytest.mark.parametrize("sparse_grad", [False, True])
def test_two_orders_of_gradient(device, sparse_grad):
    at = batch_of([3, 0, 2], 4).to(device)

    def logits(*leaves):
        return sl.sampled_addmm(*leaves, at, sparse_grad=sparse_grad).values

    def gradients(*leaves):
        found = torch.autograd.grad(logits(*leaves).sin().sum(), leaves, create_graph=True)
        return tuple(gradient.to_dense() for gradient in found)

    leaves = parts(at, 2, device, torch.float64, torch.randn)
    if sparse_grad:  # gradcheck takes only dense gradients
        exact = torch.autograd.grad(
            dense_logits(*leaves, at).sin().sum(), leaves, create_graph=True
        )
        pair = (sum(g.square().sum() for g in each) for each in (gradients(*leaves), exact))
        assert_close(*([g.to_dense() for g in torch.autograd.grad(each, leaves)] for each in pair))
    else:
        assert gradcheck(logits, leaves, check_forward_ad=True, check_batched_grad=True)
        assert gradgradcheck(logits, leaves)


@pytest.mark.parametrize(
    "convert",
    [
        sp.csr_array,
        sp.csc_matrix,
        sp.coo_array,
        torch.tensor,
        lambda a: torch.tensor(a).to_sparse(),
    ],
)
def test_every_kind_of_input_marks_the_positions(real_device, convert):
    marks = torch.rand(5, 7) < 0.4
    at = convert(marks.numpy())
    at = at.to(real_device) if isinstance(at, torch.Tensor) else at
    head, h = sl.SampledLinear(3, 7, device=real_device), torch.randn(5, 3, device=real_device)
    assert_close(head(h, at).to_dense(), head(h) * marks.to(real_device))


@pytest.mark.parametrize("leading", [(), (2, 3)])
def test_leading_dimensions_and_a_strided_input(device, leading):
    head, h = sl.SampledLinear(4, 6, False, device), torch.randn(*leading, 8, device=device)
    marks = torch.rand(*leading, 6, device=device) < 0.5
    logits = head(h[..., ::2], marks)
    assert_close(logits.to_dense(), head(h[..., ::2]) * marks)
    want = torch.autograd.grad((head(h[..., ::2]) * marks).sum(), head.weight)
    assert_close(torch.autograd.grad(logits.values.sum(), head.weight), want)


def test_rows_that_are_not_asked_for_are_not_read(device):
    head, at = sl.SampledLinear(3, 4, device=device), sl.multi_hot([[1], [2]], 4).to(device)
    head.weight.data[0] = head.bias.data[3] = torch.nan
    assert head(torch.ones(2, 3, device=device), at).values.isfinite().all()


def test_sorting_the_scipy_matrix_later_leaves_the_result_alone():
    at = sp.csr_array(([1.0, 1.0], [2, 0], [0, 2]), shape=(1, 3))
    logits = sl.sampled_addmm(torch.arange(3.0), torch.zeros(1, 1), torch.zeros(3, 1), at)
    at.sort_indices()
    assert logits.to_dense().tolist() == [[0, 0, 2]]


@pytest.mark.parametrize("frozen", ["weight", "bias"])
def test_either_parameter_may_be_frozen(device, frozen):
    head, at = sl.SampledLinear(3, 9, device=device, sparse_grad=True), batch_of([2, 3], 9)
    getattr(head, frozen).requires_grad_(False)
    head(torch.ones(2, 3, device=device), at.to(device)).values.sum().backward()
    counts = densified(at.with_values(torch.ones(5))).sum(0)
    assert getattr(head, frozen).grad is None
    assert_equal(
        head.bias.grad if frozen == "weight" else head.weight.grad.to_dense()[:, 0], counts
    )


def test_autocast_gives_its_type_and_full_precision_gradients(real_device):
    head, at = sl.SampledLinear(8, 9, device=real_device), batch_of([2, 3], 9).to(real_device)
    h = torch.randn(2, 8, device=real_device, dtype=torch.bfloat16)
    with torch.autocast(real_device.type, torch.bfloat16):
        logits = head(h, at).values
    assert logits.dtype == torch.bfloat16
    assert_equal(logits, head(h.float(), at).values)
    assert torch.autograd.grad(logits.sum(), head.weight)[0].dtype == torch.float32


@pytest.mark.parametrize(
    ("backend", "bias", "sparse_grad"),
    [("inductor", True, False), ("aot_eager", False, False), ("aot_eager", True, True)],
)
@pytest.mark.slow
def test_compiled(real_device, backend, bias, sparse_grad):
    torch.compiler.reset()
    head = sl.SampledLinear(4, 30, bias, real_device, sparse_grad=sparse_grad)
    compiled = torch.compile(head, fullgraph=not sparse_grad, dynamic=True, backend=backend)
    for lengths in ([3, 0, 4], [2] * 5):
        at = batch_of(lengths, 30).to(real_device)
        leaves = [torch.randn(len(at), 4, device=real_device).requires_grad_(), *head.parameters()]
        outs = (model(leaves[0], at).values for model in (compiled, head))
        assert_close(*([out, *torch.autograd.grad(out.sin().sum(), leaves)] for out in outs))


def test_functional_transforms():
    at = batch_of([3, 0, 2], 4)
    bias, h, weight = parts(at, 2, "cpu", torch.float64, torch.randn)
    got = torch.func.jacrev(lambda w: sl.sampled_addmm(bias, h, w, at, sparse_grad=True).values)
    assert_close(got(weight), torch.func.jacrev(lambda w: dense_logits(bias, h, w, at))(weight))


H, WEIGHT, BIAS, AT = torch.ones(2, 3), torch.ones(5, 3), torch.ones(5), sp.eye_array(2, 5)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((BIAS, H, WEIGHT.T, AT), ValueError, "pass weight.T"),
        ((BIAS, H, AT, WEIGHT), TypeError, r"order is sampled_addmm\(bias, h, weight, at\)"),
        ((BIAS, H.to_sparse(), WEIGHT, AT), TypeError, "h must be a dense tensor"),
        ((BIAS, H.double(), WEIGHT, AT), TypeError, "input is torch.float64"),
        ((BIAS.half(), H, WEIGHT, AT), TypeError, "bias is torch.float16"),
        ((BIAS[:3], H, WEIGHT, AT), ValueError, "each of the 5 outputs"),
        ((BIAS, H, WEIGHT.long(), AT), TypeError, "weight must be float32"),
        ((BIAS, H, WEIGHT, AT.T), ValueError, "looks transposed"),
        ((BIAS, H[:1], WEIGHT, AT), ValueError, r"\(1, 5\), but has shape \(2, 5\)"),
        ((BIAS, H, WEIGHT, [[0], [1]]), TypeError, "but got list"),
        ((BIAS, H.to("meta"), WEIGHT, AT), ValueError, "input is on meta"),
        ((BIAS, H, WEIGHT, sl.as_batch(AT).to("meta")), ValueError, "`at` argument is on meta"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        sl.sampled_addmm(*arguments)


@pytest.mark.parametrize("column", [-1, 5, 2**31 - 1])
def test_a_column_that_was_changed_later_is_never_read(kernel_device, column):
    at = sl.multi_hot([[1, 2], [3]], 5).to(kernel_device)
    at.indices[1] = column
    try:
        logits = sl.sampled_addmm(*(t.to(kernel_device) for t in (BIAS, H, WEIGHT)), at).values
    except IndexError:
        return  # the CPU's kernels raise, and the others cannot
    assert_equal(logits, [4, torch.nan, 4])

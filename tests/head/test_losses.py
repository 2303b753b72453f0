"""The exact losses equal PyTorch's on the dense logits, and the sampled ones estimate them."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from support import COMPILER_WARNINGS, batch_of, densified
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import sparse_linear as sl

pytestmark = COMPILER_WARNINGS

PEERS = {
    "cross_entropy": functional.cross_entropy,
    "binary_cross_entropy": functional.binary_cross_entropy_with_logits,
}
each_loss = pytest.mark.parametrize("name", PEERS)


def problem(device="cpu", classes=11, dtype=torch.float64, lengths=(3, 0, 9, 1, 2), **options):
    """The targets are unsorted, and have repeats and zeros."""
    head = sl.SampledLinear(4, classes, device=device, dtype=dtype, **options)
    h = torch.randn(len(lengths), 4, device=device, dtype=dtype, requires_grad=True)
    targets = batch_of(lengths, classes, dtype=torch.float64)
    return head, h, targets.with_values(targets.values.abs() / 16).to(device)


def with_gradients(loss, *leaves):
    upstream = torch.linspace(0.5, 2, loss.numel()).view(loss.shape).to(loss)
    return [loss, *(g.to_dense() for g in torch.autograd.grad(loss, leaves, upstream))]


@each_loss
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("bias", [True, False])
def test_exact_with_a_matrix(real_device, tiling, name, reduction, bias):
    head, h, targets = problem(real_device, bias=bias)
    leaves = (h, targets.values.requires_grad_(), *head.parameters())
    got = getattr(head, name)(h, targets, reduction=reduction)
    want = PEERS[name](head(h), densified(targets).to(real_device), reduction=reduction)
    assert_close(with_gradients(got, *leaves), with_gradients(want, *leaves))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("ids", [[3, 0, 10, 3, 1, 2], [3, -100, 10, -100, 1, 2], [-100] * 6, []])
def test_exact_with_ids(real_device, tiling, reduction, ids):
    head, h, _ = problem(real_device, lengths=[0] * len(ids))
    ids, leaves = torch.tensor(ids, device=real_device).long(), (h, *head.parameters())
    is_kept = ids != -100
    one_hot = functional.one_hot(ids.clamp(min=0), 11).double()
    each = PEERS["binary_cross_entropy"](head(h), one_hot, reduction="none")
    wanted = {
        "cross_entropy": functional.cross_entropy(head(h), ids, reduction=reduction),
        "binary_cross_entropy": each * is_kept[:, None]
        if reduction == "none"
        else getattr(each[is_kept], reduction)(),
    }
    for name, want in wanted.items():
        got = getattr(head, name)(h, ids, reduction=reduction)
        assert_close(with_gradients(got, *leaves), with_gradients(want, *leaves), equal_nan=True)


@each_loss
@pytest.mark.parametrize("negatives", [None, 11])
def test_every_form_of_targets_and_leading_dimensions(name, negatives):
    head, h, _ = problem(lengths=[0] * 6)
    ids = torch.tensor([3, 0, 10, 3, 1, 2])
    one_hot = functional.one_hot(ids, 11)
    want = PEERS[name](head(h), one_hot.double())
    forms = [ids.tolist(), ids.numpy().astype(np.uint16), ids.byte(), one_hot, one_hot.bool()]
    forms += [one_hot.numpy(), one_hot.to_sparse(), sp.csc_array(one_hot.numpy())]
    loss = getattr(head, name)
    for targets in forms:
        assert_close(loss(h, targets, negatives=negatives), want)
    for targets in (ids.view(2, 3), sl.one_hot(ids.view(2, 3), 11)):
        assert_close(loss(h.view(2, 3, 4), targets, negatives=negatives), want)
    assert head.cross_entropy(h.view(2, 3, 4), ids.view(2, 3), reduction="none").shape == (2, 3)
    assert_close(loss(h[0], 3), PEERS[name](head(h[0]), one_hot[0].double()))


@each_loss
@pytest.mark.parametrize("negatives", [None, 11])
def test_huge_logits_and_a_row_whose_every_class_is_a_target(tiling, name, negatives):
    head, h, _ = problem(dtype=torch.float32)
    h = (h.detach() * 1e4).requires_grad_()
    targets = (head(h) > 0).float().index_fill(0, torch.tensor([1]), 1)
    got, want = getattr(head, name)(h, targets, negatives=negatives), PEERS[name](head(h), targets)
    assert_close(with_gradients(got, h, head.bias), with_gradients(want, h, head.bias))


@pytest.mark.parametrize("negatives", [None, 11])
def test_a_tiny_binary_loss_keeps_its_digits(negatives):
    head = sl.SampledLinear(1, 11)
    head.bias.data = torch.tensor([15.0] + [-15.0] * 10)
    loss = head.binary_cross_entropy(torch.zeros(1, 1), [0], negatives=negatives)
    assert_close(loss, functional.softplus(torch.tensor(-15.0)), rtol=1e-4, atol=0)


@pytest.mark.parametrize("negatives", [None, 11])
def test_classes_that_a_bias_of_minus_infinity_rules_out(tiling, negatives):
    head, h, _ = problem()
    head.bias.data[:7] = -torch.inf
    ids = torch.tensor([7, 8, 9, 10, 7])
    got, want = (
        head.cross_entropy(h, ids, negatives=negatives),
        PEERS["cross_entropy"](head(h), ids),
    )
    assert_close(with_gradients(got, h, head.weight), with_gradients(want, h, head.weight))


@each_loss
@pytest.mark.parametrize("negatives", [None, 4])
def test_two_orders_of_gradient(device, tiling, name, negatives):
    head, h, targets = problem(device, classes=5, lengths=(2, 0, 3))

    def loss(h, weight, bias):
        torch.manual_seed(0)
        head._parameters.update(weight=weight, bias=bias)
        return getattr(head, name)(h, targets, negatives=negatives)

    leaves = (h, head.weight, head.bias)
    assert gradcheck(loss, leaves, fast_mode=True)
    assert gradgradcheck(loss, leaves, fast_mode=True)


@each_loss
@pytest.mark.parametrize("negatives", [None, 11])
@pytest.mark.slow
def test_under_func_and_compile(tiling, name, negatives):
    torch.compiler.reset()
    head, h, targets = problem(sparse_grad=True)

    def loss(h):
        return getattr(head, name)(h.tanh(), targets, negatives=negatives)

    want = torch.func.grad(lambda h: PEERS[name](head(h.tanh()), densified(targets)))(h)
    assert_close(torch.func.grad(loss)(h), want)
    assert_close(torch.autograd.grad(torch.compile(loss, backend="aot_eager")(h), h)[0], want)


@each_loss
@pytest.mark.parametrize("negatives", [None, 300])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
def test_half_types(device, name, negatives, dtype, autocast):
    head, h, targets = problem(device, 300, torch.float32 if autocast else dtype, sparse_grad=True)
    leaves = (h, *head.parameters())
    with torch.autocast(device.type, dtype, enabled=autocast):
        loss = sum(getattr(head, name)(h, targets, negatives=negatives) for _ in range(2))
    logits = functional.linear(*(leaf.double() for leaf in leaves))
    want = 2 * PEERS[name](logits, densified(targets).to(device))
    assert loss.dtype == h.dtype
    for got, exact in zip(
        with_gradients(loss, *leaves), with_gradients(want, *leaves), strict=True
    ):
        allowed = 4 * torch.finfo(dtype).eps * exact.abs().max().item()
        assert_close(got.double(), exact.double(), rtol=0, atol=allowed)


@each_loss
@pytest.mark.parametrize("sparse_grad", [False, True])
@pytest.mark.parametrize("negatives", [11, 33])
def test_drawing_every_class_equally_often_is_exact(device, name, sparse_grad, negatives):
    """Every target is then drawn as well."""
    head, h, targets = problem(device, sparse_grad=sparse_grad)
    leaves = (h, targets.values.requires_grad_(), *head.parameters())
    got = getattr(head, name)(h, targets, negatives=negatives)
    want = PEERS[name](head(h), densified(targets).to(device))
    assert_close(with_gradients(got, *leaves), with_gradients(want, *leaves))


@each_loss
def test_a_drawn_target_is_found_among_many_classes(name):
    head, h, targets = problem(classes=2000)
    assert_close(*(getattr(head, name)(h, targets, negatives=k) for k in (2000, None)))


@pytest.mark.parametrize("frequencies", [None, torch.arange(1, 12) ** 2], ids=["uniform", "skewed"])
@pytest.mark.slow
def test_the_binary_loss_and_the_softmaxs_sum_are_unbiased(frequencies):
    head, h, targets = problem()
    head.bias.data += torch.linspace(2, -2, 11)
    ids = torch.arange(5) * 2

    def results(**options):
        loss = head.binary_cross_entropy(h, targets, **options)
        sums = head.cross_entropy(h, ids, reduction="none", **options).exp()
        return torch.cat([loss[None], torch.autograd.grad(loss, head.bias)[0], sums]).detach()

    draws = torch.stack([results(negatives=6, frequencies=frequencies) for _ in range(1000)])
    error = draws.std(0) / len(draws) ** 0.5
    assert ((draws.mean(0) - results()).abs() <= 4 * error + 1e-12).all()
    assert error[0] < 0.05 * results()[0]


def drawn_classes(head, **options):
    loss = head.binary_cross_entropy(torch.ones(1, 4), sp.csr_array((1, 1000)), **options)
    return torch.autograd.grad(loss, head.bias)[0].coalesce().indices()[0].tolist()


def test_draws_follow_the_seed():
    head = sl.SampledLinear(4, 1000, sparse_grad=True)
    found = [(torch.manual_seed(s), drawn_classes(head, negatives=10))[1] for s in (1, 1, 2)]
    assert len(found[0]) == 10
    assert found[0] == found[1] != found[2]


@pytest.mark.parametrize("kind", [torch.tensor, np.array, list])
def test_frequencies_that_change_in_place_are_read_again(kind):
    head, frequencies = sl.SampledLinear(4, 1000, sparse_grad=True), kind([1e-30] * 1000)
    for favourite in (3, 700):
        frequencies[3] = 1e-30
        frequencies[favourite] = 1e30
        assert drawn_classes(head, negatives=10, frequencies=frequencies) == [favourite]


class Largest(TorchDispatchMode):
    """Finds the most elements in any new tensor."""

    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        if isinstance(out, torch.Tensor) and not (out.is_sparse or function.is_view):
            self.elements = max(self.elements, out.numel())
        return out


@each_loss
def test_no_tensor_grows_with_rows_times_classes_or_when_sampling_with_classes(name):
    head, h, targets = problem("cpu", 200_000, torch.float32, [2] * 40, sparse_grad=True)
    loss, frequencies = getattr(head, name), torch.rand(200_000) + 1
    loss(h, targets, negatives=50, frequencies=frequencies)
    with Largest() as sampled:
        loss(h, targets, negatives=50, frequencies=frequencies).backward()
    with Largest() as exact:
        loss(h, targets).backward()
        head.topk(h, 5, exclude=targets)
    assert (sampled.elements, exact.elements) == (40 * 50, head.weight.numel())


@each_loss
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"targets": [0, 5]}, IndexError, r"row 1 is 5, but there are 5 classes"),
        ({"targets": [-1, 0], "negatives": 2}, IndexError, "row 0 is -1.* -100 to ignore"),
        ({"targets": np.array([0, 2**64 - 100], np.uint64)}, IndexError, "row 1 is 1844"),
        ({"targets": torch.tensor([0, 156], dtype=torch.uint8)}, IndexError, "row 1 is 156"),
        ({"targets": [0.0, 1.0]}, TypeError, "class ids must be integers"),
        ({"targets": [True, False]}, TypeError, "class ids must be integers"),
        ({"targets": ["a", "b"]}, TypeError, "targets"),
        ({"targets": [[0], [1, 2]]}, ValueError, "differ in length.*multi_hot"),
        ({"targets": [0, 1, 2]}, ValueError, r"ids of shape \(2,\) or a matrix of shape \(2, 5\)"),
        ({"targets": [[0], [1]]}, ValueError, r"but have shape \(2, 1\).*multi_hot"),
        ({"targets": sp.eye_array(2, 6)}, ValueError, r"\(2, 5\), but has shape \(2, 6\)"),
        ({"targets": torch.ones(2, 5, requires_grad=True)}, ValueError, "need a gradient"),
        ({"h": torch.ones(2, 4)}, ValueError, r"h must be \(\.\.\., 3\)"),
        ({"reduction": "avg"}, ValueError, "'mean', 'sum' or 'none'"),
        ({"negatives": 0}, ValueError, "at least 1"),
        ({"negatives": 2.5}, TypeError, "number of classes to draw"),
        ({"negatives": True}, TypeError, "number of classes to draw"),
        ({"negatives": torch.tensor([1, 2])}, TypeError, "number of classes to draw"),
        ({"negatives": 2**40}, ValueError, "the limit is"),
        ({"frequencies": [1, 1]}, ValueError, r"shape \(5,\)"),
        ({"frequencies": [1, 1, 0, 1, 1], "negatives": 2}, ValueError, "class 2 is 0.0.*add 1"),
        ({"frequencies": [1, -1, 1, 1, 1], "negatives": 2}, ValueError, "class 1 is -1.0"),
        ({"frequencies": [np.nan] * 5, "negatives": 2}, ValueError, "class 0 is nan"),
        ({"frequencies": [np.inf] * 5, "negatives": 2}, ValueError, "class 0 is inf"),
        ({"frequencies": torch.ones(5) * 1j, "negatives": 2}, TypeError, "real numbers"),
    ],
)
def test_bad_arguments(name, options, error, message):
    with pytest.raises(error, match=message):
        getattr(sl.SampledLinear(3, 5), name)(
            **{"h": torch.ones(2, 3), "targets": [0, 1]} | options
        )


def test_a_binary_loss_for_each_class_cannot_be_sampled():
    head, h, targets = problem()
    with pytest.raises(ValueError, match="sampling does not compute"):
        head.binary_cross_entropy(h, targets, negatives=3, reduction="none")


def test_a_draw_of_nothing_but_ruled_out_classes_has_finite_gradients():
    head, h, _ = problem(classes=1000)
    head.bias.data[1:] = -torch.inf
    loss = head.cross_entropy(h, [0] * 5, negatives=1)
    assert_close(with_gradients(loss, h), [loss.new_zeros(()), torch.zeros_like(h)])


def test_no_gradient_adds_to_one_place_twice_as_a_gpu_would_do_it_in_any_order():
    class NoRepeats(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            if function is torch.ops.aten.index_add.default:
                assert len(args[2].unique()) == len(args[2])
            return function(*args, **(kwargs or {}))

    (head, h, targets), seen = problem(), []
    loss = sum(getattr(head, n)(h, targets, negatives=k) for n in PEERS for k in (None, 3))
    with NoRepeats():
        loss.backward()
    assert torch.ops.aten.mm.default in seen


@pytest.mark.parametrize("pos_weight", [3.0, torch.arange(1.0, 7)], ids=["one", "each"])
@pytest.mark.parametrize("options", [{}, {"reduction": "none"}, {"negatives": 6}], ids=str)
def test_pos_weight_is_pytorchs(pos_weight, options):
    head, h = sl.SampledLinear(3, 6), torch.randn(2, 3)
    y = sl.multi_hot([[1, 5], [2]], 6, values=[[1.0, 0.5], [1.0]])
    got = head.binary_cross_entropy(h, y, pos_weight=pos_weight, **options)
    stock = torch.nn.BCEWithLogitsLoss(
        pos_weight=torch.as_tensor(pos_weight), reduction=options.get("reduction", "mean")
    )
    want = stock(head(h), y.to_dense().float())
    torch.testing.assert_close(
        *([v, *torch.autograd.grad(v.sum(), head.weight)] for v in (got, want))
    )
    with pytest.raises(ValueError, match="each of the 6 classes"):
        head.binary_cross_entropy(h, y, pos_weight=torch.ones(2))

"""A gradient that is kept as its factors is the dense gradient to all other code."""

import copy
import itertools

import pytest
import torch
from support import COMPILER_WARNINGS, assert_equal, batch_of, integers
from torch import nn
from torch.testing import assert_close
from uses import UNSEEN, USES, ones

import sparse_linear as sl
from sparse_linear._ops.gradient import FactoredGradient

pytestmark = [
    pytest.mark.usefixtures("defer_small_weights"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning"),
    pytest.mark.filterwarnings("ignore:To copy construct", "ignore:The PyTorch API of nested"),
]


class Pair:
    """One layer under our optimizer and one under PyTorch's, after the same backward pass."""

    def __init__(self, device="cpu", updates="deferred"):
        self.layers = [sl.SparseLinear(23, 5, False, device, torch.float64)]
        self.layers.append(copy.deepcopy(self.layers[0]))
        self.weights = [layer.weight for layer in self.layers]
        self.ours = sl.optim.SGD(self.weights[:1], 0.1, 0.9, updates=updates)
        self.theirs = torch.optim.SGD(self.weights[1:], 0.1, 0.9)
        self.backward()

    def backward(self):
        x = batch_of([3, 2], 23).to(self.weights[0].device)
        for layer in self.layers:
            layer(x).sin().sum().backward()

    def step_and_compare(self):
        self.ours.step(), self.theirs.step()
        assert_close(*self.weights)

    def is_small(self):
        gradient = self.weights[0].grad
        return type(gradient) is FactoredGradient and not gradient.is_written_out()


MORE_USES = {
    "data.zero_": lambda g: g.data.zero_(),
    "flatten in place": lambda g: g.flatten().add_(1),
    "reshape in place": lambda g: torch.reshape(g, (-1,)).mul_(2),
    "numpy in place": lambda g: torch.tensor(g.numpy().__imul__(3)),
    "dlpack in place": lambda g: torch.from_dlpack(g).add_(1),
    "t_ twice": lambda g: g.t_().mul_(torch.arange(23)).t_(),
    "noise": lambda g: g.add_(ones(), alpha=0.5),
    "itself": lambda g: g.add_(g),
    "times infinity": lambda g: (g * torch.inf).nan_to_num(),
    "over zero": lambda g: (g / 0).nan_to_num(),
    "a number over it": lambda g: (torch.tensor(2.0) / g).nan_to_num(),
    "by a row": lambda g: g.mul_(torch.arange(5)),
    "floor": lambda g: g.div_(0.3, rounding_mode="floor"),
    "clamp above zero": lambda g: g.clamp_(0.1, 0.2),
    "nan_to_num_": lambda g: g.nan_to_num_(),
    "norms": lambda g: torch.stack([g.norm(p) for p in (0, 1, 2, 3, torch.inf, -torch.inf)]),
    "norm of rows": lambda g: g.norm(dim=1),
    "norm keeping dims": lambda g: torch.linalg.vector_norm(g, 2, (0, 1), keepdim=True),
    "statistics": lambda g: torch.stack([g.mean(), g.std(), g.min(), g.isnan().sum()]),
    "cast": lambda g: g.float(),
    "wider scalar": lambda g: g * 1j,
    "as out": lambda g: torch.add(ones(), 1, out=g),
    "copy_": lambda g: g.copy_(ones()),
    "apply_": lambda g: g.apply_(abs),
    "format": lambda g: torch.tensor(len(f"{g}")),
    "inference mode": torch.inference_mode()(lambda g: g.view(-1).add_(1).clone()),
}
EVERY_USE = USES | UNSEEN | MORE_USES


@pytest.mark.parametrize("state", ["factors", "rows", "dense"])
@pytest.mark.parametrize("use", sorted(EVERY_USE.keys() - {"to_dlpack(w)", "its own type"}))
def test_a_use_and_the_step_after_it_equal_a_plain_tensor_s(use, state):
    if use == "compile":
        torch.compiler.reset()
    pair = Pair(updates="dense")
    gradients = [weight.grad for weight in pair.weights]
    assert pair.is_small()
    {"factors": len, "rows": torch.norm, "dense": torch.t}[state](gradients[0])
    with torch.no_grad():
        assert_close(*(EVERY_USE[use](gradient) + 0 for gradient in gradients))
    pair.backward()
    pair.step_and_compare()


def test_taking_the_pointer_unseen_raises():
    gradient = Pair().weights[0].grad
    with pytest.raises(RuntimeError, match="data pointer"):
        UNSEEN["to_dlpack(w)"](gradient)
    assert_close(UNSEEN["to_dlpack(w)"](gradient[:]), gradient + 0)


def test_aliases_share_every_change():
    pair = Pair()
    aliases = [weight.grad.detach() for weight in pair.weights]
    for weight, alias in zip(pair.weights, aliases, strict=True):
        alias.mul_(2)
        weight.grad[3] = 7
        alias.data.add_(1)
        weight.grad.zero_()
        alias[2] = 5
    assert_close(*(alias + 0 for alias in aliases))
    assert_close(*(weight.grad + 0 for weight in pair.weights))


def scaled_and_unscaled(layer):
    scaler, gradient = torch.amp.GradScaler(layer.weight.device.type), layer.weight.grad
    gradient.mul_(scaler.scale(gradient.new_ones(())))
    scaler.unscale_(torch.optim.SGD(layer.parameters()))


def with_a_hook_that_keeps_it(layer):
    layer.zero_grad()
    layer.weight.register_hook(vars(layer).setdefault("kept", []).append)
    layer(sl.one_hot([1], 23).to(layer.weight.device)).sum().backward()


KEEP_IT_SMALL = {
    "used twice": lambda layer: (
        (layer(x := sl.one_hot([1], 23).to(layer.weight.device)) * layer(x)).sum().backward()
    ),
    "zero_grad": lambda layer: layer.zero_grad(set_to_none=False),
    "zero_grad after a view": lambda layer: (layer.weight.grad[0].sum(), layer.zero_grad(False)),
    "scaled": lambda layer: layer.weight.grad.div_(3).data.mul_(torch.tensor(0.5)),
    "replaced": lambda layer: setattr(layer.weight, "grad", 2 * layer.weight.grad.clone()),
    "logged": lambda layer: layer.weight.grad.data.norm(2) + layer.weight.grad.abs().max(),
    "GradScaler": scaled_and_unscaled,
    "hook": with_a_hook_that_keeps_it,
    **{
        f"{clip.__module__}.{clip.__name__}, {foreach=}": (
            lambda layer, clip=clip, foreach=foreach: clip(layer.parameters(), 0.3, foreach=foreach)
        )
        for home, foreach in itertools.product((nn.utils, sl.optim), (None, True))
        for clip in (home.clip_grad_norm_, home.clip_grad_value_)
    },
}


@pytest.mark.parametrize("use", KEEP_IT_SMALL)
def test_a_usual_loop_keeps_it_small_and_rows_deferred(device, use):
    pair = Pair(device)
    for _ in range(3):
        pair.backward()
        for layer in pair.layers:
            KEEP_IT_SMALL[use](layer)
        assert pair.is_small()
        pair.ours.step(), pair.theirs.step()
    assert pair.ours.pending_steps(pair.weights[0]) == 3
    assert_close(*pair.weights)


def test_a_look_does_not_change_a_lazy_step():
    weights = []
    for look in (len, torch.t):
        torch.manual_seed(0)
        layer = sl.SparseLinear(23, 5)
        optimizer = sl.optim.AdamW(layer.parameters(), 0.1, updates="lazy")
        layer(sl.one_hot([1, 2], 23)).backward(torch.eye(2, 5) * torch.tensor([[0], [1]]))
        look(layer.weight.grad)
        optimizer.step()
        weights.append(layer.weight)
    assert_equal(*weights)


def test_it_owns_its_factors():
    layer = sl.SparseLinear(23, 5)
    optimizer, x, upstream = sl.optim.SGD(layer.parameters()), batch_of([3, 2], 23), integers(2, 5)
    want = x.to_dense().T @ upstream
    for given in (x.to_scipy(), x):
        optimizer.zero_grad()
        layer(given).backward(own := upstream.clone())
        own.zero_()
        given.values.zero_() if given is x else given.data.fill(0)
        assert_equal(layer.weight.grad + 0, want)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [0, 1, 70])
@pytest.mark.parametrize("rows", [(0,), (3,), (1601,), (40, 41)], ids=str)
def test_the_pass_that_copies_upstream_gives_the_bias_the_same_bits(rows, width, dtype):
    torch.set_num_threads(3)
    x = sl.one_hot(torch.randint(500, rows), 500)
    operands = [
        torch.zeros(*shape, width, dtype=dtype, requires_grad=True) for shape in ((500,), ())
    ]

    def gradients(upstream):
        out = sl.addmm(operands[1], x, operands[0], beta=3)
        return torch.autograd.grad(out, operands, upstream)

    strided = torch.randn(*rows, 2 * width).to(dtype)[..., ::2]
    want = gradients(strided)
    _optimizer = sl.optim.SGD(operands)
    for upstream in (strided.contiguous().clone(), strided):
        of_weight, of_bias = gradients(upstream)
        upstream.zero_()
        assert type(of_weight) is FactoredGradient
        assert_close((of_weight + 0, of_bias), want, rtol=0, atol=0)


def test_only_our_optimizers_weights_get_one():
    layer, x = sl.SparseLinear(23, 5), batch_of([2], 23)
    optimizers = [sl.optim.SGD(layer.parameters()) for _ in range(2)]
    for kind in (FactoredGradient, FactoredGradient, torch.Tensor):
        assert type(torch.autograd.grad(layer(x).sum(), layer.weight)[0]) is kind
        optimizers = optimizers[1:]


@pytest.mark.parametrize("sparse_grad", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_accumulation_is_exact_and_no_larger_than_the_dense_gradient(device, dtype, sparse_grad):
    layer = sl.SparseLinear(400, 16, False, device, dtype, sparse_grad=sparse_grad)
    optimizer, want = sl.optim.SGD(layer.parameters()), torch.zeros(400, 16)
    for _ in range(60):
        x, upstream = batch_of([5, 0, 9], 400), integers(3, 16)
        layer(x.to(device)).backward(upstream.to(device, dtype))
        want += x.to_dense().T @ upstream
        gradient = layer.weight.grad
        if sparse_grad:
            assert gradient._values().untyped_storage().nbytes() <= layer.weight.nbytes
        else:
            kept = sum(part.nbytes for factors in gradient.terms.factors for part in factors)
            assert kept <= layer.weight.nbytes / 4
    assert_equal(gradient.to_dense() * 1, want)
    optimizer.step()


@pytest.mark.parametrize("device", ["cpu", "reference"], indirect=True)
@pytest.mark.parametrize(("rows", "alpha"), [(2, 1), (2, 3), (40_000, 1)])
def test_a_batch_spoilt_after_its_check_is_refused_by_backward(device, rows, alpha):
    weight = nn.Parameter(torch.ones(9, 4))
    optimizer = sl.optim.SGD([weight], 0.1)
    x = sl.one_hot(torch.arange(rows) % 9, 9)
    out = sl.addmm(None, x, weight, alpha=alpha)
    x.indices.data[1] = 9
    with pytest.raises(IndexError, match="9"):
        out.sum().backward()
    optimizer.step()
    assert_equal(weight.detach(), torch.ones(9, 4))


def test_large_float16_terms_that_cancel_are_rounded_together():
    x = sl.one_hot(torch.zeros(4096, dtype=torch.int64), 10)
    layer = sl.SparseLinear(10, 64, False, dtype=torch.float16)
    optimizer = sl.optim.SGD(layer.parameters())
    for value in (100, -100):
        layer(x).backward(torch.full((4096, 64), value, dtype=torch.float16))
    assert_equal(layer.weight.grad.clone(), torch.zeros_like(layer.weight))
    optimizer.step()


def test_a_head_tied_to_a_layer_defers_its_weight_and_bias(device):
    results = []
    for kind, options in ((sl.optim.SGD, {"updates": "deferred"}), (torch.optim.SGD, {})):
        torch.manual_seed(0)
        layer, head = model = nn.ModuleList([sl.SparseLinear(90, 4), sl.SampledLinear(4, 90)])
        model.to(device)
        head.weight = layer.weight
        optimizer = kind(model.parameters(), 0.1, 0.9, **options)
        for x in [sl.multi_hot(torch.randint(90, (3, 2)), 90).to(device) for _ in range(4)]:
            optimizer.zero_grad()
            head.cross_entropy(layer(x), x, negatives=5).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
        assert not options or [optimizer.pending_steps(p) for p in head.parameters()] == [4, 4]
        results.append(model.state_dict())
    assert_close(*results)


@COMPILER_WARNINGS
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_model_defers_unless_it_must_be_one_graph(backend):
    for fullgraph in (False, True):
        torch.compiler.reset()
        pair, x = Pair(), batch_of([3, 2], 23)
        pair.ours.step(), pair.theirs.step()
        compiled = torch.compile(pair.layers[0], backend=backend, fullgraph=fullgraph)
        pair.ours.zero_grad(), pair.theirs.zero_grad()
        for layer in (compiled, pair.layers[1]):
            layer(x).sin().sum().backward()
        assert pair.is_small() != fullgraph
        pair.step_and_compare()

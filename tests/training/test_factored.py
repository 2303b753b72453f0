"""A gradient that is kept as its factors is the dense gradient to all other code."""

import copy
import itertools

import pytest
import torch
from support import COMPILER_WARNINGS, DTYPES, assert_equal, batch_of, integers
from torch import nn
from torch.testing import assert_close
from uses import UNSEEN, USES, ones

import sparse_linear as sl
from sparse_linear._core import strategies
from sparse_linear._core.native import cpu_module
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


@pytest.mark.parametrize("width", [1, 3, 16, 24, 130, 257, 1100])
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
@pytest.mark.parametrize("width", [1, 2, 3])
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
def test_a_pass_over_narrow_rows_changes_only_the_touched(
    instruction_set, name, options, width, dtype
):
    batches = unsorted_and_sorted([500, 0, 5, 400], 601)
    assert_every_strategy_agrees(name, options, batches, width, dtype)


def test_every_strategy_agrees_when_later_rows_have_other_columns_than_the_first():
    spans = [(0, 2000)] * 9 + [(0, 400), (1600, 2000), (900, 1100), (0, 1200), (800, 2000)] * 3
    columns = torch.cat([torch.randint(*span, (300,)).sort().values for span in spans])
    x = batch_of([300] * len(spans), 2000, columns=columns)
    batches = [x.with_values(torch.randn(x.nnz))]
    assert_every_strategy_agrees("Adagrad", {}, batches, 2, torch.float32)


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

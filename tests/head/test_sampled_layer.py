"""SampledLinear as a module, and in training."""

import copy
import pickle

import pytest
import torch
from support import COMPILER_WARNINGS, batch_of
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import sparse_linear as sl

pytestmark = COMPILER_WARNINGS


@pytest.mark.parametrize("sizes", [(3, 7), (4, 4)])
def test_it_starts_as_nn_linear_and_exchanges_checkpoints(sizes):
    head, linear = (
        (torch.manual_seed(1), kind(*sizes))[1] for kind in (sl.SampledLinear, nn.Linear)
    )
    assert_close(head.state_dict(), linear.state_dict(), rtol=0, atol=0)
    h = torch.randn(2, sizes[0])
    for source, target in ((head, linear), (linear, head)):
        source.reset_parameters()
        target.load_state_dict(source.state_dict())
        assert_close(head(h), linear(h))
    assert_close(pickle.loads(pickle.dumps(head))(h), linear(h))


class Autoencoder(nn.Module):
    def __init__(self, device, sparse_grad, is_tied=False):
        super().__init__()
        torch.manual_seed(0)
        options = {"device": device, "dtype": torch.float64, "sparse_grad": sparse_grad}
        self.first, self.head = (
            sl.SparseLinear(90, 3, **options),
            sl.SampledLinear(3, 90, **options),
        )
        if is_tied:
            self.head.weight = self.first.weight

    def forward(self, x, negatives=5):
        h = self.first(x).tanh()
        loss = self.head.cross_entropy(h, x, negatives=negatives)
        return loss + self.head(h, x).values.sin().sum()


def train(model, optimizer, clip=sl.optim.clip_grad_norm_, steps=range(12)):
    for step in steps:
        torch.manual_seed(step)
        x = batch_of([2, 0, 3], 90).to(model.first.weight.device)
        optimizer.zero_grad()
        model(x, None if step == 5 else 5).backward()
        clip(model.parameters(), 0.5)
        optimizer.step()


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adam", "AdamW"])
@pytest.mark.parametrize("updates", ["dense", "deferred"])
@pytest.mark.parametrize("is_tied", [False, True])
def test_training_equals_torch_optim(device, defer_small_weights, name, updates, is_tied):
    ours, theirs = (Autoencoder(device, sparse_grad, is_tied) for sparse_grad in (True, False))
    options = {"lr": 0.05} | {"SGD": {"momentum": 0.9, "weight_decay": 0.1}}.get(name, {})
    optimizer = getattr(sl.optim, name)(ours.parameters(), updates=updates, **options)
    train(ours, optimizer)
    peer = getattr(torch.optim, name)(theirs.parameters(), **options)
    train(theirs, peer, nn.utils.clip_grad_norm_)
    pending = 6 if updates == "deferred" and name != "Adagrad" else 0
    assert [optimizer.pending_steps(p) for p in ours.head.parameters()] == [pending] * 2
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-5, atol=1e-5)


def test_lazy_adam_equals_sparse_adam(device):
    ours, theirs = (sl.SampledLinear(3, 90, device=device, sparse_grad=True) for _ in range(2))
    theirs.load_state_dict(ours.state_dict())
    lazy = sl.optim.Adam(ours.parameters(), 0.05, updates="lazy")
    for head, optimizer in (
        (ours, lazy),
        (theirs, torch.optim.SparseAdam(theirs.parameters(), 0.05)),
    ):
        torch.manual_seed(0)
        for step in range(5):
            optimizer.zero_grad()
            head.cross_entropy(torch.randn(3).to(device), step, negatives=9).backward()
            optimizer.step()
    assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("kind", [sl.optim.FTRL, lambda p: sl.optim.Adagrad(p, rowwise=True)])
def test_our_own_rules_take_sparse_and_dense_gradients_alike(device, kind):
    models = [Autoencoder(device, sparse_grad) for sparse_grad in (True, False)]
    for model in models:
        train(model, kind(model.parameters()), steps=[5, 6, 7])
    assert_close(*(model.state_dict() for model in models))


@pytest.mark.parametrize(
    "read",
    [
        lambda head, h, at: head(h),
        lambda head, h, at: head(h, at).values,
        lambda head, h, at: torch.compile(head, backend="aot_eager")(h, at).values,
        lambda head, h, at: head.topk(h, 5).values,
        lambda head, h, at: head.cross_entropy(h, at),
        lambda head, h, at: head.binary_cross_entropy(
            h, at.with_values(at.values > 0), negatives=90
        ),
        lambda head, h, at: head.bias + 0,
        lambda head, h, at: copy.deepcopy(head).bias,
    ],
)
def test_every_way_to_read_sees_the_deferred_steps(real_device, defer_small_weights, read):
    torch.compiler.reset()
    h, at = torch.randn(2, 3).double().to(real_device), batch_of([40, 40], 90).to(real_device)
    found = []
    for updates in ("deferred", "dense"):
        model = Autoencoder(real_device, True)
        train(model, sl.optim.AdamW(model.parameters(), 0.05, weight_decay=1, updates=updates))
        with torch.no_grad():
            found.append(read(model.head, h, at))
    assert_close(*found, rtol=1e-5, atol=1e-5)


def test_a_kept_state_dict_neither_stops_deferral_nor_goes_stale(defer_small_weights):
    found = []
    for updates in ("dense", "deferred"):
        model = Autoencoder("cpu", True)
        optimizer = sl.optim.AdamW(model.parameters(), 0.05, weight_decay=1, updates=updates)
        found.append(model.state_dict())
        train(model, optimizer)
    assert optimizer.pending_steps(model.head.bias) == 6
    assert_close(found[0]["head.bias"], found[1]["head.bias"], rtol=1e-5, atol=1e-5)


def test_a_bias_of_millions_is_deferred_and_resumes_from_a_checkpoint():
    def step(head, optimizer, seed):
        torch.manual_seed(seed)
        optimizer.zero_grad()
        head.cross_entropy(torch.randn(2, 1), [seed, 9], negatives=50).backward()
        optimizer.step()

    heads = [sl.SampledLinear(1, 2_000_000, sparse_grad=True) for _ in range(2)]
    first, second = (sl.optim.AdamW(head.parameters(), updates="deferred") for head in heads)
    for seed in range(3):
        step(heads[0], first, seed)
    assert first.pending_steps(heads[0].bias) == 3
    heads[1].load_state_dict(heads[0].state_dict())
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for head, optimizer in zip(heads, (first, second), strict=True):
        step(head, optimizer, 3)
    assert torch.equal(heads[0].bias, heads[1].bias)


@pytest.mark.parametrize("negatives", [None, 3])
def test_a_step_between_forward_and_backward_is_caught(negatives):
    head, h = sl.SampledLinear(3, 9, sparse_grad=True), torch.ones(1, 3, requires_grad=True)
    first, second = (head.cross_entropy(h, [1], negatives=negatives) for _ in range(2))
    first.backward()
    sl.optim.SGD(head.parameters()).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        second.backward()


def test_symbolic_tracing():
    class Model(nn.Sequential):
        def forward(self, h, at):
            return self[0](h, at)

    model, h, at = Model(sl.SampledLinear(3, 9)), torch.randn(2, 3), batch_of([1, 2], 9)
    assert_close(torch.fx.symbolic_trace(model)(h, at).values, model(h, at).values)


@pytest.mark.parametrize("method", ["cross_entropy", "binary_cross_entropy", "topk"])
def test_symbolic_tracing_of_a_loss_or_the_top_k_is_refused(method):
    class Model(nn.Sequential):
        def forward(self, h, argument):
            return getattr(self[0], method)(h, argument)

    with pytest.raises(RuntimeError, match="cannot be captured, traced or exported"):
        torch.fx.symbolic_trace(Model(sl.SampledLinear(3, 9)))


@pytest.mark.parametrize(
    "hook",
    [nn.utils.spectral_norm, nn.utils.weight_norm, lambda m: prune.l1_unstructured(m, "bias", 2)],
)
@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated:FutureWarning")
def test_parameters_that_a_hook_computes_are_never_stale(hook):
    head, h = hook(sl.SampledLinear(3, 9, sparse_grad=True)).eval(), torch.randn(2, 3)
    ids, leaves = torch.tensor([1, 8]), list(head.parameters())
    for call, dense in [
        (lambda: head.cross_entropy(h, ids), lambda z: nn.functional.cross_entropy(z, ids)),
        (
            lambda: head.cross_entropy(h, ids, negatives=9),
            lambda z: nn.functional.cross_entropy(z, ids),
        ),
        (lambda: head.topk(h, 2).values.sum(), lambda z: z.topk(2).values.sum()),
    ]:
        for leaf in leaves:
            leaf.data.add_(torch.rand_like(leaf))
        pair = (call(), dense(head(h)))
        assert_close(*([y, *(g.to_dense() for g in torch.autograd.grad(y, leaves))] for y in pair))


def test_what_can_be_exported():
    class Model(nn.Sequential):
        def forward(self, h, at, excludes):
            head = self[0]
            return head(h), head(h, at).values, head.topk(h, 2, exclude=at if excludes else None)[1]

    model, h, at = Model(sl.SampledLinear(3, 9)), torch.randn(3, 3), batch_of([1, 0, 2], 9)
    program = sl.export.to_program(model, h[:2], at[:2], False).module()
    assert_close(program(h, at.offsets.long(), at.indices.long(), at.values), model(h, at, False))
    with pytest.raises(RuntimeError, match="after masking any classes to exclude"):
        sl.export.to_program(model, h, at, True)

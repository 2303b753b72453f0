"""The tables equal PyTorch's, and train at the cost of the rows that they look up."""

import copy
import pickle

import pytest
import torch
from support import COMPILER_WARNINGS, DTYPES, assert_equal, misaligned
from torch import nn
from torch.testing import assert_close

import sparse_linear as sl
from sparse_linear._ops.gradient import FactoredGradient

pytestmark = pytest.mark.usefixtures("defer_small_weights")

IDS = torch.tensor([3, 0, 3, 39, 0, 7])
STARTS = torch.tensor([0, 2, 2, 5, 6])


def jagged(values):
    return torch.nested.nested_tensor_from_jagged(values, STARTS.to(values.device))


def compare(stock, device, arguments_of, is_fast=True):
    ours = sl.convert(copy.deepcopy(stock)).to(device)
    optimizer, results = sl.optim.SGD(ours.parameters()), []
    for table in (ours, stock):
        values = torch.linspace(-1, 2, 6, device=table.weight.device).requires_grad_()
        out = table(*arguments_of(IDS.to(table.weight.device), values))
        out = out.values() if out.is_nested else out
        (out * torch.arange(out.numel()).view(out.shape).to(out)).sum().backward()
        results.append([out, table.weight.grad.to_dense() + 0, values.grad])
    assert (type(ours.weight.grad) is FactoredGradient) == is_fast
    assert_close(*results, check_device=False)
    optimizer.step()


@pytest.mark.parametrize(
    "options",
    [{}, {"padding_idx": 0}, {"padding_idx": -1}, {"sparse": True}, {"max_norm": 1.0}],
    ids=str,
)
@pytest.mark.parametrize(
    "form",
    [
        torch.clone,
        torch.Tensor.int,
        jagged,
        lambda i: i.view(2, 3).T,
        lambda i: i[1],
        lambda i: i[:0],
    ],
)
def test_embedding(device, options, form):
    if form is jagged and options.keys() & {"sparse", "max_norm"}:
        options = {"padding_idx": 3}  # PyTorch has neither for nested ids
    compare(
        nn.Embedding(40, 5, **options), device, lambda i, _: [form(i)], "max_norm" not in options
    )


BAGS = {
    "starts": lambda ids, values: [ids, STARTS[:-1].to(ids), values],
    "with the end": lambda ids, values: [ids.int(), STARTS.to(ids).int(), values],
    "2-D": lambda ids, values: [ids.view(3, 2).T, None, values.view(3, 2).T],
    "nested": lambda ids, values: [
        n := jagged(ids),
        None,
        torch.nested.nested_tensor_from_jagged(values, n.offsets()),
    ],
}


@pytest.mark.parametrize("padding_idx", [None, 0])
@pytest.mark.parametrize("mode", ["sum", "weighted", "mean", "max", "by frequency"])
@pytest.mark.parametrize("form", BAGS)
def test_embedding_bag(device, form, mode, padding_idx):
    stock = nn.EmbeddingBag(40, 5, padding_idx=padding_idx, include_last_offset="end" in form)
    stock.mode = mode if mode in ("mean", "max") else "sum"
    stock.scale_grad_by_freq = mode == "by frequency"
    count = 3 if mode == "weighted" else 2
    compare(stock, device, lambda *a: BAGS[form](*a)[:count], mode in ("sum", "weighted", "mean"))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_mean_of_bags_of_many_lengths(device, dtype):
    lengths = torch.tensor([0, 1, 3, 41, 300, 0, 7])
    ids, starts = torch.randint(40, (int(lengths.sum()),)), lengths.cumsum(0) - lengths
    table = sl.EmbeddingBag(40, 5, dtype=dtype, device=device)
    stock = nn.EmbeddingBag.from_pretrained(table.weight.detach().cpu().double(), freeze=False)
    got, want = table(ids.to(device), starts.to(device)), stock(ids, starts)
    torch.autograd.backward([got.sum(), want.sum()])
    assert_close(got.cpu(), want.to(dtype))
    assert_close(table.weight.grad.cpu(), stock.weight.grad.to(dtype))


def test_the_padding_row_is_read_and_gets_no_gradient_even_a_nan():
    table = sl.Embedding.from_pretrained(torch.ones(4, 2), freeze=False, padding_idx=1, sparse=True)
    out = table(torch.tensor([1, 2]))
    out.backward(torch.tensor([[torch.nan] * 2, [3, 4]]))
    assert out.tolist() == [[1, 1], [1, 1]]
    assert table.weight.grad.is_sparse
    assert table.weight.grad.to_dense().tolist() == [[0, 0], [0, 0], [3, 4], [0, 0]]


@pytest.mark.parametrize("kind", [sl.Embedding, sl.EmbeddingBag])
def test_ids_may_lie_at_any_address_of_a_file_and_change_before_backward(kind):
    ids = torch.frombuffer(bytearray(b"-" + IDS.numpy().tobytes()), dtype=IDS.dtype, offset=1)
    table, stock = kind(40, 5), kind.__bases__[1](40, 5)
    stock.load_state_dict(table.state_dict())
    got, want = table(ids.view(2, 3)), stock(IDS.view(2, 3))
    ids.untyped_storage().fill_(0)
    torch.autograd.backward([got.sum(), want.sum()])
    assert_close([got, table.weight.grad], [want, stock.weight.grad])


@pytest.mark.parametrize("bad", [-1, 40, 2**32])
@pytest.mark.parametrize("kind", ["one", "mean", "max"])
def test_an_id_out_of_range_is_an_index_error(device, kind, bad):
    table = (
        sl.Embedding(40, 5) if kind == "one" else sl.EmbeddingBag(40, 5, mode=kind, padding_idx=0)
    )
    with pytest.raises(IndexError, match=f"id {bad} is out of range for 40 rows"):
        table.to(device)(torch.tensor([[1, bad]], device=device))


@pytest.mark.parametrize(
    ("arguments", "error", "match"),
    [
        ([IDS], ValueError, "no offsets"),
        ([IDS.view(2, 3), STARTS], ValueError, "2-D ids with no offsets"),
        ([IDS, torch.tensor([1, 3])], ValueError, "start at 0"),
        ([IDS, torch.tensor([0, 9])], ValueError, "never decrease"),
        ([IDS, STARTS, torch.ones(6)], NotImplementedError, "mode='sum'"),
        ([[1, 2]], TypeError, "must be a tensor"),
    ],
)
def test_bad_bags_are_named(arguments, error, match):
    with pytest.raises(error, match=match):
        sl.EmbeddingBag(40, 5)(*arguments)


def test_ids_may_change_before_the_step_and_autocast_changes_nothing():
    table, ids = sl.Embedding(40, 1, _weight=torch.zeros(40, 1)), IDS.clone()
    optimizer = sl.optim.SGD(table.parameters(), 1.0)
    with torch.autocast("cpu"):
        out = table(ids)
    ids.zero_()
    out.sum().backward()
    optimizer.step()
    assert out.dtype == torch.float32
    assert_equal(table.weight[:, 0], -IDS.bincount())


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


class Model(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.one, self.scaled = nn.Embedding(400, 4, 0, **options), Scaled(400, 4, **options)
        self.bag, self.head = nn.EmbeddingBag(400, 4, **options), nn.Linear(4, 1)
        self.scaled.weight = self.one.weight

    def forward(self, ids):
        return self.head((self.one(ids) * self.scaled(ids)).sum(1) + self.bag(ids))


def train(model, optimizer, between=lambda model: None, steps=4):
    torch.manual_seed(0)
    seen = []
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randint(400, (3, 5))).sin().sum().backward()
        optimizer.step()
        seen.append(between(model))
    return seen


def twins(**options):
    torch.manual_seed(1)
    model = Model(**options).double()
    stock = Model().double()
    stock.load_state_dict(model.state_dict())
    ours = sl.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=0.1, updates="deferred")
    return (model, ours), (stock, torch.optim.SGD(stock.parameters(), 0.01, 0.9, weight_decay=0.1))


def test_convert_keeps_ties_hooks_and_a_live_optimizer():
    (model, optimizer), stock = pair = twins()
    calls = []
    hook = model.bag.register_forward_hook(lambda *_: calls.append(1))
    for each in pair:
        train(*each)
    sl.convert(model)
    for each in pair:
        train(*each)
    hook.remove()
    assert (len(calls), type(model.one), type(model.head)) == (8, sl.Embedding, nn.Linear)
    assert [optimizer.pending_steps(table.weight) for table in (model.one, model.bag)] == [4, 4]
    for other in (model, pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert isinstance(other.scaled, Scaled)
        assert isinstance(other.scaled, sl.Embedding)
        assert_close(other.state_dict(), stock[0].state_dict())


@pytest.mark.parametrize("lend", [misaligned, lambda w: torch.from_numpy(w.numpy().copy())])
def test_a_table_on_borrowed_memory_trains_and_names_the_cure(lend):
    (model, optimizer), stock = pair = twins()
    weight = sl.convert(model).bag.weight
    weight.data = lend(weight.detach())
    with pytest.warns(UserWarning, match=r"weight\.data = weight\.data\.clone\(\)"):
        train(model, optimizer)
    train(*stock)
    weight.data = weight.data.clone()
    for each in pair:
        train(*each)
    assert optimizer.pending_steps(weight) == 4
    assert_close(model.state_dict(), stock[0].state_dict())


@torch.no_grad()
def test_a_misaligned_table_is_not_copied_to_serve():
    table = sl.Embedding(4000, 5, _weight=misaligned(weight := torch.randn(4000, 5)))
    with torch.profiler.profile(acc_events=True) as seen:
        out = table(IDS)
    assert_equal(out, weight[IDS])
    assert "aten::clone" not in {event.name for event in seen.events()}


def test_convert_by_name_or_not_at_all():
    model = Model()
    with pytest.raises(ValueError, match="no submodule 'other'"):
        sl.convert(model, "bag", "other")
    assert type(model.bag) is nn.EmbeddingBag
    sl.convert(model, "bag", "head")
    kinds = [nn.Embedding, sl.EmbeddingBag, sl.SparseLinear]
    assert [type(each) for each in (model.one, model.bag, model.head)] == kinds


def test_unconverted_sparse_tables_defer():
    (model, optimizer), stock = pair = twins(sparse=True)
    for each in pair:
        train(*each)
    assert model.one.weight.grad.is_sparse
    assert [optimizer.pending_steps(table.weight) for table in (model.one, model.bag)] == [4, 4]
    assert_close(model.state_dict(), stock[0].state_dict())


def assigned_through_data(model):
    model.one.weight.data[model.one.padding_idx] = 1


ROW_USES = {
    "assigned": torch.no_grad()(lambda m: m.one.weight.__setitem__((-3, slice(2)), 1)),
    "filled": torch.no_grad()(lambda m: m.one.weight[5].fill_(1).clone()),
    "data assigned": assigned_through_data,
    "data filled": lambda m: m.one.weight.data[5].fill_(2).clone(),
    "detached row": lambda m: m.one.weight[5].detach().mul_(2).clone(),
    "list": lambda m: m.one.weight[[7, -1]],
    "slice": lambda m: m.one.weight[-9::2].clone(),
    "tensor": lambda m: m.one.weight[IDS.view(2, 3), 1:].clone(),
    "gradient": lambda m: torch.autograd.grad(m.one.weight[IDS].square().sum(), m.one.weight),
    "index_select": lambda m: m.one.weight.index_select(0, IDS),
    "index_fill_": torch.no_grad()(lambda m: m.one.weight.index_fill_(0, IDS, 1) is m.one.weight),
}


@pytest.mark.parametrize("use", ROW_USES)
def test_a_few_rows_by_index_leave_the_others_behind(use):
    (model, optimizer), stock = pair = twins()
    sl.convert(model)
    got, want = (train(*each, ROW_USES[use]) for each in pair)
    assert optimizer.pending_steps(model.one.weight) == 4
    assert_close([got, model.state_dict()], [want, stock[0].state_dict()])


def test_a_kept_view_of_a_row_stays_true():
    pair, rows = twins(), []
    sl.convert(pair[0][0])
    for model, optimizer in pair:
        train(model, optimizer)
        rows.append(model.one.weight.data[5])
    with pytest.warns(UserWarning, match="a view"):
        train(*pair[0])
    train(*pair[1])
    assert_close(*rows)


@pytest.mark.parametrize("key", [IDS[:1].expand(400) > 0, ..., None, slice(None), True])
def test_any_other_index_sees_every_row(key):
    pair = twins()
    sl.convert(pair[0][0])
    assert_close(*(train(*each) and each[0].one.weight[key] for each in pair))


@COMPILER_WARNINGS
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.slow
def test_a_converted_model_compiles_traces_and_exports():
    torch.compiler.reset()
    (model, optimizer), stock = twins()
    train(torch.compile(sl.convert(model), backend="aot_eager"), optimizer), train(*stock)
    assert optimizer.pending_steps(model.bag.weight) == 4
    ids = IDS.view(2, 3)
    whole = torch.no_grad()(torch.compile(model.eval(), backend="aot_eager", fullgraph=True))
    for other in (whole, torch.fx.symbolic_trace(model), sl.export.to_program(model, ids).module()):
        assert_close(other(ids), stock[0](ids))


def test_nested_ids_pad_to_their_longest_and_a_half_mean_does_not_overflow():
    ids = sl.Vocabulary(["a"])([["a"] * 400, ["a"] * 3])
    weight = torch.full((1, 2), 200.0, dtype=torch.float16)
    assert sl.Embedding.from_pretrained(weight)(ids).to_padded_tensor(0).shape == (2, 400, 2)
    assert sl.EmbeddingBag.from_pretrained(weight)(ids).tolist() == [[200, 200]] * 2

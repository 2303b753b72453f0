"""Raw ids, narrow weights and bad input, in every runtime. One model has them all, to save time."""

import numpy as np
import pytest
import torch
from support import COMPILER_WARNINGS, batch_of
from torch import nn
from torch.testing import assert_close

import sparse_linear as sl

pytestmark = [
    COMPILER_WARNINGS,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]
OLD_INDUCTOR = pytest.mark.xfail(
    torch.__version__ < "2.12", reason="it writes C++ that does not compile", strict=True
)
LENGTHS = [[3, 0, 9, 0], [1], [0], [0, 0, 0], [40] * 70, [2500, 1]]


class Served(nn.Module):
    def __init__(self):
        super().__init__()
        self.joined, self.head = sl.SparseLinear(19, 4), sl.SampledLinear(4, 5)
        self.small = sl.QuantizedSparseLinear.from_float(sl.SparseLinear(7, 4))

    def forward(self, city, tags, numbers, offsets, indices, values):
        words = sl.SparseBatch(offsets, indices, values, (offsets.shape[0] - 1, 7))
        parts = [sl.one_hot(city, 2, unknown="ignore"), sl.multi_hot(tags, 7), numbers, words]
        return self.head(
            self.joined(sl.normalize(sl.cat(parts, -1))) + self.small(words) + self.small(parts[1])
        )


def inputs_of(lengths):
    """With padding, unknown ids, zeros and repeats."""
    x, rows = batch_of(lengths, 7, index_type=torch.int64), len(lengths)
    ids = {"city": torch.randint(-1, 4, (rows,)), "tags": torch.randint(-1, 7, (rows, 3))}
    parts = {"offsets": x.offsets, "indices": x.indices, "values": x.values}
    return ids | {"numbers": torch.randn(rows, 3).relu()} | parts


def spoiled():
    """Each is wrong in one way. A column of 7 would be the next part's first."""
    for name, place, numbers in [
        ("indices", 1, (-1, -7, 7, 2**32 + 1, -(2**63))),
        ("tags", (0, 0), (-2, 7)),
        ("offsets", 0, (-1, 1)),
        ("offsets", 1, (-1, 5, 2**63 - 1)),
        ("offsets", 3, (5, 7, -6)),
    ]:
        for number in numbers:
            inputs = inputs_of([2, 2, 2])
            inputs[name][place] = number
            yield inputs


@pytest.mark.parametrize(
    "target",
    [
        "saved_program",
        pytest.param("inductor_package", marks=[pytest.mark.extended, OLD_INDUCTOR]),
        "onnx_runtime",
        "iree_runtime",
    ],
)
def test_raw_ids_and_bad_input(script, tmp_path, target):
    model = Served()
    run = getattr(script("export_model"), target)(model, [*inputs_of([2, 3]).values()], tmp_path)

    def served(inputs):
        return torch.as_tensor(run({name: tensor.numpy() for name, tensor in inputs.items()}))

    for inputs in spoiled():
        if target == "iree_runtime":
            assert served(inputs).isnan().any()
        else:
            with pytest.raises(
                Exception, match=r"out of (range|data bounds)|must be in|must ascend|API call"
            ):
                served(inputs)
    for threads, lengths in zip([1, 2, 8] * 2, LENGTHS, strict=True):
        torch.set_num_threads(threads)
        inputs = inputs_of(lengths)
        assert_close(served(inputs), model(**inputs), rtol=1e-4, atol=1e-4)


def with_lenient_gather(exported):
    """As on ONNX Runtime's CUDA provider, a negative index wraps, and a bad one gives zeros."""
    from onnx.reference import ReferenceEvaluator
    from onnx.reference.op_run import OpRun

    class Gather(OpRun):
        def _run(self, data, indices, axis=0):
            size = data.shape[axis]
            padded = np.insert(data, size, 0, axis)
            is_within = (-size <= indices) & (indices < size)
            return (np.take(padded, np.where(is_within, indices % max(size, 1), size), axis),)

    evaluator = ReferenceEvaluator(exported.model_proto, new_ops=[Gather])
    return lambda *tensors: evaluator.run(
        None, {name: t.numpy() for name, t in zip(evaluator.input_names, tensors, strict=True)}
    )[0]


@pytest.mark.parametrize("kind", [torch.float32, torch.int8], ids=str)
def test_onnx_refuses_bad_input_where_gather_does_not(kind):
    layer, x = layer_of(kind), batch_of([2, 1], 50, index_type=torch.int64)
    run = with_lenient_gather(sl.export.to_onnx(layer, x))
    assert_close(torch.tensor(run(x.offsets, x.indices, x.values)), layer(x))
    for offsets, column in [
        *(([0, 2, 3], column) for column in (-1, -51, 50, 2**32)),
        *(([0, 3], column) for column in (-1, 50)),
        *((offsets, 0) for offsets in ([1, 2, 3], [0, -1, 3], [0, 4, 3], [0, 2], [0, 4], [])),
    ]:
        with pytest.raises(Exception, match="Sub"):
            run(torch.tensor(offsets).long(), torch.tensor([1, column, 2]), x.values)


class OneBag(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = sl.SparseLinear(7, 2)

    def forward(self, ids):
        return self.layer(sl.multi_hot(ids, 7)).argmax()


def test_onnx_checks_a_model_that_always_has_one_row():
    model, ids = OneBag(), torch.tensor([1, 2, 3])
    run = with_lenient_gather(sl.export.to_onnx(model, ids))
    assert run(ids) == model(ids)
    for bad in (-2, 7):
        with pytest.raises(Exception, match="Sub"):
            run(torch.tensor([1, bad]))


def test_one_compiled_graph_takes_raw_ids_and_trains(real_device):
    torch.compiler.reset()
    model = Served().to(real_device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for number, lengths in enumerate([[3, 0, 9, 0, 1], [40] * 70]):
        inputs = {name: tensor.to(real_device) for name, tensor in inputs_of(lengths).items()}
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            outs = (each(**inputs).square().mean() for each in (compiled, model))
            assert_close(*([y, *torch.autograd.grad(y, [*model.parameters()])] for y in outs))
    inputs["tags"][0, 0] = 7
    with pytest.raises(IndexError, match="has column 7, but there are 7"):
        compiled(**inputs)


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, ids, values):
        return self.function(ids, values).to_dense()


def bags(ids, values):
    return sl.multi_hot(ids, 7, values=values, ignore_index=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda ids, values: sl.one_hot(ids.int(), 7),
        lambda ids, values: sl.cat([bags(ids, values), sl.multi_hot(ids, 7)]),
        lambda ids, values: sl.cat([bags(ids, values), sl.one_hot(ids[:, :, 0], 7)], 1),
        lambda ids, values: sl.normalize(bags(ids, values), 1),
        lambda ids, values: sl.normalize(values.relu(), torch.inf),
    ],
)
def test_other_shapes_and_options_export(function):
    def inputs(rows):
        return torch.randint(7, (rows, 2, 4)), torch.randn(rows, 2, 4)

    model = Calls(function)
    program = sl.export.to_program(model, *inputs(3)).module()
    for given in (inputs(1), inputs(9)):
        assert_close(program(*given), model(*given))


def test_what_cannot_be_exported_as_it_is_written_says_why():
    example = torch.tensor([1, 2]), torch.ones(2)
    with pytest.raises(TypeError, match="Look up any categories before the model"):
        sl.export.to_program(Calls(lambda ids, _: sl.one_hot(ids, categories=[1, 2])), *example)
    with pytest.warns(UserWarning, match=r"first dimension of ids at 2.*x\.shape\[0\]"):
        sl.export.to_program(Calls(lambda ids, _: sl.one_hot(ids.view(len(ids)), 3)), *example)


def layer_of(kind):
    layer = sl.SparseLinear(50, 64)
    return sl.QuantizedSparseLinear.from_float(layer) if kind is torch.int8 else layer.to(kind)


@pytest.mark.parametrize("kind", [torch.float64, torch.float16, torch.int8], ids=str)
def test_a_weight_keeps_its_type_and_no_tensor_has_entries_times_outputs(kind):
    layer, x = layer_of(kind), batch_of([500] * 40, 50, index_type=torch.int64)
    program = sl.export.to_program(layer, x[:2])
    assert {t.dtype for t in program.state_dict.values() if t.shape == (50, 64)} == {kind}
    values = x.values.to(torch.float32 if kind is torch.int8 else kind)
    with torch.no_grad(), torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        out = program.module()(x.offsets, x.indices, values)
    assert_close(out, layer(x), **({"rtol": 1e-4, "atol": 1e-4} if kind is torch.int8 else {}))
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    if kind is torch.float64 or torch.__version__ >= "2.13":
        assert 0 < largest < x.nnz * 64
    else:  # as docs/serving.md says
        assert largest == x.nnz * 64 * torch.float32.itemsize


@pytest.mark.parametrize("kind", [torch.float32, torch.float16, torch.int8], ids=str)
def test_onnx_at_any_threads_with_the_weight_stored_once_in_its_type(kind, tmp_path):
    import onnxruntime

    layer = layer_of(kind)
    exported = sl.export.to_onnx(layer, batch_of([1], 50), path=tmp_path / "model.onnx")
    stored = [v.const_value for v in exported.model.graph.initializers.values()]
    assert [t.nbytes for t in stored if t.size >= 50 * 64] == [50 * 64 * kind.itemsize]
    for threads in (1, 2, 8):
        (options := onnxruntime.SessionOptions()).intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(tmp_path / "model.onnx", options)
        for lengths in [*LENGTHS, []]:
            x = batch_of(lengths, 50, index_type=torch.int64)
            values = x.values.numpy().astype(np.float16 if kind is torch.float16 else np.float32)
            feed = {"input_offsets": x.offsets.numpy(), "input_indices": x.indices.numpy()}
            (out,) = session.run(None, feed | {"input_values": values})
            assert_close(torch.tensor(out), layer(x), rtol=1e-3, atol=1e-4)
    with pytest.raises(Exception, match="out of range"):
        session.run(None, feed | {"input_values": np.ones(1, values.dtype)})


def test_plain_export_of_an_int8_layer():
    layer, x = layer_of(torch.int8), batch_of([3, 0, 4], 50)
    assert_close(torch.export.export(layer, (x,)).module()(x), layer(x))


def test_an_int8_export_has_no_partial_gradient():
    x = batch_of([3, 2], 50, index_type=torch.int64)
    program = sl.export.to_program(layer_of(torch.int8), x).module()
    assert not program(x.offsets, x.indices, x.values.requires_grad_()).requires_grad


def test_a_converter_that_drops_the_assertions_gives_nan():
    import onnxruntime

    x = batch_of([3, 2], 50, index_type=torch.int64)
    converted = torch.onnx.export(sl.export.to_program(layer_of(torch.float32), x), verbose=False)
    session = onnxruntime.InferenceSession(converted.model_proto.SerializeToString())
    x.indices[0] = 55
    feed = {f"input_{name}": getattr(x, name).numpy() for name in ("offsets", "indices", "values")}
    assert np.isnan(session.run(None, feed)[0]).any(1).tolist() == [True, False]

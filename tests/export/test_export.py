"""Each artefact is run at sizes other than its example's, and compared with the eager model."""

import io
import re
import sys
import zipfile

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from support import batch_of, run_python
from torch import nn
from torch.export import Dim
from torch.testing import assert_close
from twins import raw

import sparse_linear as sl

# The exporters use deprecated parts of their own libraries.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

LENGTHS = [[3, 0, 9, 0], [1], [0], [0, 0, 0], [40] * 70]
ONE_ROW = sp.csr_array(np.eye(1, 7))

WITHOUT_THE_PACKAGE = """
import sys, torch, torch._inductor.codecache
sys.modules["sparse_linear"] = None
if sys.argv[1] == "program":
    model = torch.export.load("model.pt2").module()
else:
    model = torch._inductor.aoti_load_package("model.pt2")
torch.save([model(*parts).detach() for parts in torch.load("inputs.pt")], "outputs.pt")
"""


@pytest.fixture
def model():
    return nn.Sequential(sl.SparseLinear(7, 5, sparse_grad=True), nn.Dropout(), nn.Linear(5, 2))


@pytest.fixture
def batches():
    batches = (batch_of(lengths, 7, index_type=torch.int64) for lengths in LENGTHS)
    return [x.with_values(torch.randn(x.nnz)) for x in batches]


def parts(x):
    return x.offsets, x.indices, x.values


@pytest.mark.parametrize("kind", ["program", "package"])
def test_in_a_process_without_the_package(model, batches, kind, tmp_path):
    program = sl.export.to_program(model, ONE_ROW)
    assert model.training
    if kind == "program":
        torch.export.save(program, tmp_path / "model.pt2")
    else:
        torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    torch.save(list(map(parts, batches)), tmp_path / "inputs.pt")
    run_python("-c", WITHOUT_THE_PACKAGE, kind, cwd=tmp_path)
    assert_close(torch.load(tmp_path / "outputs.pt"), list(map(model.eval(), batches)))


@pytest.mark.parametrize(
    ("target", "options"),
    [("onnx_runtime", ()), ("iree_runtime", ("torch",)), ("iree_runtime", ("linalg-on-tensors",))],
    ids=str,
)
def test_other_runtimes(script, model, batches, target, options, tmp_path):
    example = script("export_model")
    run = getattr(example, target)(model, [ONE_ROW], tmp_path, *options)
    for x in batches:
        assert_close(torch.tensor(run(example.flat_inputs(x.to_scipy()))), model.eval()(x))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = sl.SparseLinear(7, 2)

    def forward(self, words, shift, tokens, scale):
        return self.layer(words) * scale + shift + self.layer(tokens).sum(1)


def test_several_inputs_are_flat_and_named():
    def inputs(rows):
        tokens = sl.one_hot(torch.randint(-1, 7, (rows, 3)), 7)
        return batch_of([rows - 1] * rows, 7, index_type=torch.int64), torch.randn(rows, 2), tokens

    model = Mixed()
    program = sl.export.to_program(model, *inputs(1), 3)
    assert program.graph_signature.user_inputs == (
        *("words_offsets", "words_indices", "words_values", "shift"),
        *("tokens_offsets", "tokens_indices", "tokens_values"),
    )
    words, shift, tokens = inputs(6)
    assert_close(
        program.module()(*parts(words), shift, *parts(tokens)), model(words, shift, tokens, 3)
    )


class Personal(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = sl.SparseLinear(100_000, 1)

    def forward(self, words, user, age):
        return self.layer(words) + self.layer(sl.one_hot(user, 100_000)) + age


def saved_bytes(kind, *arguments):
    exported = getattr(sl.export, f"to_{kind}")(*arguments)
    if kind == "onnx":
        return exported.model_proto.SerializeToString()
    if kind == "mlir":
        return exported.operation.get_asm(enable_debug_info=True).encode()
    torch.export.save(exported, file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        return b"".join(map(archive.read, archive.namelist()))


@pytest.mark.parametrize("kind", ["program", "onnx", "mlir"])
def test_an_export_holds_nothing_of_the_example(kind):
    words = sl.multi_hot([[73519] * 4321], 100_000).with_values(torch.full((4321,), 1234.5625))
    saved = saved_bytes(kind, Personal(), words, torch.tensor([86413]), torch.tensor([[47.8125]]))
    for secret in (np.int64(73519), np.int64(86413), np.float32(1234.5625), np.float32(47.8125)):
        assert secret.tobytes() not in saved
        assert not re.search(rf"\b{secret}\b".encode(), saved)
    assert not re.search(rb"\b432[13]\b", saved)  # nor how many entries it had


def test_plain_export_takes_a_batch_and_loads_safely(model, batches, tmp_path):
    sizes = [[{0: Dim.DYNAMIC}] * 3]
    program = torch.export.export(model.eval(), (batches[0],), dynamic_shapes=sizes)
    torch.export.save(program, tmp_path / "model.pt2")
    assert_close(
        torch.export.load(tmp_path / "model.pt2").module()(batches[-1]), model(batches[-1])
    )
    torch.save(batches[0], tmp_path / "x.pt")
    assert_close(parts(torch.load(tmp_path / "x.pt", weights_only=True)), parts(batches[0]))


@pytest.mark.parametrize("plain", [False, True])
def test_deferred_rows_are_exported_up_to_date(plain):
    layer, x = sl.SparseLinear(20_000, 16, sparse_grad=True), batch_of([2, 2], 20_000)
    optimizer = sl.optim.AdamW(layer.parameters(), 0.5, weight_decay=1, updates="deferred")
    layer(x).sum().backward()
    optimizer.step()
    stale = raw(layer.weight)
    program = torch.export.export(layer, (x,)) if plain else sl.export.to_program(layer, x)
    exported = next(iter(program.state_dict.values())).clone()
    assert not torch.equal(exported, stale)
    assert_close(exported, layer.state_dict()["weight"])


@pytest.mark.parametrize(("extra", "module"), [("onnx", "onnxscript"), ("mlir", "torch_mlir.fx")])
def test_a_missing_extra_names_the_command(model, monkeypatch, extra, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf'pip install "\.\[{extra}\]"'):
        getattr(sl.export, f"to_{extra}")(model, ONE_ROW)


@pytest.mark.extended
def test_the_example_checks_every_target():
    assert run_python("examples/export_model.py").stdout.count("same answers") == 3


@pytest.mark.parametrize(
    "make", [sp.csr_array, sp.coo_array, lambda x: torch.tensor(x).to_sparse()]
)
def test_a_model_that_converts_a_matrix_of_its_own_is_refused(make):
    matrix = make(np.eye(3, dtype="f"))

    class Model(nn.Module):
        def forward(self, weight):
            return sl.addmm(None, matrix, weight)

    with pytest.raises(TypeError, match=r"cannot convert .* sl\.as_batch"):
        torch.export.export(Model(), (torch.ones(3, 2),))

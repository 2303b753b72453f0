"""Programs and files from a release work with today's code. fixtures/make.py wrote the files."""

import operator
import pickle

import pytest
import scipy.sparse as sp
import torch
from fixtures import make
from support import ROOT, assert_equal
from torch.testing import assert_close

import sparse_linear as sl

FIXTURES = ROOT / "tests/fixtures"
MATRIX = torch.from_numpy(make.MATRIX)


@pytest.fixture
def objects():
    return pickle.loads((FIXTURES / "objects_v1.pkl").read_bytes())


@pytest.mark.parametrize("name", make.OPTIMIZERS)
def test_a_pickled_model_and_optimizer_train_on(objects, name):
    runs = [objects["training"][name], make.one_step_in(name)]
    for model, optimizer in runs:
        assert type(optimizer) is getattr(sl.optim, name)
        make.train(model, optimizer)
    assert_close(*([model.state_dict(), o.state_dict()["state"]] for model, o in runs))
    assert runs[0][1].state_dict()["param_groups"] == runs[1][1].state_dict()["param_groups"]


def test_a_pickled_batch(objects):
    for batch in (objects["batch"], torch.load(FIXTURES / "batch_v1.pt", weights_only=True)):
        assert type(batch) is sl.SparseBatch
        assert_equal(batch.to_dense(), MATRIX)


def test_a_pickled_dataset_and_loader(objects):
    for from_scipy, from_batch, labels in (objects["dataset"][:], *objects["loader"]):
        assert_equal(from_scipy.to_dense(), MATRIX)
        assert_equal(from_batch.to_dense(), MATRIX)
        assert labels.tolist() == [0, 1, 2]


def test_pickled_functions_and_classes(objects):
    assert {"addmm", "as_batch", "one_hot", "optim.AdamW"} < objects["callables"].keys()
    for name, member in objects["callables"].items():
        assert member is operator.attrgetter(name)(sl)
    assert_close(objects["transform"](MATRIX).to_dense().sum(1), torch.tensor([1.0, 0, 1]))


def test_an_exported_program_that_takes_a_batch():
    program = torch.export.load(FIXTURES / "program_v1.pt2")
    ((example,), _) = program.example_inputs
    assert_equal(example.to_dense(), MATRIX)
    other = MATRIX.repeat(2, 1).flip(1)
    x = sl.as_batch(sp.csr_array(other.numpy()))
    assert_close(program.module()(x), (other @ make.WEIGHT + 1).tanh())

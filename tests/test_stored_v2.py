"""What users stored in format v2 opens, and gives what it gave then. See fixtures/make_v2.py."""

import operator
import pickle

import numpy as np
import pytest
import torch
from fixtures import make_v2 as make
from support import assert_equal
from torch.testing import assert_close

import sparse_linear as sl

PICKLES = pickle.loads((make.FOLDER / "objects_v2.pkl").read_bytes())
DENSE = torch.from_numpy(make.MATRIX.toarray())
forms = pytest.mark.parametrize("form", ["pickle", "state dict"])


def unpickled(name):
    return pickle.loads(PICKLES[name])


@pytest.fixture
def stored():
    return torch.load(make.FOLDER / "states_v2.pt", weights_only=True)


def assert_trains_on(training, want):
    got = make.output_after(2, *training)
    if got.element_size() > 2:
        assert_close(got, want)
    else:  # v2 rounded each of the two steps to the nearest, and a row's values add up to 7
        assert_close(got, want, rtol=0, atol=16 * torch.finfo(got.dtype).eps)


@forms
@pytest.mark.parametrize("name", make.MODULES)
def test_a_module(stored, name, form):
    module = unpickled(name) if form == "pickle" else make.MODULES[name]()
    if form != "pickle":
        module.load_state_dict(stored["states"][name])
    assert repr(module) == repr(make.MODULES[name]())
    assert_close(make.output_after(0, module), stored["results"][name])


@pytest.mark.parametrize("name", ["plain", "int8"])
def test_a_graph_of_torch_fx(name):
    graph, want = pickle.loads((make.FOLDER / "graphs_v2.pkl").read_bytes())[name]
    assert_close(pickle.loads(graph)(make.MATRIX), torch.tensor(want))


@forms
@pytest.mark.parametrize("name", make.OPTIMIZERS)
def test_an_optimizer_trains_on(stored, name, form):
    training = unpickled(name) if form == "pickle" else make.new_training(name)
    if form != "pickle":
        for part, state in zip(training, stored["states"][name], strict=True):
            part.load_state_dict(state)
    assert type(training[1]) is type(make.new_training(name)[1])
    assert_trains_on(training, stored["results"][name])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("name", ["AdamW", "SGD in bfloat16", "FTRL"])
def test_a_distributed_checkpoint_trains_on(stored, name):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    training = make.new_training(name)
    state = dict(enumerate(get_state_dict(*training)))
    planner = checkpoint.DefaultLoadPlanner(
        allow_partial_load="SGD" in name
    )  # as CHANGELOG.md says
    checkpoint.load({name: state}, checkpoint_id=make.FOLDER / "distributed_v2", planner=planner)
    set_state_dict(*training, model_state_dict=state[0], optim_state_dict=state[1])
    assert_trains_on(training, stored["results"][name])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize("name", make.ESTIMATORS)
def test_an_estimator_predicts_and_learns_on(stored, name, method):
    estimator, (kind, y) = unpickled((name, method)), make.ESTIMATORS[name]
    assert type(estimator) is kind
    np.testing.assert_allclose(make.prediction(estimator), stored["results"][name, method], 1e-5)
    losses = [estimator.partial_fit(make.MATRIX, y).loss_ for _ in range(20)]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    "name",
    [
        *("in memory", "loader", "mapped"),
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("HDF5", "Dask")),
    ],
)
def test_a_dataset(name, monkeypatch):
    monkeypatch.chdir(make.FOLDER)
    (batches,) = unpickled(name) if name == "loader" else [unpickled(name)[:]]
    assert len(batches) == (6 if name in ("in memory", "loader") else 1)
    for batch in batches:
        assert_equal(batch.to_dense(), DENSE)


def test_a_batch_and_a_transform(stored):
    for batch in (unpickled("batch"), stored["states"]["batch"], unpickled("transform")(DENSE)):
        assert type(batch) is sl.SparseBatch
        assert_equal(batch.to_dense(), DENSE)


def test_functions_and_classes():
    callables = unpickled("callables")
    assert {"convert", "distributed.shard", "export.to_onnx", "optim.FTRL"} < callables.keys()
    for name, member in callables.items():
        assert member is operator.attrgetter(name)(sl)


@pytest.mark.parametrize("name", ["plain", "int8"])
def test_an_exported_program(stored, name):
    program, x = torch.export.load(make.FOLDER / f"program_{name}_v2.pt2"), sl.as_batch(DENSE)
    got = program.module()(x.offsets.long(), x.indices.long(), x.values)
    assert_close(got, stored["results"][name])

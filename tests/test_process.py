"""Importing, diagnostics, Python threads and forked workers."""

import multiprocessing
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import ROOT, batch_of, computed, expected, operands, run_python
from twins import behind

import sparse_linear as sl
from sparse_linear._core.native import cpu_module
from sparse_linear._deferred.backlog import Backlog


def is_right(arguments, want, sparse_grad=False):
    got = computed(*arguments, sparse_grad=sparse_grad)
    return all(torch.equal(a.to_dense(), b.float()) for a, b in zip(got, want, strict=True))


def is_right_after_fork(arguments, want):
    """PyTorch refuses a backward pass in a forked child once it has threads for a GPU."""
    try:
        return is_right(arguments, want)
    except RuntimeError as error:
        if "Autograd-and-Fork" not in str(error):
            raise
    x, weight, bias, _ = arguments
    return torch.equal(sl.addmm(bias, x, weight), want.out.float())


@pytest.fixture
def problem():
    """Large enough to use threads."""
    torch.set_num_threads(2)
    arguments = operands(batch_of([200] * 60, 3000), 40, "cpu")
    return arguments, expected(*arguments)


@pytest.mark.slow
def test_diagnostics_show_a_forced_instruction_set():
    report = run_python("-m", "sparse_linear", SPARSE_LINEAR_ISA="baseline", OMP_NUM_THREADS="1")
    facts = {line[:17].strip(): line[17:] for line in report.stdout.splitlines()}
    assert facts["sparse_linear"] == sl.__version__
    assert facts["PyTorch"] == torch.__version__
    assert facts["instruction set"].startswith("baseline")
    assert facts["threads"] == "1"
    assert facts["CUDA kernels"].startswith(("in use", "not in use: "))


@pytest.mark.slow
def test_an_unknown_instruction_set_is_refused():
    result = run_python("-c", "import sparse_linear", check=False, SPARSE_LINEAR_ISA="mmx")
    assert "SPARSE_LINEAR_ISA is 'mmx'" in result.stderr


WITHOUT_KERNELS = """
import sys, warnings, numpy, pytest, scipy.sparse, torch
sys.modules["sparse_linear._cpu"] = None
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import sparse_linear as sl
    import sparse_linear.__main__

    x = scipy.sparse.random_array((64, 100_000), density=1e-4, format="csr", rng=0)
    layer = sl.SparseLinear(100_000, 16, dtype=torch.float64, sparse_grad=True)
    dense = layer.to_linear()
    ours = sl.optim.AdamW(layer.parameters(), updates="deferred")
    theirs = torch.optim.AdamW(dense.parameters())
    for (batch,) in sl.data.SparseLoader(sl.data.SparseDataset(x), 16):
        batch = sl.normalize(sl.dropout(batch, 0.2))
        for model, optimizer, given in ((layer, ours, batch), (dense, theirs, batch.to_dense())):
            optimizer.zero_grad()
            model(given).sin().sum().backward()
            optimizer.step()
    torch.testing.assert_close(layer.weight.T, dense.weight)
    small = sl.QuantizedSparseLinear.from_float(layer)
    torch.testing.assert_close(small(x), layer(x), atol=1e-3, rtol=0)
    x.indices[0] = 100_000
    with pytest.raises(IndexError, match="has column 100000"):
        layer(x)
    sparse_linear.__main__.main()
(message,) = (str(w.message) for w in caught if "sparse_linear" in str(w.message))
print(message)
"""


@pytest.mark.slow
def test_without_its_native_module_the_package_warns_once_and_works():
    *facts, warning = run_python("-c", WITHOUT_KERNELS).stdout.splitlines()
    assert "slower plain PyTorch: its native module did not load" in warning
    assert "`pip install .`" in warning
    assert facts[-1].startswith("native module    not in use")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_in_place", "command"), [(False, "`pip install .`"), (True, "`pip install -e .`")]
)
def test_a_module_built_from_other_sources_is_refused(tmp_path, is_in_place, command):
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    for folder in (checkout, site):
        python_only = shutil.ignore_patterns("*.so", "*.pyd")
        shutil.copytree(Path(sl.__file__).parent, folder / "sparse_linear", ignore=python_only)
    shutil.copytree(ROOT / "csrc", checkout / "csrc")
    shutil.copy(cpu_module.__file__, (checkout if is_in_place else site) / "sparse_linear")

    def failure():
        code = "import sparse_linear"
        return run_python("-c", code, cwd=checkout, check=False, PYTHONPATH=str(site)).stderr

    (checkout / "csrc/cpu/plan.cpp~").write_text("an editor's backup")
    assert failure() == ""
    with (checkout / "csrc/cpu/plan.cpp").open("a") as source:
        source.write("\n")
    assert f"Rebuild it with {command} in {checkout}" in failure()
    shutil.rmtree(checkout / "csrc")
    assert ("other sources" in failure()) is not is_in_place


def test_calls_from_several_threads(problem):
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda i: is_right(*problem, sparse_grad=i % 2 == 0), range(24)))


def test_indices_rewritten_during_a_call_touch_nothing_out_of_bounds(problem):
    (x, weight, _, upstream), _ = problem
    indices, stop = x.indices.numpy(), threading.Event()

    def rewrite():
        while not stop.wait(1e-4):
            indices[::7] = 2**30
            indices[::7] = 0

    outcomes = set()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(rewrite)
        try:
            for _ in range(100):
                try:
                    outcomes.add(sl.addmm(None, x, weight).shape)
                except (IndexError, cpu_module.MalformedBatch):
                    outcomes.add("refused")
        finally:
            stop.set()
    assert outcomes <= {upstream.shape, "refused"}


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_forked_child_can_use_threads(problem):
    assert is_right(*problem)  # starts the thread pool that a child would wait for
    context = multiprocessing.get_context("fork")
    result = context.Value("b", False)

    def work():
        result.value = is_right_after_fork(*problem)

    child = context.Process(target=work, daemon=True)
    child.start()
    child.join(60)
    child.kill()
    assert result.value
    assert is_right(*problem)


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_child_forked_while_another_thread_catches_rows_up(defer_small_weights, monkeypatch):
    twins, x = behind(), sl.one_hot(torch.arange(23), 23)
    catch_up, is_within = Backlog.catch_up, threading.Event()

    def slowly(*arguments, **options):
        is_within.set()
        time.sleep(0.3)
        catch_up(*arguments, **options)

    monkeypatch.setattr(Backlog, "catch_up", slowly)
    predict = torch.no_grad()(lambda: twins.assert_same(twins.layer(x)))
    child = multiprocessing.get_context("fork").Process(target=predict, daemon=True)
    with ThreadPoolExecutor(1) as other:
        predicted = other.submit(predict)
        is_within.wait()
        child.start()
        child.join(30)
        child.kill()
    assert child.exitcode == 0
    predicted.result()
    twins.train(2).assert_same()


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_data_loader_workers(problem):
    assert is_right(*problem)
    loader = torch.utils.data.DataLoader(
        range(2),
        collate_fn=lambda _: is_right_after_fork(*problem),
        num_workers=1,
        multiprocessing_context="fork",
        timeout=60,
    )
    assert list(loader) == [True, True]

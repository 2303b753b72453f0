"""The benchmark of data operations, run small. Nothing here asserts a time."""

import json

import pytest
import scipy.sparse as sp
from support import run_python


def test_each_operation_is_checked_and_timed(tmp_path):
    results = tmp_path / "results.json"
    options = ("--seconds=0.001", "--device=cpu", f"--json={results}")
    printed = run_python("bench/data.py", "operations", "16x10", *options).stdout
    names = [race["operation"] for race in json.loads(results.read_text())["operations"]]
    assert all(name in printed for name in names)
    operations = {name.replace(",", " ").split()[0] for name in names}
    assert operations == {"dropout", "normalize", "multi_hot", "one_hot"}


@pytest.mark.parametrize("wrong", [2.001, 0, float("nan")])
def test_a_wrong_answer_is_refused(script, monkeypatch, wrong):
    with pytest.raises(RuntimeError, match="normalize"):
        script("parts.operations").check_equal(
            "normalize", sp.csr_array([[1.0, wrong]]), sp.csr_array([[1.0, 2.0]])
        )

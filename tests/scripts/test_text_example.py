"""The text examples, run small, and the readers of their files."""

import codecs
import gzip
import json
import re

import numpy as np
import pytest
import scipy.sparse as sp
from support import run_python

LIBSVM = b"1 1:0.5 3:2\n-1 2:1\n1 3:4\n"
MATRIX = [[0.5, 0, 2], [0, 1, 0], [0, 0, 4]]


def test_the_first_example_learns():
    printed = run_python("examples/quickstart.py").stdout
    assert float(re.search(r"accuracy: (\S+)", printed)[1]) > 0.8


def test_text_classifier_keeps_its_flags(script, monkeypatch):
    comparison, given = script("text_classifier"), {}
    flags = {"data": "x.npz", "labels": "y.npy", "split": "split.npz", "plot": "loss.png"}
    flags |= {"hidden": "3", "dropout": "0.5", "lr": "0.1", "batch-size": "4", "epochs": "5"}
    flags |= {"device": "cpu"}
    monkeypatch.setattr("sys.argv", ["", *(f"--{flag}={value}" for flag, value in flags.items())])
    monkeypatch.setattr(comparison.text_data, "from_files", lambda *_: None)
    monkeypatch.setattr(comparison, "compare", lambda _, options: given.update(vars(options)))
    script("text_classifier").main()
    assert {name.replace("_", "-"): str(value) for name, value in given.items()} == flags


def test_text_classifier_learns():
    printed = run_python("examples/text_classifier.py", "--hidden=32", "--epochs=5").stdout
    assert float(re.search(r"accuracy: (\S+)", printed)[1]) > 0.8
    assert re.search(r"rows/s\n.*SparseLinear: .* ms\n.*nn.Linear: .* ms", printed)


def test_text_classifier_follows_the_dense_loss_curve(tmp_path):
    sp.save_npz(tmp_path / "x.npz", sp.random_array((64, 20_000), density=0.002, rng=0))
    np.save(tmp_path / "y.npy", np.arange(64) % 3)
    options = (f"--data={tmp_path}", "--batch-size=8", "--epochs=3", "--hidden=32")
    printed = run_python(
        "examples/text_classifier.py", *options, f"--plot={tmp_path}/loss.png"
    ).stdout
    assert float(re.search(r"gap in loss: (\S+)", printed)[1]) < 1e-4
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.txt", LIBSVM),
        ("windows.txt", codecs.BOM_UTF8 + LIBSVM.replace(b"\n", b"\r\n\r\n")),
        ("unsorted.txt", b"# made by hand\n+1 qid:1 3:2\t1:.5 # 2:9\n-1 2:1\n1 3:4"),
        ("header.txt", b"3 3 2\n1 0:0.5 2:2\n0 1:1\n1 2:4\n"),
        ("packed.gz", gzip.compress(LIBSVM, mtime=0)),
    ],
)
def test_libsvm_files(script, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    corpus = script("text_data").from_files(tmp_path / name, None, None)
    assert corpus.counts.toarray().tolist() == MATRIX
    assert corpus.labels.tolist() == [1, 0, 1]
    assert sorted([*corpus.train, *corpus.test]) == [0, 1, 2]


def corpus_of(script, tmp_path, text):
    (tmp_path / "x.txt").write_text(text)
    return script("text_data").from_files(tmp_path / "x.txt", None, None)


def test_a_header_fixes_the_columns_and_rows_may_have_several_labels(script, tmp_path):
    corpus = corpus_of(script, tmp_path, "3 4 8\n5,3,5 2:4 1:1\n 1:2\n7 2:3\n")
    assert corpus.counts.toarray().tolist() == [[0, 1, 4, 0], [0, 2, 0, 0], [0, 0, 3, 0]]
    assert sorted([*corpus.train, *corpus.test]) == [0, 2]
    assert corpus.targets(np.array([0, 2]), "cpu").tolist() == [[0.5, 0.5, 0], [0, 0, 1]]


def test_a_row_with_no_label_is_left_out(script, tmp_path):
    corpus = corpus_of(script, tmp_path, "1:1\n4 1:2\n2 2:3\n")
    assert corpus.counts.toarray().tolist() == [[1, 0], [2, 0], [0, 3]]
    assert (corpus.labels.tolist(), corpus.classes) == ([-1, 1, 0], 2)
    assert sorted([*corpus.train, *corpus.test]) == [1, 2]


@pytest.mark.parametrize("values", [(0.7, -0.5), (0.25, 0.125), (3, -2), (1.5, 2)])
def test_only_counts_are_weighted(script, tmp_path, values):
    corpus = corpus_of(script, tmp_path, "+1 1:{} 2:{}\n-1 1:1\n".format(*values))
    np.testing.assert_allclose(script("text_classifier").tf_idf(corpus).toarray(), [values, [1, 0]])


def test_a_stored_zero_is_no_count(script, tmp_path):
    corpus = corpus_of(script, tmp_path, "1 1:3 2:1 3:0\n0 1:3 2:1 3:0\n")
    row = np.array([1 + np.log(3), 1, 0])
    x = script("text_classifier").tf_idf(corpus).toarray()
    np.testing.assert_allclose(x, [row / np.linalg.norm(row)] * 2, rtol=1e-6)


def test_text_classifier_learns_several_labels(script, tmp_path, monkeypatch, capsys):
    rows = [f"{n % 4},{4 + n % 3} {n % 4}:0.7 {4 + n % 3}:-0.5\n" for n in range(60)]
    (tmp_path / "x.txt").write_text("".join(rows))
    flags = [f"--data={tmp_path}/x.txt", "--epochs=20", "--lr=0.05", "--device=cpu"]
    monkeypatch.setattr("sys.argv", ["", *flags])
    script("text_classifier").main()
    assert "held-out accuracy: 1.000" in capsys.readouterr().out


def test_a_folder_of_npz_files(script, tmp_path):
    sp.save_npz(tmp_path / "x.npz", sp.csc_matrix(MATRIX))
    np.save(tmp_path / "y.npy", ["spam", "ham", "spam"])
    np.savez(tmp_path / "split.npz", train=[0, 1], test=[2])
    corpus = script("text_data").from_files(tmp_path, None, None)
    assert corpus.counts.toarray().tolist() == MATRIX
    assert (corpus.labels.tolist(), corpus.test.tolist()) == ([1, 0, 1], [2])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "must hold a matrix"),
        ("a.txt", b"a,b\n1,2\n", "as LIBSVM text"),
        ("a.txt", b"1 1:nan\n", "NaN"),
        ("a.txt", b"0.5 1:1\n1 1:1\n", "labels must name classes"),
        ("a.txt", b"1 1:1\n1 2:1\n", "same label"),
        ("a.txt", b"1 1:1\ninf 2:1\n", "labels must name classes"),
        ("a.txt", b"1:1\n2:1\n", "has no labels"),
        ("a.txt", b"1 1:1\n\n0 2:1 02:3\n", "line 3 has column 02 twice"),
        ("a.txt", b"1 1:1\n0 2 1\n", "line 2 has '2' where"),
        ("a.txt", b"3 3 2\n1 0:1\n0 1:1\n", "promises 3 rows, but 2 follow"),
        ("a.txt", b"2 3 2\n1 0:1\n0 3:1\n", "contains 4 features"),
        ("a.npz", LIBSVM, "as a SciPy sparse matrix"),
    ],
)
def test_bad_files_name_the_cause(script, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(script("data_files").DataError, match=message):
        script("text_data").from_files(tmp_path / name, None, None)


def test_the_recommender_beats_popularity(tmp_path):
    random = np.random.default_rng(0)
    tastes = np.arange(400)[:, None] % 10 == np.arange(300) % 10
    sp.save_npz(tmp_path / "x.npz", sp.csr_array(tastes & (random.random(tastes.shape) < 0.6)))
    printed = run_python("examples/recommender.py", "--data", tmp_path / "x.npz").stdout
    ours, popular = map(float, re.findall(r": (\d\.\d+)", printed))
    assert ours > 0.8 > 0.3 > popular


def test_the_benchmark_of_the_output_layer(tmp_path):
    sp.save_npz(tmp_path / "x.npz", sp.random_array((300, 500), density=0.05, rng=0).tocsr())
    np.save(tmp_path / "y.npy", np.arange(300) % 2)
    options = ("--data", tmp_path, "--rounds=1", "--exact-rows=8", "--json", tmp_path / "out.json")
    run_python("bench/tasks.py", "sampled", *options, "--device=cpu")
    results = json.loads((tmp_path / "out.json").read_text())
    losses = [result["loss"] for result in results["training"].values()]
    assert len(losses) == 3
    assert max(losses) - min(losses) < 0.02
    assert results["exact"].keys() >= {"SampledLinear", "nn.Linear"}

"""Vocabulary and hash_ids give one id for one label, whatever holds it."""

import copy
import datetime as dt
import io
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_equal

import sparse_linear as sl
from sparse_linear._batch import label_keys, vocabulary

# From the mmh3 package, which is another implementation.
VECTORS = [
    ("", 1, 5048724184180415669),
    ("hello", 0, 5465302536158026499),
    ("naïve 猫", 0, 4099602996356735641),
    ("x" * 40, 4294967295, 4408606531723763213),
    (b"\x00\xff", 7, 7742870898045958600),
    (0, 0, 2945182322382062539),
    (-5, 0, 5820834854664223012),
    (18446744073709551615, 3, 351904544239764425),
]


@pytest.fixture(params=["native", "plain"])
def either_way(request, monkeypatch):
    for module in (label_keys, vocabulary) if request.param == "plain" else ():
        monkeypatch.setattr(module, "HAS_KERNELS", False)


@pytest.mark.parametrize(("label", "seed", "want"), VECTORS)
@pytest.mark.usefixtures("either_way")
def test_hashes_never_change(label, seed, want):
    for labels in (label, [label], [None, label], [b"other", label]):
        assert sl.hash_ids(labels, 2**63 - 1, seed=seed).flatten()[-1] == want


def containers(labels):
    found = [tuple(labels), np.array(labels, object), pd.Series(labels, dtype=object)]
    found += [pd.array(labels), pd.Series(pd.array(labels)).astype("category")]
    if None not in labels:
        found += [np.array(labels), pd.Index(labels)]
        found += [torch.tensor(labels), np.array(labels, ">i4")] if type(labels[0]) is int else []
    return found


def columns(labels):
    import polars as pl
    import pyarrow as pa

    plain = pa.array(labels)
    found = [plain, pa.array(labels[-1:] + labels)[1:], pa.chunked_array([plain[:1], plain[1:]])]
    found += [plain.dictionary_encode(), pd.Series(plain, dtype=pd.ArrowDtype(plain.type))]
    found += [pl.Series(labels), pl.Series(labels[-1:] + labels)[1:]]
    if type(labels[0]) is str:
        found += [pl.Series(labels).cast(pl.Categorical), pa.array(labels, pa.string_view())]
    return found


@pytest.mark.parametrize("forms", [containers, pytest.param(columns, marks=pytest.mark.slow)])
@pytest.mark.parametrize("gap", [[], [None]])
@pytest.mark.parametrize(
    "labels",
    [["b", "é", "", "new", "b"], [b"b", b"\xff", b"", b"new", b"b"], [7, -3, 0, 99, 7]],
    ids=["str", "bytes", "int"],
)
@pytest.mark.usefixtures("either_way")
def test_every_container_gives_the_same_ids(labels, gap, forms):
    words = sl.Vocabulary(labels[:3], unknown_buckets=50)
    hashed = [int(sl.hash_ids(label, 50)) for label in labels] + [-1] * len(gap)
    for data in [labels + gap, *forms(labels + gap)]:
        assert sl.hash_ids(data, 50).tolist() == hashed
        assert words(data).tolist() == [50, 51, 52, hashed[3], 50, *hashed[5:]]
        assert sl.Vocabulary(data).labels == labels[:4]
        assert_equal(
            sl.one_hot(data, categories=words).to_dense(), sl.one_hot(words(data), 53).to_dense()
        )


@given(st.lists(st.lists(st.integers(-(2**63), 2**64 - 1) | st.integers(0, 9)), max_size=4))
def test_extending_changes_no_id(chunks):
    words, want = sl.Vocabulary([]), {}
    for chunk in chunks:
        words.extend(chunk)
        for label in chunk:
            want.setdefault(label, len(want))
        assert (words(list(want)).tolist(), len(words)) == (list(want.values()), len(want))


def test_many_labels_and_the_sign_of_64_bits():
    labels = np.random.default_rng(0).permutation(20_000) << 40
    words = sl.Vocabulary(labels[:10]).extend(labels).extend([-2])
    assert_equal(words(labels), torch.arange(20_000))
    with pytest.raises(ValueError, match=f"{2**64 - 2} is not among"):
        words(np.array([2**64 - 2], np.uint64))


def test_shapes_are_kept():
    words = sl.Vocabulary([["a", "b"], ["c"]])
    assert words("b").tolist() == 1
    assert words([["a", "c"], ["b", None]]).tolist() == [[0, 2], [1, -1]]
    assert words(pd.DataFrame({"x": ["a", "c"], "y": ["b", "b"]})).tolist() == [[0, 1], [2, 1]]
    assert words([[["a"], ["b", "c"]]]).tolist() == [[[0, -1], [1, 2]]]
    assert words([]).shape == (0,)
    for bags in ([["c", "a"], None, ["b"]], pd.Series([["c", "a"], [], ["b"]])):
        assert [bag.tolist() for bag in words(bags).unbind()] == [[2, 0], [], [1]]
        assert_equal(
            sl.multi_hot(bags, categories=words).to_dense(), sl.multi_hot(words(bags), 3).to_dense()
        )
        means = sl.EmbeddingBag.from_pretrained(torch.tensor([[1.0], [2], [5]]))(words(bags))
        assert means.tolist() == [[3], [0], [2]]


def test_padding_is_passed_over_as_with_a_list_of_categories():
    for options in ({}, {"ignore_index": 5}, {"ignore_index": 9}):
        ids = [[5, 8, options.get("ignore_index", -1)]]
        want = sl.multi_hot(ids, categories=[8, 5], **options).to_dense()
        assert_equal(
            sl.multi_hot(ids, categories=sl.Vocabulary([8, 5]), **options).to_dense(), want
        )


@pytest.mark.parametrize(
    "labels",
    [
        ["a", "\ud800"],
        [2**64 - 1, -4, 2**70],
        [b"\xff", 1.5, 3.0, "3"],
        [dt.date(2020, 1, 2), pd.Timestamp(5), dt.timedelta(3), pd.Timestamp(0, tz="UTC")],
    ],
    ids=["strings", "integers", "mixed", "times"],
)
def test_it_is_saved_with_a_model_and_in_safetensors(labels):
    import safetensors.torch  # it does not load under wine

    model = torch.nn.Sequential(sl.Vocabulary(labels, unknown_buckets=2), sl.Embedding(9, 1))
    torch.save(model.state_dict(), file := io.BytesIO())
    others = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    as_safetensors = safetensors.torch.load(safetensors.torch.save(model.state_dict()))
    for state in (torch.load(io.BytesIO(file.getvalue())), as_safetensors):
        others.append(torch.nn.Sequential(sl.Vocabulary(["old"]), sl.Embedding(9, 1)))
        others[-1].load_state_dict(state)
    for other in others:
        assert_equal(other(labels), model[1].weight[2 : 2 + len(labels)])


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda: sl.Vocabulary(["a"])(["a", "z"]), ValueError, "'z' is not among"),
        (lambda: sl.Vocabulary([1], unknown_buckets=1)(["1"]), TypeError, "Cast one"),
        (lambda: sl.Vocabulary([1]).extend(["1"]), TypeError, "Cast one"),
        (lambda: sl.Vocabulary({"a", "b"}), TypeError, "in an order"),
        (lambda: sl.Vocabulary("abc"), TypeError, "one label"),
        (lambda: sl.Vocabulary([object()]), TypeError, "strings, bytes, numbers or times"),
        (lambda: sl.Vocabulary(pd.Series([2**53 + 1, None])), ValueError, "Int64"),
        (lambda: sl.Vocabulary([], unknown_buckets=-1), ValueError, "from 0"),
        (lambda: sl.hash_ids(pd.Series([1, None]), 5), TypeError, "Int64"),
        (lambda: sl.hash_ids([2**64], 5), ValueError, "64 bits"),
        (lambda: sl.hash_ids([1], 0), ValueError, "num_buckets"),
        (lambda: sl.hash_ids([1], 5, seed=-1), ValueError, "seed"),
    ],
)
def test_bad_input_is_named(call, error, match):
    with pytest.raises(error, match=match):
        call()

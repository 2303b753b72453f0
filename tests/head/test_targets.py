"""Repeated labels, stored zeros and labelled frequencies mean what their dense forms do."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from torch.nn import functional
from torch.testing import assert_close

import sparse_linear as sl

IDS = [2] * 8 + [0] * 2 + [3] * 4 + [1]
COUNTS = np.bincount(IDS)
each_draw = pytest.mark.parametrize("negatives", [None, 4])


def drawn_gradient(frequencies):
    """With no targets, each class's share of it depends on how often it is drawn."""
    torch.manual_seed(0)
    head, nothing = sl.SampledLinear(1, 4), sp.csr_array((1, 4))
    loss = head.binary_cross_entropy(
        torch.ones(1, 1), nothing, negatives=7, frequencies=frequencies
    )
    return torch.autograd.grad(loss, head.bias)[0]


LABELLED = {
    "counts": lambda: pd.Series(IDS).value_counts(),
    "normalized": lambda: pd.Series(IDS).value_counts(normalize=True, ascending=True),
    "nullable": lambda: pd.Series([*IDS, None], dtype="Int64").value_counts(),
    "with a gap": lambda: pd.Series([*IDS, None]).value_counts(),
    "of a frame": lambda: pd.DataFrame({"item": IDS}).value_counts(),
    "as a frame": lambda: pd.Series(IDS).value_counts().reset_index(),
    "in order": lambda: pd.Series(COUNTS),
    "counter": lambda: Counter(IDS),
}


@pytest.mark.parametrize("form", LABELLED)
def test_frequencies_are_read_by_their_labels(form):
    frequencies = LABELLED[form]()
    for _ in range(2):  # the second call may find its table
        assert_close(drawn_gradient(frequencies), drawn_gradient(COUNTS))


def test_a_series_that_changes_is_read_again():
    counts = pd.Series(IDS).value_counts()
    before = drawn_gradient(counts)
    counts.index = [3, 2, 1, 0]
    assert_close(drawn_gradient(counts), drawn_gradient([1, 2, 4, 8]))
    assert not torch.allclose(drawn_gradient(counts), before)
    counts.loc[3] = 1
    assert_close(drawn_gradient(counts), drawn_gradient([1, 2, 4, 1]))


@pytest.mark.parametrize(
    ("labels", "error", "message"),
    [
        ([3, 0, 1], ValueError, "no entry for class 2.*bincount"),
        ([3, 0, 1, 1], ValueError, "class 1 more than once"),
        ([1, 2, 3, 4], IndexError, "label 4, but there are 4 classes"),
        ([-100, 0, 1, 2], IndexError, "label -100"),
        ([0, 1, 2, 2.5], IndexError, "label 2.5"),
        ([0, 1, 2, np.nan], IndexError, "label nan"),
        ([*"abcd"], TypeError, "labels of frequencies.*plain array"),
        (pd.MultiIndex.from_product([[0, 1], [0, 1]]), TypeError, "labels of frequencies"),
    ],
)
def test_labels_that_are_not_the_classes(labels, error, message):
    with pytest.raises(error, match=message):
        drawn_gradient(pd.Series(1, index=labels))


@each_draw
@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_a_repeated_label_counts_once_in_the_binary_loss(negatives, reduction):
    head, h = sl.SampledLinear(3, 4), torch.randn(2, 3)
    labels = sl.multi_hot([[1, 3, 1, 1], [0]], 4)
    once = labels.to_dense().sign()
    want = functional.binary_cross_entropy_with_logits(head(h), once, reduction=reduction)
    for targets in (labels, labels.to_scipy(), labels.to_scipy().tocoo()):
        got = head.binary_cross_entropy(h, targets, negatives=negatives, reduction=reduction)
        assert_close(got, want)


@each_draw
@pytest.mark.parametrize("value", [2.0, -1.0, np.nan])
def test_the_binary_loss_refuses_targets_that_are_not_probabilities(negatives, value):
    head, targets = sl.SampledLinear(3, 4), np.array([[0, 1, value, 0]])
    for given in (targets, sp.csr_array(targets), sl.multi_hot([[1, 1]], 4, values=[[0.7, 0.7]])):
        with pytest.raises(ValueError, match=r"from 0 to 1.*pass x > 0"):
            head.binary_cross_entropy(torch.ones(1, 3), given, negatives=negatives)


@pytest.mark.parametrize("name", ["cross_entropy", "binary_cross_entropy"])
@pytest.mark.parametrize("negatives", [None, 2])
def test_a_stored_zero_is_no_target(name, negatives):
    head, targets = sl.SampledLinear(3, 9), sp.csr_array(np.eye(2, 9) + np.eye(2, 9, 4))
    head.bias.data[4] = -torch.inf
    targets[[0, 1], [4, 5]] = 0
    found = []
    for given in (targets, targets.toarray()):
        torch.manual_seed(0)
        found.append(getattr(head, name)(torch.ones(2, 3), given, negatives=negatives))
    assert_close(*found)


def test_the_values_of_targets_can_be_mapped_over():
    head, h, values = sl.SampledLinear(3, 4), torch.randn(1, 3), torch.tensor([[0, 1], [0.5, 0]])

    def loss(values):
        return head.binary_cross_entropy(h, labels.with_values(values))

    labels = sl.multi_hot([[1, 3]], 4)
    assert_close(torch.func.vmap(loss)(values), torch.stack([*map(loss, values)]))


@pytest.mark.parametrize("name", ["cross_entropy", "binary_cross_entropy"])
def test_categorical_class_ids_are_read_by_value(name):
    loss, h, ids = getattr(sl.SampledLinear(3, 100), name), torch.randn(3, 3), [70, 30, 90]
    for column in (pd.Series(ids, dtype="category"), pd.Categorical(ids)):
        assert_close(loss(h, column), loss(h, ids))
    with pytest.raises(TypeError, match=r"cat\.codes"):
        loss(h, pd.Categorical(["red", "blue", "red"]))


def test_categorical_frequencies_are_read_by_value():
    counts = pd.Series(pd.Categorical(IDS, categories=[3, 1, 0, 2])).value_counts()
    for frequencies in (counts, counts.astype("category")):
        assert_close(drawn_gradient(frequencies), drawn_gradient(COUNTS))

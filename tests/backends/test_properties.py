"""Seeded searches for a batch on which the layer differs from the dense computation."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DTYPES, assert_equal, check_every_operation, densified

import sparse_linear as sl

INDEX_TYPES = st.sampled_from([torch.int32, torch.int64])


@st.composite
def batches(draw):
    features = draw(st.integers(1, 200))
    entry = st.tuples(st.integers(0, features - 1), st.integers(-3, 3))
    rows = draw(st.lists(st.lists(entry, max_size=40), max_size=12))
    entries = [pair for row in rows for pair in row]
    return sl.SparseBatch(
        torch.tensor(np.cumsum([0, *map(len, rows)]), dtype=draw(INDEX_TYPES)),
        torch.tensor([column for column, _ in entries], dtype=draw(INDEX_TYPES)),
        torch.tensor([value for _, value in entries], dtype=draw(st.sampled_from(DTYPES))),
        (len(rows), features),
    )


@given(batches(), st.integers(1, 300), st.sampled_from([1, -2, 0.5]), st.sampled_from([1, 0, 3]))
def test_results_equal_the_dense_ones(kernel_device, x, width, alpha, beta):
    check_every_operation(x, width, kernel_device, alpha=alpha, beta=beta)


@given(batches(), st.sampled_from(["csr", "csc", "coo", "bsr", "lil", "dok"]))
def test_conversions_keep_the_matrix(x, scipy_format):
    want = densified(x)
    assert_equal(x.to_dense(), want)
    assert_equal(densified(x.coalesce()), want)
    assert_equal(densified(sl.as_batch(x.to_torch())), want)
    assert_equal(densified(sl.as_batch(x.to_scipy().asformat(scipy_format))), want)


@given(
    st.lists(st.integers(-1, 5), min_size=1, max_size=5),
    st.lists(st.integers(-1, 4), max_size=5),
    st.booleans(),
)
def test_exactly_the_well_formed_batches_are_accepted(offsets, indices, repair_offsets):
    if repair_offsets:
        offsets = sorted([0, len(indices), *(min(max(o, 0), len(indices)) for o in offsets)])
    parts = (offsets, indices, np.ones(len(indices)), (len(offsets) - 1, 4))
    if offsets != sorted(offsets) or offsets[0] != 0 or offsets[-1] != len(indices):
        with pytest.raises(ValueError, match="offsets must"):
            sl.SparseBatch(*parts)
    elif not all(0 <= column < 4 for column in indices):
        with pytest.raises(IndexError):
            sl.SparseBatch(*parts)
    else:
        want = sp.csr_array(parts[2::-1], shape=parts[3]).toarray()
        assert_equal(sl.SparseBatch(*parts).to_dense(), want)

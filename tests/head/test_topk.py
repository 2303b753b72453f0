import pytest
import scipy.sparse as sp
import torch
from support import batch_of, densified
from torch.testing import assert_close

import sparse_linear as sl


@pytest.mark.parametrize("k", [0, 1, 4, 31])
@pytest.mark.parametrize("lengths", [[3, 0, 9, 1, 2], [0, 0], []], ids=str)
def test_it_equals_topk_of_the_dense_logits(device, tiling, k, lengths):
    head = sl.SampledLinear(4, 40, device=device, dtype=torch.float64, sparse_grad=True)
    h = torch.randn(len(lengths), 4, device=device, dtype=torch.float64, requires_grad=True)
    seen = batch_of(lengths, 40)
    is_seen = densified(seen).to(device) != 0
    for exclude, logits in [(None, head(h)), (seen.to(device), head(h).where(~is_seen, -1e9))]:
        got, want = head.topk(h, k, exclude=exclude), logits.topk(k)
        assert type(got) is type(want)
        assert_close(got, want)
        pair = (torch.autograd.grad(t.values.sin().sum(), (h, head.weight)) for t in (got, want))
        assert_close(*([each.to_dense() for each in gradients] for gradients in pair))


@pytest.mark.parametrize("shape", [(4,), (2, 3, 4)])
def test_leading_dimensions_and_autocast(tiling, shape):
    head, h = sl.SampledLinear(4, 9), torch.randn(shape)
    assert_close(head.topk(h, 3), head(h).topk(3))
    with torch.autocast("cpu"), torch.inference_mode():
        assert_close(head.topk(h, 3).values, head(h).topk(3).values)


def test_a_stored_zero_excludes_nothing(tiling):
    head, seen = sl.SampledLinear(1, 4), sp.csr_array([[0, 0, -1, 1]])
    head.bias.data = torch.arange(4.0)
    seen[0, 3] = 0
    cancelled = sl.multi_hot([[3, 2, 3]], 4, values=[[1, 5, -1]])
    for exclude in (seen, seen.astype(bool), seen.tocoo(), sl.as_batch(seen).to_torch(), cancelled):
        assert head.topk(torch.zeros(1, 1), 3, exclude=exclude).indices.tolist() == [[3, 1, 0]]
    assert seen.nnz == 2


def test_an_excluded_class_never_wins_a_tie_and_nan_comes_first(tiling):
    head, seen = sl.SampledLinear(1, 20), sl.multi_hot([[*range(0, 20, 2)], [*range(10)]], 20)
    head.bias.data.fill_(-torch.inf)[[4, 5]] = torch.tensor([torch.nan, 1])
    values, indices = head.topk(torch.zeros(2, 1), 10, exclude=seen)
    assert indices.sort().values.tolist() == [[*range(1, 20, 2)], [*range(10, 20)]]
    assert_close(values, head.bias[indices])
    assert head.topk(torch.zeros(1), 2).indices.tolist() == [4, 5]


@pytest.mark.parametrize(
    ("k", "exclude", "error", "message"),
    [
        (6, None, ValueError, "from 0 to the number of classes, 5"),
        (-1, None, ValueError, "from 0 to"),
        (2.0, None, TypeError, "k must be an integer"),
        (4, sl.multi_hot([[1, 1], [0, 3]], 5), ValueError, "row 1 has only 3 classes"),
        (1, sl.multi_hot([[1]], 5), ValueError, "`exclude` must have a row for each"),
    ],
)
def test_bad_arguments(k, exclude, error, message):
    with pytest.raises(error, match=message):
        sl.SampledLinear(3, 5).topk(torch.ones(2, 3), k, exclude=exclude)

import pytest
import torch
from support import assert_equal

import sparse_linear as sl


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "width", "sparse_grad"),
    [(torch.bfloat16, 64, False), (torch.bfloat16, 64, True), (torch.float32, 16, False)],
    ids=str,
)
def test_a_weight_of_more_than_two_to_the_31_elements(dtype, width, sparse_grad):
    features = 2**31 // width + 3
    columns = torch.tensor([1, features - 1, features // 2], dtype=torch.int32)
    weight = torch.empty((features, width), dtype=dtype)  # pages never written cost no memory
    weight[columns] = torch.tensor([[1.0], [2.0], [4.0]], dtype=dtype)
    values = torch.tensor([1.0, 3.0, 5.0], dtype=dtype, requires_grad=True)
    x = sl.SparseBatch([0, 2, 3], columns, values, (2, features))

    out = sl.addmm(None, x, weight.requires_grad_(), sparse_grad=sparse_grad)
    out.sum().backward()

    assert_equal(out, torch.tensor([[7], [20]]).expand(2, width))
    assert_equal(values.grad, torch.tensor([1, 2, 4]) * width)
    rows = weight.grad.index_select(0, torch.tensor([*columns, 2]))
    assert_equal(rows, torch.tensor([[1], [3], [5], [0]]).expand(4, width))

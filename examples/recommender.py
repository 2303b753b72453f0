"""Recommends the items that a user is missing, with a sparse layer at both ends of the model.

By default a "user" is a passage of Python's own source, and its "items" are its words and pairs
of words. For each held-out user, the model sees half of the items and must find the others.
"""

import argparse
import sys
from pathlib import Path

import scipy.sparse as sp
import text_data
import torch
from data_files import DataError, read_matrix
from torch import Tensor, nn

import sparse_linear as sl

WIDTH, BATCH, NEGATIVES, TOP = 64, 128, 1024, 20


class Recommender(nn.Module):
    def __init__(self, popularity: Tensor) -> None:
        super().__init__()
        self.embed = sl.SparseLinear(len(popularity), WIDTH)
        self.head = sl.SampledLinear(WIDTH, len(popularity))
        self.frequencies = popularity**0.75

    def hidden(self, seen: sl.SparseBatch) -> Tensor:
        return self.embed(sl.normalize(seen)).tanh()

    def forward(self, items: sl.SparseBatch) -> Tensor:
        h = self.hidden(sl.dropout(items, 0.5))
        return self.head.cross_entropy(h, items, negatives=NEGATIVES, frequencies=self.frequencies)

    @torch.no_grad()
    def recommend(self, seen: sl.SparseBatch, count: int) -> Tensor:
        return self.head.topk(self.hidden(seen), count, exclude=seen).indices


def recall(recommended: Tensor, wanted: sl.SparseBatch) -> float:
    """The share of each user's wanted items that were found, out of as many as could be."""
    found = sl.multi_hot(recommended, wanted.shape[1]).to_scipy().multiply(wanted.to_scipy())
    possible = wanted.sum(1).clamp(max=recommended.shape[1])
    return (torch.as_tensor(found.sum(1)) / possible).nanmean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="users x items, as .npz or LIBSVM")
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()
    try:
        data = read_matrix(options.data)[0] if options.data else text_data.standard_library().counts
    except DataError as error:
        sys.exit(f"error: {error}")

    torch.manual_seed(0)
    x = sl.as_batch(sp.csr_array(data > 0)).to(torch.float32)
    users = torch.randperm(len(x))
    held_out, train = x[users[: len(x) // 10]], x[users[len(x) // 10 :]]
    seen, wanted = text_data.halves(held_out)
    count = min(TOP, x.shape[1] - int(x.sum(1).max()))
    if wanted.nnz == 0 or count < 1:
        sys.exit("error: it needs ten users or more, each with some of the items but not all")
    popularity = train.sum(0) + 1
    model = Recommender(popularity)
    optimizer = sl.optim.AdamW(model.parameters(), lr=0.02, updates="deferred")
    for _ in range(options.epochs):
        for rows in torch.randperm(len(train)).split(BATCH):
            optimizer.zero_grad()
            model(train[rows]).backward()
            optimizer.step()

    print(f"{len(x):,} users and {x.shape[1]:,} items")
    print(f"recall at {count}: {recall(model.eval().recommend(seen, count), wanted):.3f}")
    model.head.load_state_dict({"weight": 0 * model.head.weight, "bias": popularity})
    print(f"by popularity alone: {recall(model.recommend(seen, count), wanted):.3f}")


if __name__ == "__main__":
    main()

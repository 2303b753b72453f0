"""Padded token ids -> one_hot -> SparseLinear -> LSTM, starting from a pretrained embedding.

The task is made up: tell whether a sequence's first token is in the lower half of the vocabulary.
"""

import argparse

import torch
from torch import Tensor, nn

import sparse_linear as sl

VOCABULARY, LENGTH, PADDING = 20_000, 8, 0


class Classifier(nn.Module):
    def __init__(self, pretrained: nn.Embedding) -> None:
        super().__init__()
        self.embed = sl.SparseLinear.from_embedding(pretrained.weight)
        self.lstm = nn.LSTM(pretrained.embedding_dim, 32, batch_first=True)
        self.head = nn.Linear(32, 2)

    def forward(self, ids: Tensor) -> Tensor:
        tokens = sl.one_hot(ids, self.embed.in_features, ignore_index=PADDING)  # (B, T, vocabulary)
        states, _ = self.lstm(self.embed(tokens))
        last = (ids != PADDING).sum(1) - 1
        return self.head(states[torch.arange(len(ids)), last])


def pretrained_table() -> nn.Embedding:
    """Stands in for word vectors, whose directions already mean something."""
    table = nn.Embedding(VOCABULARY, 32, padding_idx=PADDING)
    table.weight.data[1 : VOCABULARY // 2, :4] += 2
    return table


def sequences(count: int) -> tuple[Tensor, Tensor]:
    lengths = torch.randint(1, LENGTH + 1, (count, 1))
    ids = torch.randint(1, VOCABULARY, (count, LENGTH)) * (torch.arange(LENGTH) < lengths)
    return ids, (ids[:, 0] < VOCABULARY // 2).long()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    torch.manual_seed(0)
    model = Classifier(pretrained_table()).to(options.device)
    optimizer = sl.optim.AdamW(model.parameters(), lr=5e-3, updates="deferred")
    for _ in range(options.steps):
        ids, labels = (tensor.to(options.device) for tensor in sequences(64))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(ids), labels).backward()
        optimizer.step()

    ids, labels = (tensor.to(options.device) for tensor in sequences(2000))
    print(f"held-out accuracy: {(model.eval()(ids).argmax(1) == labels).float().mean():.3f}")


if __name__ == "__main__":
    main()

"""The model, each client's made-up data, and local training."""

import torch
from torch import Tensor, nn

import sparse_linear as sl

VOCABULARY = 20_000
TABLE = "tokens.weight"


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = sl.SparseLinear(VOCABULARY, 16, bias=False)
        self.lstm = nn.LSTM(16, 16, batch_first=True)
        self.head = nn.Linear(16, 2)

    def forward(self, ids: Tensor) -> Tensor:
        _, (hidden, _) = self.lstm(self.tokens(sl.one_hot(ids, VOCABULARY)))
        return self.head(hidden[-1])


def initial_state() -> dict[str, Tensor]:
    torch.manual_seed(0)
    return Model().state_dict()


def local_data(client: int) -> tuple[Tensor, Tensor]:
    """Clients differ in how many sequences they have, and share only some of their tokens."""
    random = torch.Generator().manual_seed(client)
    ids = torch.randint(200, (256 * (client + 1), 4), generator=random) + 100 * client
    return ids, ids[:, -1] % 2


def train(state: dict[str, Tensor], client: int) -> tuple[dict[str, Tensor], int, float]:
    """Returns the new state, the number of sequences and their mean loss."""
    model = Model()
    model.load_state_dict(state)
    optimizer = sl.optim.Adam(model.parameters(), lr=0.03, updates="lazy")  # moves no other row
    ids, labels = local_data(client)
    total = 0.0
    for x, y in sl.data.SparseLoader(sl.data.SparseDataset(ids, labels), batch_size=32):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        total += loss.item() * len(y)
    return model.state_dict(), len(ids), total / len(ids)

from collections.abc import Iterable

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from federated_app import task

app = ServerApp()


class ChangedRowsFedAvg(FedAvg):
    """Puts each client's rows into the table that it was sent, and averages as FedAvg does."""

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.sent = arrays.to_torch_state_dict()[task.TABLE]
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies = list(replies)
        for reply in (reply for reply in replies if not reply.has_error()):
            state = reply.content["arrays"].to_torch_state_dict()
            changed = state.pop("changed")
            print(f"a client uploaded {len(changed):,} of {len(self.sent):,} rows")
            state[task.TABLE] = self.sent.index_copy(0, changed, state[task.TABLE])
            reply.content["arrays"] = ArrayRecord(state)
        return super().aggregate_train(server_round, replies)


@app.main()
def main(grid: Grid, context: Context) -> None:
    rounds = int(context.run_config["rounds"])
    strategy = ChangedRowsFedAvg(fraction_evaluate=0)
    result = strategy.start(grid, ArrayRecord(task.initial_state()), num_rounds=rounds)
    if len(result.train_metrics_clientapp) < rounds:
        raise RuntimeError("in some round, no client replied")
    torch.save(result.arrays.to_torch_state_dict(), str(context.run_config["output"]))

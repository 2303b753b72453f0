from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from federated_app import task

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    received = message.content["arrays"].to_torch_state_dict()
    state, count, loss = task.train(received, int(context.node_config["partition-id"]))
    # These ids tell the server which tokens this client has seen.
    changed = (state[task.TABLE] != received[task.TABLE]).any(1).nonzero()[:, 0]
    upload = dict(state) | {task.TABLE: state[task.TABLE][changed], "changed": changed}
    metrics = MetricRecord({"num-examples": count, "loss": loss})
    return Message(
        RecordDict({"arrays": ArrayRecord(upload), "metrics": metrics}), reply_to=message
    )

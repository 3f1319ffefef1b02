"""The workload on Flower's current API, for a SuperLink and its SuperNodes."""

import numpy_weights
from flwr.app import Array, ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from trial_link import CLIENTS, ROUNDS, Stopwatch

server_app = ServerApp()
client_app = ClientApp()


@client_app.train()
def add_one(task: Message, context: Context) -> Message:
    received = task.content["arrays"].items()
    update = {name: Array(numpy_weights.plus_one(array.numpy())) for name, array in received}
    reply = RecordDict(
        {"arrays": ArrayRecord(update), "metrics": MetricRecord({"num-examples": 1})}
    )
    return Message(reply, reply_to=task)


@server_app.main()
def average(grid: Grid, context: Context) -> None:
    first = ArrayRecord({name: Array(array) for name, array in numpy_weights.load_first().items()})
    strategy = FedAvg(min_train_nodes=CLIENTS, min_available_nodes=CLIENTS, fraction_evaluate=0)
    stopwatch = Stopwatch()

    def after_round(number: int, arrays: ArrayRecord) -> None:
        if number:  # It is also called before round 1.
            stopwatch.end_round()

    final = strategy.start(grid, first, num_rounds=ROUNDS, evaluate_fn=after_round).arrays
    numpy_weights.save_final({name: array.numpy() for name, array in final.items()})

"""The workload under Flower's SecAgg+, with its default clipping and quantisation."""

import numpy as np
import numpy_weights
from flwr.app import Context
from flwr.client import Client, NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import Grid, ServerApp
from trial_link import CLIENTS, ROUNDS, STEP, Stopwatch

server_app = ServerApp()


class Adding(NumPyClient):
    def fit(self, parameters: list[np.ndarray], config: dict) -> tuple[list[np.ndarray], int, dict]:
        return [each + np.float32(STEP) for each in parameters], 1, {}


def client_of(context: Context) -> Client:
    return Adding().to_client()


client_app = ClientApp(client_of, mods=[secaggplus_mod])


@server_app.main()
def average(grid: Grid, context: Context) -> None:
    # Without BatchNorm's counters, which are whole numbers.
    first = {k: v for k, v in numpy_weights.load_first().items() if v.ndim}
    stopwatch = Stopwatch()

    def after_round(number: int, arrays: list[np.ndarray], config: dict) -> None:
        if number:  # It is also called before round 1.
            stopwatch.end_round()
        if number == ROUNDS:
            numpy_weights.save_final(dict(zip(first, arrays, strict=True)))

    strategy = FedAvg(
        min_fit_clients=CLIENTS,
        min_available_clients=CLIENTS,
        fraction_evaluate=0,
        initial_parameters=ndarrays_to_parameters(list(first.values())),
        evaluate_fn=after_round,
    )
    # With its largest weight at the clients' own, which gives it the least error.
    masking = SecAggPlusWorkflow(num_shares=1.0, reconstruction_threshold=3, max_weight=1)
    DefaultWorkflow(masking)(grid, LegacyContext(context, ServerConfig(ROUNDS), strategy))

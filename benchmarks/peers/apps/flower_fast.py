"""The workload on Flower's deprecated `start_server` and `start_client`.

python -m flower_fast server|client PORT
"""

import sys

import numpy_weights
from flwr.client import NumPyClient, start_client
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg
from trial_link import CLIENTS, ROUNDS, Stopwatch


class AddOne(NumPyClient):
    def fit(self, parameters, config):
        return [numpy_weights.plus_one(array) for array in parameters], 1, {}


class TimedFedAvg(FedAvg):
    def __init__(self) -> None:
        super().__init__(
            min_fit_clients=CLIENTS,
            min_available_clients=CLIENTS,
            accept_failures=False,
            fraction_evaluate=0,
            initial_parameters=ndarrays_to_parameters([*numpy_weights.load_first().values()]),
        )
        self._stopwatch = Stopwatch()

    def evaluate(self, server_round, parameters):
        """Overridden, because an `evaluate_fn` would cost Flower a decoding in every round."""
        if server_round:
            self._stopwatch.end_round()
        if server_round == ROUNDS:
            final = parameters_to_ndarrays(parameters)
            numpy_weights.save_final(dict(zip(numpy_weights.first_names(), final, strict=True)))


if __name__ == "__main__":
    role, port = sys.argv[1:]
    address = f"127.0.0.1:{port}"
    if role == "server":
        start_server(server_address=address, config=ServerConfig(ROUNDS), strategy=TimedFedAvg())
    else:
        start_client(server_address=address, client=AddOne().to_client(), insecure=True)

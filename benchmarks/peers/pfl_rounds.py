"""FedAvg in pfl-research. Its last line of output is each round's seconds, as JSON.

python -m peers.pfl_rounds WORKLOAD ROUNDS THREADS    in pfl's own environment
"""

import json
import sys
import time
from itertools import pairwise
from typing import Any

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset
from pfl.data.dataset import Dataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel

from peers import small_clients
from peers.small_clients import BATCH, RATE, ROWS, WORKLOADS


class WithLoss(torch.nn.Module):
    def __init__(self, inner: torch.nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def loss(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.inner(x), y)

    def metrics(self, x: torch.Tensor, y: torch.Tensor) -> dict[str, Any]:
        return {}


class RoundEnds(TrainingProcessCallback):
    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def after_central_iteration(self, *_: Any, **__: Any) -> tuple[bool, Metrics]:
        self.times.append(time.perf_counter())
        return False, Metrics()


def seconds_of_rounds(name: str, rounds: int) -> list[float]:
    workload, model = WORKLOADS[name], WithLoss(getattr(small_clients, name)())
    columns = (torch.from_numpy(each).split(ROWS) for each in workload.arrays().values())
    clients = list(zip(*columns, strict=True))
    sampler = get_user_sampler("minimize_reuse", list(range(len(clients))))
    FederatedAveraging().run(
        NNAlgorithmParams(rounds, rounds, workload.sampled, 0),
        SimulatedBackend(FederatedDataset(lambda n: Dataset(clients[n]), sampler), None),
        PyTorchModel(model, torch.optim.SGD, torch.optim.SGD(model.parameters(), lr=1)),
        NNTrainHyperParams(local_num_epochs=1, local_learning_rate=RATE, local_batch_size=BATCH),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[ends := RoundEnds()],
        send_metrics_to_platform=False,
    )
    return [after - before for before, after in pairwise(ends.times)]


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[3]))
    print(json.dumps(seconds_of_rounds(sys.argv[1], int(sys.argv[2]))))

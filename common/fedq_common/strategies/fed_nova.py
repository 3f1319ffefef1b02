"""FedNova (Wang et al., NeurIPS 2020): a client that takes more steps does not pull harder.

Each change is divided by the sum of its gradients' coefficients. The server moves by their mean,
times the mean of those sums. With other optimizers than SGD, that sum is the number of steps.
"""

import torch

from fedq_common.strategies.base import Client, Server, Strategy
from fedq_common.tensors import Tensors
from fedq_protos.job import Job
from fedq_protos.model_spec import LIGHTNING


class FedNova(Strategy):
    scalars = ("effective_steps",)

    def local_update(self, client: Client) -> Tensors:
        client.train()
        steps = _effective_steps(client)
        normalised = {name: change / steps for name, change in client.change.items()}
        return normalised | {"scalar/effective_steps": torch.tensor(steps, dtype=torch.float64)}

    def server_update(self, server: Server, combined: Tensors) -> Tensors:
        steps = combined["scalar/effective_steps"].item()
        return server.moved_by({name: steps * combined[name] for name in server.weights})

    def objection(self, job: Job) -> str | None:
        if job.train.fit or job.model.flower or job.train.step == LIGHTNING:
            return "it must know a client's steps and optimizer, which here are its own"
        return None


def _effective_steps(client: Client) -> float:
    settings = client.optimizer if client.optimizer["name"] == "sgd" else {}
    momentum, kept = settings.get("momentum", 0), 1 - settings.get("dampening", 0)
    total = velocity = 0.0
    for step in range(client.optimizer_steps):
        velocity = momentum * velocity + (kept if step and momentum else 1)
        total += 1 + momentum * velocity if settings.get("nesterov") else velocity
    return total

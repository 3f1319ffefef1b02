"""SCAFFOLD (Karimireddy et al., ICML 2020): steer each client by c - c_i against its drift.

The new c_i is the mean gradient along the client's steps. That is the paper's option II under
plain SGD, and unlike its formula it stays right with momentum or Adam. Means weigh by examples.
"""

import torch
from pydantic import PositiveFloat
from torch import Tensor

from fedq_common.strategies.base import Client, Server, Strategy
from fedq_common.tensors import Tensors, prefixed, under


class Scaffold(Strategy):
    server_lr: PositiveFloat = 1.0

    extras = ("control",)

    def local_update(self, client: Client) -> Tensors:
        zero = {name: torch.zeros_like(weight) for name, weight in client.start.items()}
        c, c_i = client.shared or zero, zero | client.state
        sums = client.sum_gradients(train=True, anchors={k: c[k] - c_i[k] for k in c})
        client.state.update({name: total / client.steps for name, total in sums.items()})
        return client.change | prefixed("control", {k: client.state[k] - c_i[k] for k in c})

    def gradient_term(self, weight: Tensor, anchor: Tensor) -> Tensor:
        return anchor

    def server_update(self, server: Server, combined: Tensors) -> Tensors:
        for name, change in under("control", combined).items():
            server.shared[name] = server.shared.get(name, 0) + server.participation * change
        return server.moved_by({name: self.server_lr * combined[name] for name in server.weights})

"""Client-level privacy (McMahan et al., ICLR 2018): clip each whole update, and add noise once.

The result reaches nobody before its commit, so a crash in between releases nothing.
"""

import math

import torch
from torch import Tensor

from fedq_common.privacy.randomness import noised
from fedq_common.strategies.base import Strategy
from fedq_common.tensors import TensorFile, Tensors
from fedq_common.updates.pairwise_sum import sum_dtype
from fedq_coordinator.aggregation.checks import CheckedUpdate
from fedq_coordinator.state.store import StoredRun


def clipped_sum(
    run: StoredRun, strategy: Strategy, checked_updates: list[CheckedUpdate]
) -> Tensors:
    """Of the changes of the parameters. Clients count equally."""
    plan, start = run.plan, run.blobs.load(run.head.weights)
    assert plan.job.privacy
    bound, sends_weights = plan.job.privacy.max_grad_norm, strategy.uploads == "weights"

    def change(update: TensorFile, name: str) -> Tensor:
        value = update.read(name).double().reshape(start[name].shape)
        return value - start[name] if sends_weights else value

    sums = {
        name: torch.zeros(start[name].shape, dtype=sum_dtype(start[name].dtype))
        for name in plan.parameters
    }
    for update in (each.update for each in checked_updates if each.update):
        norm = math.hypot(*(torch.linalg.vector_norm(change(update, n)).item() for n in sums))
        for name, total in sums.items():
            total += change(update, name).mul(bound / max(norm, bound)).nan_to_num(0)
    return sums


def noised_mean(run: StoredRun, strategy: Strategy, sums: Tensors) -> Tensors:
    """In place of a `Merge`. Buffers keep their values."""
    plan, start = run.plan, run.blobs.load(run.head.weights)
    noise = plan.privacy.central_noise if plan.privacy else None
    assert plan.job.privacy
    assert noise
    # Not the number that came, which would tell whether one more had.
    expected = plan.job.round.fraction * len(plan.clients)
    for name, total in sums.items():
        mean = noised(total, noise * plan.job.privacy.max_grad_norm) / expected
        start[name] = start[name] + mean if strategy.uploads == "weights" else mean
    return start

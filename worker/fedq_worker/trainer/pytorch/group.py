"""Training a task's clients: each in turn is handed to a lane, and the host does not wait."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from fedq_common.data.batches import examples_in
from fedq_common.seeds import derive_seed
from fedq_common.strategies import strategy_named
from fedq_common.tensors import Tensors
from fedq_common.training.own_steps import OwnLoop
from fedq_protos.reports import ClientOutcome, TrainOutcome, Upload
from fedq_protos.shards import AtSite
from fedq_protos.tasks import UPDATE_UPLOAD, Assignment, Train, state_upload
from fedq_worker.trainer.pytorch.client import LocalClient
from fedq_worker.trainer.pytorch.device_cache import TaskContext
from fedq_worker.trainer.pytorch.dp_sgd.client import DpSgdClient
from fedq_worker.trainer.pytorch.lanes import Lane
from fedq_worker.trainer.pytorch.own_loop import OwnLoopClient
from fedq_worker.trainer.pytorch.partial_sum import PartialSum
from fedq_worker.trainer.pytorch.replica import Replica


def client_class(work: Train, replica: Replica) -> type[LocalClient]:
    if work.privacy:
        return DpSgdClient
    return OwnLoopClient if isinstance(replica.objective, OwnLoop) else LocalClient


class Group:
    """Lasts for one task, and writes that task's update and its clients' states to the outbox."""

    def __init__(
        self,
        context: TaskContext,
        work: Train,
        pulse: Callable[[], None],
        save: Callable[[Tensors, str], Upload],
    ) -> None:
        self._context, self._work, self._pulse, self._save = context, work, pulse, save
        self._strategy = strategy_named(work.strategy, context.strategy_version)
        self._losses: list[Tensor] = []
        self._numbers: list[Callable[[], dict[str, float]]] = []
        self._deviations: list[float] = []
        # By lane, the position of its last client and that client's state, on its way to the host.
        self._leaving: dict[int, tuple[int, Callable[[], Tensors]]] = {}
        self._states: dict[int, Upload] = {}

    def train(self) -> TrainOutcome:
        context, clients, lanes = self._context, self._work.clients, self._context.model
        started = time.perf_counter() - lanes.setup_seconds
        result = context.streams.fetch(self._update())
        # Read only now, so that a GPU never waits for the host between two clients.
        losses = torch.stack(self._losses).tolist()
        for index in list(self._leaving):
            self._save_state(index)
        seconds = max(0, time.perf_counter() - lanes.setup_seconds - started)
        lanes.close_unusable()
        if self._work.privacy and isinstance(clients[0].shard.source, AtSite):
            seconds = 0  # It would count the records that were sampled.
        outcomes = [
            ClientOutcome(
                client=done.client,
                examples=examples_in(done),
                loss_sum=loss,
                loss_deviation=deviation,
                state=self._states.get(done.position),
                numbers=numbers(),
            )
            for done, loss, deviation, numbers in zip(
                clients, losses, self._deviations, self._numbers, strict=True
            )
        ]
        return TrainOutcome(
            clients=outcomes,
            update=self._save(result(), UPDATE_UPLOAD),
            seconds=seconds,
            lanes=lanes.count if lanes.is_captured else 0,
        )

    def _update(self) -> Tensors:
        context, clients, lanes = self._context, self._work.clients, self._context.model
        for lane in lanes.open:
            lane.free()
        if len(clients) == 1:
            return self._train_one(clients[0], lanes.open[0])
        total = PartialSum()
        for turn, assignment in enumerate(clients):
            lane = lanes.lane_for(turn, context.new_replica)
            # The main stream adds, in the order of positions, whichever lane finishes first.
            total.add(
                assignment.position, self._train_one(assignment, lane), examples_in(assignment)
            )
            lane.free()
        return total.total()

    def _train_one(self, assignment: Assignment, lane: Lane) -> Tensors:
        context, kind = self._context, client_class(self._work, lane.replica)
        if lane.index in self._leaving:
            self._save_state(lane.index)
        with lane.turn():
            client = kind(context, self._work, self._strategy, assignment, lane, self._pulse)
            seed = derive_seed(context.seed, "strategy", client.id, assignment.first_step)
            lane.replica.seed(seed)
            update = client.upload()
            # Even an emptied state must replace the one before.
            if (state := client.state_to_keep()) or assignment.state:
                self._leaving[lane.index] = assignment.position, context.streams.fetch(state)
        if client.received:  # The update may hold these very tensors, for the main stream to read.
            context.streams.follow(context.streams.mark(), keeping=client.received)
        self._losses.append(client.loss_sum)
        self._deviations.append(client.loss_deviation)
        self._numbers.append(client.numbers)
        return update

    def _save_state(self, lane: int) -> None:
        position, state = self._leaving.pop(lane)
        self._states[position] = self._save(state(), state_upload(position))

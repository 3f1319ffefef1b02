"""From a task to its outcome."""

import shutil
import time
from collections import defaultdict
from collections.abc import Callable

import torch

from fedq_common.batches import examples_in
from fedq_common.code import Unavailable
from fedq_common.files import blob_of
from fedq_common.fold import Fold, weighted
from fedq_common.models import seed_globals
from fedq_common.seeds import derive_seed
from fedq_common.strategies import strategy_named
from fedq_common.tensors import Tensors, save_tensors
from fedq_protos.reports import (
    UPDATE_UPLOAD,
    ClientOutcome,
    Outcome,
    Scored,
    Trained,
    Upload,
    state_upload,
)
from fedq_protos.tasks import Assignment, Evaluate, Task, Train
from fedq_worker.orders import Setup
from fedq_worker.trainer.client import LocalClient
from fedq_worker.trainer.devices import seed_device
from fedq_worker.trainer.evaluation import evaluate
from fedq_worker.trainer.workbench import Model, Workbench

ABILITIES = frozenset({"train", "evaluate"})


class Executor:
    def __init__(self, setup: Setup, device: torch.device, pulse: Callable[[], None]) -> None:
        self._outbox = setup.outbox
        self._bench = Workbench(setup, device)
        self._pulse = pulse

    def forget(self) -> None:
        self._bench.clear()

    def perform(self, task: Task) -> Outcome:
        if lacking := set(task.needs) - ABILITIES:
            raise Unavailable(f"this worker's fedq is too old for: {', '.join(sorted(lacking))}")
        torch.set_num_threads(task.threads)
        if isinstance(task.work, Evaluate):
            return self._evaluate(task, task.work)
        return self._train(task, task.work)

    def _evaluate(self, task: Task, work: Evaluate) -> Scored:
        replica = self._bench.model(task, work.shard).replica
        replica.load(self._bench.tensors(task.weights))
        x, y = self._bench.examples(work.shard, task.recipe.casting)
        seed_globals(seed := derive_seed(task.seed, "evaluation"))
        seed_device(replica.device, seed)
        return evaluate(replica, x, y, work.batch_size, self._pulse)

    def _train(self, task: Task, work: Train) -> Trained:
        shutil.rmtree(self._outbox, ignore_errors=True)
        self._outbox.mkdir()
        first = work.clients[0]
        if not first.steps:  # A client with no examples is never part of a group.
            idle = ClientOutcome(client=first.client, examples=0, loss_sum=0)
            return Trained(clients=[idle], update=None, seconds=0)

        model, weights = self._bench.model(task, first.shard), self._bench.tensors(task.weights)
        started = time.perf_counter()
        outcomes, sums = [], defaultdict[str, Fold](Fold)
        for assignment in work.clients:
            update, outcome = self._train_client(task, work, assignment, model, weights)
            outcomes.append(outcome)
            if len(work.clients) > 1:
                for name, value in update.items():
                    sums[name].add(assignment.position, weighted(value, outcome.examples))
        seconds = time.perf_counter() - started
        del weights
        if sums:
            update = {name: fold.total() for name, fold in sums.items()}
        return Trained(clients=outcomes, update=self._save(update, UPDATE_UPLOAD), seconds=seconds)

    def _train_client(
        self, task: Task, work: Train, assignment: Assignment, model: Model, weights: Tensors
    ) -> tuple[Tensors, ClientOutcome]:
        model.replica.load(weights)
        client = LocalClient(
            work=work,
            assignment=assignment,
            seed=task.seed,
            examples=self._bench.examples(assignment.shard, task.recipe.casting),
            kept=self._bench.tensors(assignment.state),
            stepper=model.stepper(work),
            pulse=self._pulse,
        )
        update = strategy_named(work.strategy).local_update(client) | model.replica.buffers()
        state = client.state_to_keep()
        return update, ClientOutcome(
            client=assignment.client,
            examples=examples_in(assignment),
            loss_sum=client.stepper.loss_sum.item(),
            state=self._save(state, state_upload(assignment.position)) if state else None,
        )

    def _save(self, tensors: Tensors, upload: str) -> Upload:
        save_tensors(tensors, self._outbox / upload)
        self._pulse()
        return Upload(id=upload, blob=blob_of(self._outbox / upload))

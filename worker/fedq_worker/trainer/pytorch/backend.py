"""Training, scoring and predicting for one task, on one device."""

import warnings
from collections.abc import Callable, Iterator

import numpy as np
import structlog
import torch

from fedq_common.errors import InvalidInput
from fedq_common.files import blob_of
from fedq_common.metrics.tally import Tally
from fedq_common.models import seed_globals
from fedq_common.privacy.objections import form_objection, model_objection
from fedq_common.seeds import derive_seed
from fedq_common.tensors import Tensors, save_tensors, slices
from fedq_common.training.context import asked_of
from fedq_common.training.own_steps import OwnObjective
from fedq_protos.reports import (
    ClientOutcome,
    CountOutcome,
    EvaluateOutcome,
    Outcome,
    PredictOutcome,
    TrainOutcome,
    Upload,
)
from fedq_protos.shards import AtSite
from fedq_protos.tasks import PREDICTIONS_UPLOAD, CountLabels, Evaluate, Predict, Task, Train
from fedq_worker.trainer.privacy.redaction import Refused
from fedq_worker.trainer.pytorch import inference
from fedq_worker.trainer.pytorch.device_cache import DeviceCache, TaskContext
from fedq_worker.trainer.pytorch.devices import free_garbage, require_alive, seed_device
from fedq_worker.trainer.pytorch.dp_sgd.client import (
    require_working_model,
    score_with_noise,
)
from fedq_worker.trainer.pytorch.feeds import pick
from fedq_worker.trainer.pytorch.group import Group
from fedq_worker.trainer.pytorch.replica import Replica
from fedq_worker.trainer_protocol import Setup

log = structlog.get_logger()

_NOT_DETERMINISTIC = " does not have a deterministic implementation"


class TorchBackend:
    """Reads a task's blobs and writes its uploads to the outbox. It keeps only a cache."""

    def __init__(self, setup: Setup, device: torch.device, pulse: Callable[[], None]) -> None:
        self._setup, self.device, self._pulse = setup, device, pulse
        self.cache = DeviceCache(setup, device)
        self._runs_without_determinism: set[str] = set()
        warnings.filterwarnings("ignore", f".*{_NOT_DETERMINISTIC}")

    def forget(self) -> None:
        self.cache.clear()

    def require_dp(self, task: Task) -> None:
        """Refuse a model that DP cannot protect, or that would learn from noise alone."""
        shard = task.work.shards()[0]
        model = self.cache.model(task, shard).replica.model
        if reason := model_objection(model) or form_objection(task.blueprint.form):
            raise Refused(reason)
        if isinstance(task.work, Train) and self.cache.is_limited(task, shard):
            context = TaskContext(self.cache, task, shard)
            replica = context.loaded_replica(None, task.work.clients[0].client)
            require_working_model(replica, context.feed(shard), self._pulse)

    def run(self, handler: Callable[["TorchBackend", Task], Outcome], task: Task) -> Outcome:
        """The handler's outcome, computed as repeatably as the model allows."""
        torch.set_num_threads(task.threads)
        # Some kernels, such as attention's, are deterministic only if torch is told to insist.
        # Noise is never repeatable, and there a refusal to run could pass for a bad record.
        lenient = task.uses_dp or task.run in self._runs_without_determinism
        torch.use_deterministic_algorithms(True, warn_only=lenient)
        try:
            return handler(self, task)
        except Exception as error:
            require_alive(self.device)
            if lenient or _NOT_DETERMINISTIC not in str(error):
                raise
            self._do_without_determinism(task, str(error).partition(_NOT_DETERMINISTIC)[0])
        finally:  # An embedded trainer shares the setting with its host.
            torch.use_deterministic_algorithms(True, warn_only=True)
        free_garbage(self.device)
        return self.run(handler, task)

    def _do_without_determinism(self, task: Task, operator: str) -> None:
        log.warning("an operator is not deterministic, so results may vary", operator=operator)
        self._runs_without_determinism.add(task.run)
        self.forget()

    def _seed(self, seed: int) -> None:
        seed_globals(seed)
        seed_device(self.device, seed)

    def _in_order(
        self, task: Task, work: Evaluate | Predict | CountLabels
    ) -> tuple[Replica, Iterator[Tensors]]:
        """The model with the task's weights, and every example of its shard."""
        context = TaskContext(self.cache, task, work.shard)
        replica = context.loaded_replica(work.state, work.client)
        rows = np.arange(work.shard.rows)
        parts = enumerate(slices(len(rows), work.batch_size))
        plan = [(derive_seed(task.seed, "held out", index), rows[part]) for index, part in parts]

        def batches() -> Iterator[Tensors]:
            feed = context.feed(work.shard)
            self._seed(derive_seed(task.seed, "evaluation"))
            for batch in feed.batches(plan):
                yield pick(*batch)
                self._pulse()

        return replica, batches()

    def evaluate(self, task: Task) -> EvaluateOutcome:
        work = task.work
        assert isinstance(work, Evaluate)
        blueprint = task.blueprint
        if blueprint.own and blueprint.own.evaluate == "nothing":
            raise Refused(
                "the job's loss does not suit the model, so scoring needs [evaluate] step"
            )
        if work.privacy is None:
            tally = Tally(blueprint.metrics, are_probabilities=blueprint.gives_probabilities)
            if work.totals:
                return EvaluateOutcome(
                    loss=0, accuracy=None, numbers=tally.values_from(work.totals)
                )
            replica, batches = self._in_order(task, work)
            outcome = inference.evaluate(replica, batches, tally)
            if work.client is None and isinstance(own := replica.scoring, OwnObjective):
                for name in sorted(asked_of(own.context) & {"client", "state"}):
                    raise InvalidInput(
                        f"{own.name} reads ctx.{name} in scoring, which it did not when the job "
                        "was rehearsed, so no client is being scored; read it in every call"
                    )
            return outcome
        context = TaskContext(self.cache, task, work.shard)
        replica = context.loaded_replica(work.state)
        return score_with_noise(
            context, replica, replica.scoring, work.shard, work.privacy, self._pulse
        )

    def count_labels(self, task: Task) -> CountOutcome:
        assert isinstance(task.work, CountLabels)
        return inference.count_labels(self._in_order(task, task.work)[1], task.blueprint)

    def predict(self, task: Task) -> PredictOutcome:
        work = task.work
        assert isinstance(work, Predict)
        outputs, source = inference.predict(*self._in_order(task, work)), work.shard.source
        shape, path = task.blueprint.casting.output_shape, self._setup.outbox / PREDICTIONS_UPLOAD
        # Where a site divides one file among clients, each has some of its rows.
        is_at_site = isinstance(source, AtSite)
        picks = self.cache.datasets.shard_data(task, work.shard).picks if is_at_site else None
        if as_table := isinstance(source, AtSite) and len(shape or []) <= 1:
            rows = range(work.shard.rows) if picks is None else picks.tolist()
            ids = self.cache.datasets.ids(task, source)
            inference.write_table(outputs, rows, task.blueprint, source.layout.classes, ids, path)
        else:
            numbers = {} if picks is None else {"row": torch.tensor(picks) + 1}
            save_tensors({"outputs": torch.cat(list(outputs))} | numbers, path)
        kept_as = None
        if isinstance(source, AtSite):
            name = f"{source.dataset}-{source.split}{f'-{source.part}' if source.part else ''}"
            suffix = "csv" if as_table else "safetensors"
            kept_as = f"predictions/{task.run}/round-{task.round}/{name}.{suffix}"
        upload = Upload(id=PREDICTIONS_UPLOAD, blob=blob_of(path))
        return PredictOutcome(rows=work.shard.rows, outputs=upload, kept_as=kept_as)

    def train(self, task: Task) -> TrainOutcome:
        work = task.work
        assert isinstance(work, Train)
        first = work.clients[0]
        if not first.steps:  # A client with no examples is never part of a group.
            idle = ClientOutcome(client=first.client, examples=0, loss_sum=0)
            return TrainOutcome(clients=[idle], update=None, seconds=0)
        if work.privacy and not isinstance(first.shard.source, AtSite):
            self.require_dp(task)  # A private site has done this before its charge.
        context = TaskContext(self.cache, task, first.shard)
        return Group(context, work, self._pulse, self._save).train()

    def _save(self, tensors: Tensors, upload: str) -> Upload:
        save_tensors(tensors, path := self._setup.outbox / upload)
        self._pulse()
        return Upload(id=upload, blob=blob_of(path))

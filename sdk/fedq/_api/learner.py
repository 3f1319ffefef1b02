"""A model, a dataset and the settings with which to train one on the other."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor, nn

from fedq._api import models
from fedq._api.data import SCRATCH, RemoteDataset
from fedq._api.job import Table, differences, job_for
from fedq._api.launching import launch
from fedq._api.line import made
from fedq._api.local_data import Examples, Inputs, inputs_of, table_of
from fedq._api.optimizers import Adam, Optimizer
from fedq._api.planning import Planner, parcel_of, require_same_scale
from fedq._api.privacy import DEFAULT_MAX_GRAD_NORM, refuse_privacy
from fedq._api.references import Reference, reference_to, stored
from fedq._api.run import Metric, Record, Run, check_waiting, look, metric_of
from fedq._api.transfer import files_in, transferring
from fedq_common.errors import FedqError, InvalidInput, NotFound, Unreachable
from fedq_common.files import scratch_folder
from fedq_common.strategies.base import Strategy
from fedq_common.tensors import load_tensors
from fedq_coordinator.blobs import BlobFolder
from fedq_protos import service as calls
from fedq_protos.job import DataSettings
from fedq_protos.service import DatasetInfo, Device, RunInfo
from fedq_protos.settings import unknown
from fedq_protos.shards import Shard, Uploaded

if TYPE_CHECKING:
    from fedq._api.connection import Connection

Remote = RemoteDataset | Reference | str

# A worker has one GPU, whichever its operator chose.
_DEVICES: dict[str, Device] = {"auto": "auto", "cpu": "cpu"}
_DEVICES |= dict.fromkeys(["gpu", "cuda", "cuda:0"], "gpu")
# Stands for a timeout that is infinite.
_LONGEST_STEP_SECONDS = 7 * 24 * 3600.0


class RemoteLearner:
    """Trains a model on the service. docs/python-api.md describes each argument.

    A module is uploaded with the weights it has now, and changes only in `get_model`.
    """

    def __init__(
        self,
        connection: "Connection",
        model: nn.Module | Reference | str,
        remote_dataset: Remote,
        loss: str,
        max_batch_size: int,
        optimizer: Optimizer | None = None,
        device: str = "auto",
        max_grad_norm: float = DEFAULT_MAX_GRAD_NORM,
        metric_eps_per_batch: float | None = None,
        model_name: str | None = None,
        model_description: str = "",
        expand: bool = False,
        progress: bool = True,
        *,
        strategy: Strategy | str | Table | None = None,
        seed: int = 0,
        validation_dataset: Remote | None = None,
        train: Table | None = None,
        round: Table | None = None,
        compression: Table | None = None,
        personal: Table | None = None,
        checkpoints: Table | None = None,
        early_stopping: Table | None = None,
        form: Literal["recipe", "graph", "code"] | None = None,
        output: str | int | None = None,
        trusted: bool = False,
    ) -> None:
        refuse_privacy(max_grad_norm, metric_eps_per_batch=metric_eps_per_batch)
        if str(device) not in _DEVICES:
            raise InvalidInput(unknown("device", str(device), _DEVICES))
        self._connection, self._line = connection, connection._line
        self._planner = Planner(self._line, connection._pool_trusts, progress)
        self._device, self._progress = _DEVICES[str(device)], progress
        self._keeps_stored_optimizer = optimizer is None
        self._sets_stall_timeout = "stall_timeout" not in (round or {})
        self.remote_dataset = connection.RemoteDataset(remote_dataset)
        # The latest metric after each round that this learner has followed.
        self.log: list[Metric] = []
        # The run of its latest fit.
        self.run: Run | None = None
        uploads = self._uploads(validation_dataset)
        self._datasets = {split: info.identifier for split, info in uploads.items()}
        origin = self.remote_dataset._origin
        self._job = job_for(
            DataSettings(dataset=origin.identifier) if isinstance(origin, DatasetInfo) else origin,
            loss,
            max_batch_size,
            Adam() if optimizer is None else optimizer,
            strategy,
            seed,
            {"form": form, "output": output},
            {
                "train": train,
                "round": round,
                "compression": compression,
                "personal": personal,
                "checkpoints": checkpoints,
                "early_stopping": early_stopping,
            },
        )
        with scratch_folder(SCRATCH) as scratch:
            blobs = BlobFolder(scratch / "blobs")
            if isinstance(model, nn.Module):
                self._module = model
                self._start = self._planner.plan(self._job, model, uploads, blobs)
                name = type(model).__name__ if model_name is None else model_name
                parcel = parcel_of(self._start)
                info = models.keep(self._line, parcel, blobs, name, model_description, progress)
            elif model_name is not None or model_description:
                raise InvalidInput("a stored model has its name and description already")
            else:
                info = self._adopt(stored(model, "model"), uploads, blobs, trusted)
        self.model_ref = reference_to(info)
        job, plan = self._start.plan.job, self._start.plan
        named = job.model_copy(
            update={"model": job.model.model_copy(update={"file": info.identifier})}
        )
        self._start.plan = plan.model_copy(update={"job": named})

    def fit(
        self,
        nb_epochs: int,
        eps: float | None = None,
        batch_size: int | None = None,
        max_grad_norm: float | None = None,
        lr: float | None = None,
        metric_eps: float | None = None,
        timeout: float = 60.0,
        poll_delay: float = 0.2,
        per_n_epochs_checkpoint: int = 0,
        per_n_steps_checkpoint: int = 0,
        resume: bool = False,
        *,
        callbacks: Iterable[Callable[[Record], object]] = (),
        wait: bool = True,
    ) -> list[Record]:
        """Train, and return one dict for each round. Each callback gets those as they come.

        Without `resume` it starts from the uploaded weights. With `wait=False` it returns an
        empty list at once, and `self.run` can follow the run.
        """
        refuse_privacy(max_grad_norm, eps=eps, metric_eps=metric_eps)
        check_waiting(timeout, poll_delay)
        if (callbacks := list(callbacks)) and not wait:
            raise InvalidInput("with wait=False, give the callbacks to `run.wait`")
        pace = made(
            calls.Pace,
            epochs=nb_epochs,
            epochs_per_round=self._job.train.epochs,
            steps_per_round=self._job.train.steps,
            checkpoint_epochs=per_n_epochs_checkpoint,
            checkpoint_steps=per_n_steps_checkpoint,
            batch_size=batch_size,
            lr=lr,
            stall_timeout=self._stall_timeout(timeout),
        )
        info = self._resume(pace) if resume else self._begin(pace)
        self.run = Run(self._line, info)
        if not wait:
            return []
        history: list[Record] = look(self._line, info.identifier).history[: info.round]

        def log(record: Record) -> None:
            history.append(record)
            is_last = len(history) == info.rounds
            now = info.model_copy(update={"state": "finished"}) if is_last else info
            self.log.append(metric_of(now, history[:]))

        try:
            return self.run.wait(
                timeout, poll_delay, progress=self._progress, callbacks=[log, *callbacks]
            )
        except BaseException as error:
            if not isinstance(error, FedqError) or isinstance(error, Unreachable):
                error.add_note(f"Run {info.identifier} may be going on; `learner.run` can stop it.")
            raise

    def test(
        self,
        test_dataset: Remote | Examples | None = None,
        batch_size: int | None = None,
        metric: str | None = None,
        metric_eps: float | None = None,
        timeout: float = 100,
        poll_delay: float = 0.2,
    ) -> Metric:
        """Score the newest checkpoint on every record, in eval mode.

        The default data is the linked test set, or else the training data. `metric` is "accuracy"
        or a loss, and by default the learner's loss.
        """
        refuse_privacy(metric_eps=metric_eps)
        if test_dataset is None:
            test_dataset = self.remote_dataset
            if not test_dataset.sites and (linked := self._linked_test_set()):
                test_dataset = linked.identifier
        run = self._infer("test", test_dataset, batch_size, metric, timeout, poll_delay)
        self.log.append(score := self._connection.get_metric(run))
        return score

    def predict(
        self,
        inputs: Inputs | Examples | Remote,
        batch_size: int | None = None,
        timeout: float = 100,
        poll_delay: float = 0.2,
    ) -> Tensor:
        """The newest checkpoint's output for each example, in eval mode."""
        if _is_remote(inputs):
            inputs = self._connection.RemoteDataset(inputs)  # type: ignore[arg-type]
            if inputs.sites:
                raise InvalidInput("a private site keeps its predictions; use predict_at_sites")
        run = self._infer("predict", inputs, batch_size, None, timeout, poll_delay)
        with scratch_folder(SCRATCH) as scratch, transferring(self._line) as moving:
            moving.download(moving.release("predictions", run.identifier).blobs, scratch)
            run.delete()
            return load_tensors(scratch / calls.PREDICTIONS)["outputs"]

    def predict_at_sites(
        self,
        dataset: Remote | None = None,
        batch_size: int | None = None,
        timeout: float = 100,
        poll_delay: float = 0.2,
    ) -> dict[str, list[str]]:
        """Have private sites predict on their own data. Returns, by site, the files it keeps."""
        data = self._connection.RemoteDataset(dataset or self.remote_dataset)
        if not data.sites:
            raise InvalidInput(f"{data.name!r} is not at private sites; use predict")
        (record,) = self._infer("predict", data, batch_size, None, timeout, poll_delay).history
        kept_as: dict[str, list[str]] = record["kept_as"]
        return kept_as

    def get_model(self, checkpoint: int | None = None) -> nn.Module:
        """The learner's module, with the newest weights or those of one of `run.checkpoints`."""
        self._connection.fetch_model_weights(
            self._module, self.model_ref, checkpoint=checkpoint, progress=self._progress
        )
        return self._module

    def _linked_test_set(self) -> DatasetInfo | None:
        call = calls.FindTestSet(dataset=self.remote_dataset.identifier)
        return next(iter(self._line.call(call, calls.Listing).datasets), None)

    def _uploads(self, validation: Remote | None) -> dict[str, DatasetInfo]:
        if self.remote_dataset.sites:
            if validation is not None:
                raise InvalidInput("each private site decides its own validation data")
            return {}
        uploads = {"train": self.remote_dataset._upload}
        if linked := self._linked_test_set():
            uploads["test"] = linked
        if validation is not None:
            uploads["validation"] = self._connection.RemoteDataset(validation)._upload
        return uploads

    def _adopt(
        self, model: str, uploads: dict[str, DatasetInfo], blobs: BlobFolder, trusted: bool
    ) -> calls.ModelInfo:
        line, info = self._line, models.describe(self._line, model)
        trusted = trusted or info.owner == self._connection.user
        self._module, parcel = models.rebuild(
            line, info, blobs.folder, trusted=trusted, progress=self._progress
        )
        self._start = self._planner.plan(self._job, self._module, uploads, blobs, parcel)
        needed = parcel_of(self._start).blobs()
        with transferring(line) as moving:
            moving.upload(files_in(blobs.folder, set(needed) - set(parcel.blobs())))
            new = [blob for blob in needed if blob not in parcel.blobs()]
            line.call(moving.made(calls.AddToModel, model=model, blobs=new), calls.Done)
        return info

    def _stall_timeout(self, timeout: float) -> float | None:
        if not self._sets_stall_timeout:
            return None
        return _LONGEST_STEP_SECONDS if math.isinf(timeout) else timeout

    def _settings(self) -> dict[str, Any]:
        """What a resumed fit must agree on."""
        settings = self._job.model_dump(mode="json", exclude={"rounds"})
        return settings | {"validation_dataset": self._datasets.get("validation")}

    def _begin(self, pace: calls.Pace) -> RunInfo:
        with scratch_folder(SCRATCH) as scratch:
            return self._launch(
                calls.StartTraining,
                BlobFolder(scratch / "blobs"),
                [],
                None,
                datasets=self._datasets,
                pace=pace,
                settings=self._settings(),
            )

    def _resume(self, pace: calls.Pace) -> RunInfo:
        if not (run := models.describe(self._line, self.model_ref.identifier).run):
            raise NotFound("there is nothing to resume: the model has not been fitted")
        was: dict[str, Any] = look(self._line, run).run.settings
        now = self._settings()
        if self._keeps_stored_optimizer:
            now["train"]["optimizer"] = was["train"]["optimizer"]
        if changed := list(differences(was, now)):
            raise InvalidInput(
                f"a resumed fit keeps the settings that it began with, but {'; '.join(changed)}. "
                "Only the arguments of `fit`, such as lr and batch_size, may change"
            )
        return self._line.call(calls.Resume(run=run, pace=pace, device=self._device), RunInfo)

    def _infer(
        self,
        kind: str,
        given: Any,
        batch_size: int | None,
        metric: str | None,
        timeout: float,
        poll_delay: float,
    ) -> Run:
        check_waiting(timeout, poll_delay)
        plan, datasets, shards = self._start.plan, {}, []
        data = self._connection.RemoteDataset(given) if _is_remote(given) else None
        with scratch_folder(SCRATCH) as scratch:
            blobs = BlobFolder(scratch / "blobs")
            if data and isinstance(data._origin, DataSettings):
                splits = ["test", "train"] if kind == "test" else ["predict", "test"]
                shards = self._planner.site_shards(plan, data._origin, splits)
            else:
                require_same_scale(plan, {"the uploaded data": 1})
                if data:
                    datasets = {"test": data.identifier}
                else:
                    table = (table_of if kind == "test" else inputs_of)(given, scratch)
                    shards = [Shard(source=Uploaded(blob=blobs.add(table.write)), rows=table.rows)]
            info = self._launch(
                calls.StartInference,
                blobs,
                shards,
                "Sending the examples" if self._progress and shards and not data else None,
                kind=kind,
                datasets=datasets,
                shards=shards,
                metric=metric,
                batch_size=max(self._job.train.batch_size) if batch_size is None else batch_size,
                stall_timeout=self._stall_timeout(timeout) or self._job.round.stall_timeout,
            )
        run = Run(self._line, info)
        try:
            run.wait(timeout, poll_delay, progress=self._progress)
        except KeyboardInterrupt:  # Nobody could use its result, and it would block deletions.
            with suppress(FedqError):
                run.stop()
            raise
        return run

    def _launch(
        self,
        call: type[calls.Launch],
        blobs: BlobFolder,
        examples: list[Shard],
        label: str | None,
        **fields: object,
    ) -> RunInfo:
        needed = [blob for shard in examples for blob in shard.blobs()]
        model = self.model_ref
        start = partial(launch, self._line, call, self._start, blobs, needed, label)
        return start(name=model.name, model=model.identifier, device=self._device, **fields)


def _is_remote(data: object) -> bool:
    return isinstance(data, RemoteDataset | Reference | str)

"""A model, a dataset and the settings with which to train one on the other."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor, nn

from fedq._api import models
from fedq._api.data import SCRATCH, RemoteDataset
from fedq._api.job import Table, job_for
from fedq._api.launching import Launcher
from fedq._api.local_data import Examples, Inputs
from fedq._api.optimizers import Optimizer
from fedq._api.planning import RemotePlanning, naming_model, package_of
from fedq._api.privacy import DEFAULT_MAX_GRAD_NORM, Defaults
from fedq._api.references import Reference, reference_to, stored
from fedq._api.rehearsing import Rehearsals
from fedq._api.run import Metric, Record, Run, check_waiting, get_status, metric_of
from fedq._api.service_client import made
from fedq._api.transfer import files_in, transferring
from fedq._planning.prepared import PreparedPlan
from fedq_common.errors import FedqError, InvalidInput, Unreachable
from fedq_common.files import scratch_folder
from fedq_common.strategies.base import Strategy
from fedq_common.tensors import load_tensors
from fedq_coordinator.service.plans import Start
from fedq_coordinator.state.blobs import BlobFolder
from fedq_protos import service as calls
from fedq_protos.model_spec import LIGHTNING
from fedq_protos.service import DatasetInfo, Device
from fedq_protos.settings import unknown

if TYPE_CHECKING:
    from fedq._api.connection import Connection

Remote = RemoteDataset | Reference | str

# A worker has one GPU, whichever its operator chose.
_DEVICES: dict[str, Device] = {"auto": "auto", "cpu": "cpu"}
_DEVICES |= dict.fromkeys(["gpu", "cuda", "cuda:0"], "gpu")


class RemoteLearner:
    """Trains a model on the service. docs/python-api.md describes each argument.

    A module is uploaded with the weights it has now, and changes only in `get_model`.
    """

    def __init__(
        self,
        connection: "Connection",
        model: nn.Module | Reference | str,
        remote_dataset: Remote,
        loss: str | Callable[..., Tensor] | Table | None,
        max_batch_size: int,
        optimizer: Optimizer | Table | None = None,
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
        privacy: Table | None = None,
        evaluate: Table | None = None,
        secure_aggregation: bool = False,
        freeze: Sequence[str] | str = (),
        form: Literal["recipe", "graph", "code"] | None = None,
        output: str | int | None = None,
        trusted: bool = False,
    ) -> None:
        if str(device) not in _DEVICES:
            raise InvalidInput(unknown("device", str(device), _DEVICES))
        self._connection, self._service = connection, connection._service
        planning = RemotePlanning(self._service, connection._pool_trusts, progress)
        self._progress = progress
        self._keeps_stored_optimizer = optimizer is None
        self.remote_dataset = connection.RemoteDataset(remote_dataset)
        # The latest metric after each round that this learner has followed.
        self.log: list[Metric] = []
        # The run of its latest fit.
        self.run: Run | None = None
        uploads = self._uploads(validation_dataset)
        origin = self.remote_dataset._origin
        delta = origin.privacy_delta if isinstance(origin, DatasetInfo) else None
        self._privacy = Defaults(privacy or {}, max_grad_norm, metric_eps_per_batch, delta)
        job = job_for(
            self.remote_dataset._settings(uploads.values()),
            loss,
            max_batch_size,
            optimizer,
            strategy,
            seed,
            {"form": form, "output": output, "freeze": freeze},
            {
                "train": train,
                "round": round,
                "compression": compression,
                "personal": personal,
                "checkpoints": checkpoints,
                "early_stopping": early_stopping,
                "evaluate": evaluate,
                "secure_aggregation": secure_aggregation,
            },
        )
        with scratch_folder(SCRATCH) as scratch:
            blobs = BlobFolder(scratch / "blobs")
            plan = partial(planning.plan, job, uploads=uploads, blobs=blobs)
            if isinstance(model, nn.Module):
                self._module, (start, prepared) = model, plan(model)
                name = type(model).__name__ if model_name is None else model_name
                parcel = package_of(start)
                info = models.keep(self._service, parcel, blobs, name, model_description, progress)
            elif model_name is not None or model_description:
                raise InvalidInput("a stored model has its name and description already")
            else:
                info, start, prepared = self._adopt(stored(model, "model"), plan, blobs, trusted)
        self.model_ref = reference_to(info)
        self._rehearsals = Rehearsals(prepared)
        self._launcher = Launcher(
            planning,
            job,
            naming_model(start, info.identifier),
            self.model_ref,
            {split: its.identifier for split, its in uploads.items()},
            _DEVICES[str(device)],
        )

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
        privacy = self._privacy.for_fit(eps, max_grad_norm, metric_eps)
        check_waiting(timeout, poll_delay)
        if (callbacks := list(callbacks)) and not wait:
            raise InvalidInput("with wait=False, give the callbacks to `run.wait`")
        launcher = self._launcher
        pace = made(
            calls.FitRequest,
            epochs=nb_epochs,
            epochs_per_round=launcher.job.train.epochs,
            steps_per_round=launcher.job.train.steps,
            checkpoint_epochs=per_n_epochs_checkpoint,
            checkpoint_steps=per_n_steps_checkpoint,
            batch_size=batch_size,
            lr=lr,
            stall_timeout=launcher.stall_timeout(timeout),
            privacy=privacy,
        )
        if lr is not None and launcher.job.train.step == LIGHTNING:
            raise InvalidInput("the module's configure_optimizers sets the learning rate, not `lr`")
        if batch_size or not resume:  # Or else its batches are those of a fit that has worked.
            launcher = replace(launcher, start=self._rehearsals.before_fit(launcher.start, pace))
        if resume:
            info = launcher.resume(pace, any_optimizer=self._keeps_stored_optimizer)
        else:
            info = launcher.begin(pace)
        self.run = Run(self._service, info)
        if not wait:
            return []
        history: list[Record] = get_status(self._service, info.identifier).history[: info.round]

        def log(record: Record) -> None:
            history.append(record)
            is_last = len(history) == info.rounds
            now = info.model_copy(update={"state": "finished"}) if is_last else info
            self.log.append(metric_of(now, history))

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

        The default data is the linked test set, or else the training data. `metric` is a
        metric or a loss, and by default the learner's loss.
        """
        if test_dataset is None:
            test_dataset = self.remote_dataset
            if not test_dataset.sites and (linked := self._linked_test_set()):
                test_dataset = linked.identifier
        noise = self._privacy.for_test(metric_eps)
        self._rehearsals.before_test(metric, is_noised=any(noise.values()))
        scoring = {"metric": metric, **noise}
        run = self._infer("test", test_dataset, batch_size, scoring, timeout, poll_delay)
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
        run = self._infer("predict", inputs, batch_size, {}, timeout, poll_delay)
        with scratch_folder(SCRATCH) as scratch, transferring(self._service) as moving:
            moving.download(moving.export("predictions", run.identifier).blobs, scratch)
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
        (record,) = self._infer("predict", data, batch_size, {}, timeout, poll_delay).history
        kept_as: dict[str, list[str]] = record["kept_as"]
        return kept_as

    def get_model(self, checkpoint: int | Literal["best", "last"] | None = None) -> nn.Module:
        """The learner's module, with the newest weights, the best, or one of `run.checkpoints`."""
        self._connection.fetch_model_weights(
            self._module, self.model_ref, checkpoint=checkpoint, progress=self._progress
        )
        return self._module

    def _linked_test_set(self) -> DatasetInfo | None:
        call = calls.FindTestSet(dataset=self.remote_dataset.identifier)
        return next(iter(self._service.call(call, calls.Listing).datasets), None)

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
        self,
        model: str,
        plan: Callable[..., tuple[Start, PreparedPlan]],
        blobs: BlobFolder,
        trusted: bool,
    ) -> tuple[calls.ModelInfo, Start, PreparedPlan]:
        service, info = self._service, models.describe(self._service, model)
        trusted = trusted or info.owner == self._connection.user
        self._module, parcel = models.rebuild(
            service, info, blobs.folder, trusted=trusted, progress=self._progress
        )
        start, prepared = plan(self._module, parcel=parcel)
        new = list(set(package_of(start).blobs()) - set(parcel.blobs()))
        with transferring(service) as moving:
            moving.upload(files_in(blobs.folder, new))
            service.call(moving.made(calls.AddToModel, model=model, blobs=new), calls.Done)
        return info, start, prepared

    def _infer(
        self,
        kind: str,
        data: Any,
        batch_size: int | None,
        scoring: Table,
        timeout: float,
        poll_delay: float,
    ) -> Run:
        check_waiting(timeout, poll_delay)
        data = self._connection.RemoteDataset(data) if _is_remote(data) else data
        run = Run(self._service, self._launcher.infer(kind, data, batch_size, scoring, timeout))
        try:
            run.wait(timeout, poll_delay, progress=self._progress)
        except KeyboardInterrupt:  # Nobody could use its result, and it would block deletions.
            with suppress(FedqError):
                run.stop()
            raise
        return run


def _is_remote(data: object) -> bool:
    return isinstance(data, RemoteDataset | Reference | str)

"""The calls of the Python API. docs/python-api.md is their reference."""

import atexit
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Concatenate, Literal, ParamSpec, Self, TypeVar

from torch import Tensor, nn

from fedq._api import data, finding, models, optimizers
from fedq._api.embedded import HostLink, HostSettings
from fedq._api.learner import RemoteLearner
from fedq._api.local_data import Examples, TensorDataset, read_dataset
from fedq._api.references import (
    Identified,
    Reference,
    budget_of,
    could_be_stored,
    identifier_of,
    reference_to,
    stored,
)
from fedq._api.run import Metric, Run, get_status, list_all, metric_of, raise_if_unfinished
from fedq._api.service_client import ServiceClient, made
from fedq._api.submit import submit_from_python
from fedq._api.transfer import transferring
from fedq._settings_file import broker_in
from fedq_common.errors import InvalidInput, NotAllowed
from fedq_common.files import scratch_folder
from fedq_coordinator.state.blobs import BlobFolder
from fedq_protos import service as calls
from fedq_protos.service import device_kind

Arguments = ParamSpec("Arguments")
Made = TypeVar("Made")

_CHUNK_SIZE = 4_194_285
_BATCH_SIZE = 1024
_HOST_START_SECONDS = 300


def connect(
    url: str | os.PathLike[str] | None = None,
    *,
    timeout: float = 30.0,
    state: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    device: str | None = None,
    sites: Sequence[str | os.PathLike[str]] = (),
    capture: bool = True,
    mlflow: str | None = None,
) -> "Connection":
    """Connect to the service behind a broker's URL, or with none start one of your own.

    In place of the URL, give the .toml file that `fedq user add` wrote.

    A call raises Unreachable once the service has been silent for `timeout` seconds. The other
    arguments are for an embedded service: a folder in which it outlasts the connection, the
    number and device of its pool's workers, and the site.toml files of sites to serve.
    By default there is one worker, which others join on idle cores if a run is long.
    With `capture=False`, workers on a GPU take eager steps and replay no CUDA graph.
    `mlflow` is the URI of an MLflow store, to which every training run is logged.
    """
    if url is not None:
        if state is not None or workers is not None or device is not None or sites or not capture:
            raise InvalidInput(
                "state, workers, device, sites and capture are for a connection with no URL"
            )
        if mlflow:
            raise InvalidInput(
                "with a URL it is the service that logs: `fedq coordinator --mlflow`"
            )
        if not isinstance(url, str) or (url.endswith(".toml") and "@" not in url):
            url = broker_in(Path(url))
        return Connection(ServiceClient.to_broker(url, timeout), timeout)
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device := str(device or "auto")):
        raise InvalidInput(f"device must be auto, cpu, cuda or cuda:N, not {device!r}")
    if workers is not None and workers < 1:
        raise InvalidInput(f"workers must be at least 1, not {workers}")
    settings = made(
        HostSettings,
        mlflow=mlflow,
        state=None if state is None else str(Path(state).absolute()),
        device=device,
        capture=capture,
        workers=workers,
        site_files=[str(Path(file).absolute()) for file in sites],
        import_path=[str(Path(folder).absolute()) for folder in sys.path],
    )
    service = ServiceClient("this machine", lambda: HostLink(settings).open(), timeout)
    return Connection(service, _HOST_START_SECONDS, settings.import_path)


def _as_method(
    kind: Callable[Concatenate["Connection", Arguments], Made],
) -> Callable[Concatenate["Connection", Arguments], Made]:
    """A class whose first argument is a connection, as a method with the same signature."""

    def method(self: "Connection", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Made:
        return kind(self, *args, **kwargs)

    vars(method)["__wrapped__"], method.__doc__ = kind, kind.__doc__
    return method


class Connection:
    """Made by `fedq.connect`. Closing it leaves a remote service's runs going on."""

    def __init__(
        self,
        service: ServiceClient,
        first_patience: float,
        import_path: Sequence[str] | None = None,
    ) -> None:
        """`import_path` is where the workers of an embedded service look for modules."""
        self._service, self._import_path = service, import_path
        atexit.register(service.close)
        try:
            welcome = service.call(calls.Hello(), calls.Welcome, first_patience)
        except BaseException:
            self.close()
            raise
        # The name under which the broker knows this caller.
        self.user = welcome.user
        self._pool_trusts = welcome.pool_trusts

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Connection({self._service.address!r})"

    def close(self) -> None:
        atexit.unregister(self._service.close)
        self._service.close()

    @property
    def client(self) -> Self:
        """Itself, as is `torch`, for scripts that say `connection.client.torch`."""
        return self

    @property
    def torch(self) -> Self:
        return self

    def send_model(
        self,
        model: nn.Module,
        name: str,
        description: str = "",
        chunk_size: int = _CHUNK_SIZE,
        progress: bool = False,
    ) -> Reference:
        """Store a module with its weights, for a learner to be made from later."""
        with scratch_folder(data.SCRATCH) as scratch:
            parcel = models.pack(model, blobs := BlobFolder(scratch / "blobs"))
            info = models.keep(
                self._service, parcel, blobs, name, description, progress, chunk_size
            )
        return reference_to(info)

    def send_dataset(
        self,
        dataset: Examples,
        name: str,
        description: str = "",
        privacy_limit: float | None = None,
        chunk_size: int = _CHUNK_SIZE,
        batch_size: int = _BATCH_SIZE,
        train_dataset: Identified | str | None = None,
        progress: bool = False,
        *,
        privacy_delta: float | None = None,
    ) -> Reference:
        """Store items of (inputs, label). `train_dataset` makes this its test set."""
        about = name, description, train_dataset, data.limit_of(privacy_limit, privacy_delta)
        send = partial(data.send_examples, self._service, dataset, *about)
        return reference_to(send(chunk_size=chunk_size, batch_size=batch_size, progress=progress))

    def fetch_dataset(self, ref: Identified | str, *, progress: bool = False) -> TensorDataset:
        """Only for whoever uploaded its records."""
        label = "Fetching the dataset" if progress else None
        with scratch_folder(data.SCRATCH) as scratch, transferring(self._service, label) as moving:
            blobs = moving.export("dataset", stored(_not_at_sites(ref), "dataset")).blobs
            moving.download(blobs, scratch)
            return read_dataset(scratch / next(iter(blobs)))

    def fetch_model_weights(
        self,
        model: nn.Module,
        ref: Identified | str,
        *,
        checkpoint: int | Literal["best", "last"] | None = None,
        progress: bool = False,
    ) -> None:
        """Load the newest parameters and buffers of a stored model, or of a Run, into `model`."""
        models.require_module(model)
        name = stored(ref, "model")
        of_model, of_run = (None, name) if isinstance(ref, Run) else (name, None)
        models.load_into(
            model, models.fetch_weights(self._service, of_model, of_run, checkpoint, progress)
        )

    def get_available_models(self) -> list[Reference]:
        return [reference_to(info) for info in list_all(self._service, "models")]

    def get_available_datasets(self) -> list[Reference]:
        """Everybody's uploads, then what the private sites with a live worker offer."""
        return [
            *map(reference_to, list_all(self._service, "datasets")),
            *finding.site_datasets(self._service),
        ]

    def list_remote_datasets(self) -> list[data.RemoteDataset]:
        """The same, ready to train on."""
        return [self.RemoteDataset(each) for each in self.get_available_datasets()]

    def get_available_devices(self) -> list[str]:
        """What the live workers offer: "cpu", "gpu", both or neither."""
        sites = self._service.call(calls.ListWorkers(), calls.WorkerList).sites
        return sorted({device_kind(each.environment) for site in sites for each in site.workers})

    def get_available_optimizers(self) -> list[str]:
        return list(optimizers.NAMES.values())

    def get_metric(self, run: Identified | str) -> Metric:
        """A run's latest figure, state and history. Raises RunFailed if it has failed."""
        status = get_status(self._service, stored(run, "run"))
        if status.run.state == "failed":
            raise_if_unfinished(status.run)
        return metric_of(status.run, status.history)

    def get_budget(self, ref: Identified | str) -> dict[str, float | None]:
        """An uploaded dataset's epsilon `spent`, `reserved` and `left` of `limit`, at `delta`."""
        return budget_of(self._service, stored(_not_at_sites(ref), "dataset"))

    def get_runs(self) -> list[Run]:
        """Your own, the oldest first. An administrator gets everybody's."""
        return [Run(self._service, info) for info in list_all(self._service, "runs")]

    def attach(self, run: Identified | str) -> Run:
        """A handle on a run that any process has started."""
        return Run(self._service, get_status(self._service, stored(run, "run")).run)

    def delete_dataset(self, ref: Identified | str) -> None:
        """Remove it, and all that was made from it. One that is not there is no error."""
        self._delete("data", _not_at_sites(ref))

    def delete_module(self, ref: Identified | str) -> None:
        """Remove a model with its runs and checkpoints. One that is not there is no error."""
        self._delete("model", identifier_of(ref))

    def RemoteTensor(self, tensor: Tensor) -> data.RemoteTensor:
        """Upload a tensor."""
        return data.send_tensor(self._service, tensor)

    def RemoteDataset(
        self,
        dataset: Examples | Identified | str | None = None,
        name: str | None = None,
        description: str = "",
        privacy_limit: float | None = None,
        chunk_size: int = _CHUNK_SIZE,
        batch_size: int = _BATCH_SIZE,
        train_dataset: Identified | str | None = None,
        progress: bool = False,
        *,
        inputs: Sequence[data.RemoteTensor] | None = None,
        labels: data.RemoteTensor | None = None,
        sites: Sequence[str] | None = None,
        reading: Mapping[str, Any] | None = None,
        privacy_delta: float | None = None,
    ) -> data.RemoteDataset:
        """Upload a torch Dataset, join remote tensors, or find a dataset by reference or name.

        For a private one, `sites` chooses among those that have it, and `reading` holds keys of
        a job's [data] that they leave open, such as `features`.
        """
        limit = data.limit_of(privacy_limit, privacy_delta)
        if joins := inputs is not None or labels is not None:
            if dataset is not None:
                raise InvalidInput("give a dataset, or `inputs` and `labels`, and not both")
        elif dataset is None:
            dataset, name = name, None
        if isinstance(dataset, str | Reference | data.RemoteDataset):
            if name is not None or description or train_dataset is not None or limit:
                raise InvalidInput(
                    "name, description, train_dataset and privacy_limit are for a new dataset"
                )
            if isinstance(dataset, data.RemoteDataset) and sites is None and reading is None:
                return data.RemoteDataset(self._service, dataset._origin, dataset._collate)
            key = identifier_of(dataset)
            if isinstance(dataset, str) and sites is None:
                key = finding.identified(self._service, key)
            origin = finding.origin_of(self._service, key, sites, reading)
            is_upload = isinstance(origin, calls.DatasetInfo)
            return data.RemoteDataset(
                self._service, origin, data.collate_in(reading) if is_upload else None
            )
        if sites is not None:
            raise InvalidInput("sites and reading are for a private dataset, given by its name")
        collate = data.collate_in(reading)
        about = "dataset" if name is None else name, description, train_dataset, limit
        if joins:
            info = data.join_tensors(self._service, inputs or [], labels, *about)
        else:
            send = partial(data.send_examples, self._service, dataset, *about)  # type: ignore[arg-type]
            info = send(
                chunk_size=chunk_size, batch_size=batch_size, progress=progress, collate=collate
            )
        return data.RemoteDataset(self._service, info, collate)

    def submit(
        self,
        job: Mapping[str, Any] | str | os.PathLike[str],
        name: str | None = None,
        *,
        progress: bool = False,
    ) -> Run:
        """Start a job file, or its tables as a dict, in which a function may stand for its name."""
        info = submit_from_python(self._service, job, name, self._import_path, progress=progress)
        return Run(self._service, info)

    RemoteLearner = _as_method(RemoteLearner)

    def _delete(self, kind: str, identifier: str) -> None:
        if could_be_stored(identifier):
            self._service.call(made(calls.Delete, kind=kind, identifier=identifier), calls.Done)


def _not_at_sites(ref: Identified | str) -> str:
    if "@" in (identifier := identifier_of(ref)):
        raise NotAllowed(f"the dataset {identifier} stays at its sites, and only they control it")
    return identifier

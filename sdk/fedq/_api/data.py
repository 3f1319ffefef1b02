"""Tensors and datasets that are on the service, and datasets that stay at private sites."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from fedq._api.job import as_written
from fedq._api.local_data import Examples, table_of
from fedq._api.privacy import asked
from fedq._api.references import Identified, stored
from fedq._api.service_client import ServiceClient, made
from fedq._api.surveys import UNNAMED_RUN, ask_sites
from fedq._api.transfer import transferring
from fedq._planning.describing import statistics_in, statistics_question
from fedq._planning.planner import profiles_in
from fedq_common.data.columns import TARGET, input_columns
from fedq_common.data.description import description_of
from fedq_common.data.padding import is_shape_column
from fedq_common.errors import InvalidInput, NotAllowed
from fedq_common.files import blob_of, scratch_folder
from fedq_common.tensors import DTYPES, dtype_name, dtype_named, save_tensors
from fedq_protos import service as calls
from fedq_protos.data import PAD
from fedq_protos.job import DataSettings
from fedq_protos.service import DatasetInfo, TensorInfo, TensorName
from fedq_protos.surveys import Profile

SCRATCH = "fedq-upload-"


class RemoteTensor:
    """A tensor on the service. Made by `Connection.RemoteTensor`, or one of a dataset's."""

    def __init__(
        self, service: ServiceClient, name: TensorName, dtype: str, shape: Sequence[int]
    ) -> None:
        self._service, self._name = service, name
        is_column = name.column != calls.TENSOR
        self.identifier = f"{name.item}/{name.column}" if is_column else name.item
        self.dtype, self.shape = dtype_named(dtype), torch.Size(shape)

    def __repr__(self) -> str:
        return f"RemoteTensor({self.identifier!r}, dtype={self.dtype}, shape={list(self.shape)})"

    def to(self, dtype: torch.dtype) -> "RemoteTensor":
        """A new tensor. This one, and the datasets made from it, stay as they are."""
        call = made(calls.Convert, tensor=self._name, dtype=dtype_name(dtype))
        return _tensor(self._service, self._service.call(call, TensorInfo))

    def delete(self) -> None:
        """Remove it, and every tensor and dataset that was made from it."""
        if self.identifier != self._name.item:
            raise InvalidInput("this tensor is a column of a dataset; delete the dataset")
        self._service.call(calls.Delete(kind="data", identifier=self.identifier), calls.Done)


class RemoteDataset:
    """Examples to train on, held by one client or several. Made by `Connection.RemoteDataset`."""

    def __init__(
        self, service: ServiceClient, origin: DatasetInfo | DataSettings, collate: str | None = None
    ) -> None:
        """`collate` is for an upload. The service does not keep it."""
        self._service, self._origin, self._collate = service, origin, collate
        self.privacy_limit: float | None = None
        # The private sites that hold it. For an upload there are none.
        self.sites: list[str] = []
        if isinstance(origin, DatasetInfo):
            self.identifier, self.name = origin.identifier, origin.name
            self.description, self.privacy_limit = origin.description, origin.privacy_limit
        else:
            self.name, self.description, self.sites = origin.dataset or "", "", origin.sites
            self.identifier = site_identifier(self.name, self.sites)

    def __repr__(self) -> str:
        return f"RemoteDataset({self.identifier!r}, name={self.name!r})"

    def _settings(self, uploads: Iterable[DatasetInfo]) -> DataSettings:
        """As a job's [data], given all the uploads that the job reads."""
        if isinstance(self._origin, DataSettings):
            return self._origin
        is_uneven = any(is_shape_column(name) for each in uploads for name in each.profile.columns)
        collate = self._collate or (PAD if is_uneven else None)
        return DataSettings(dataset=self.identifier, collate=collate)

    @cached_property
    def _profiles(self) -> list[Profile]:
        if isinstance(self._origin, DatasetInfo):
            return [self._origin.profile]
        return list(profiles_in(ask_sites(self._service, self._origin)).values())

    @property
    def client_sizes(self) -> list[int]:
        """The number of training examples of each client."""
        return [rows for profile in self._profiles for rows in profile.rows.get("train", [])]

    @property
    def nb_samples(self) -> int:
        return sum(self.client_sizes)

    @property
    def input_dtype(self) -> torch.dtype:
        """That of the first input."""
        columns = next(profile.columns for profile in self._profiles if profile.columns)
        return dtype_named(columns[input_columns(columns)[0]].dtype)

    @property
    def inputs(self) -> list[RemoteTensor]:
        return [self._column(name) for name in input_columns(self._upload.profile.columns)]

    @property
    def labels(self) -> RemoteTensor:
        return self._column(TARGET)

    def describe(self, *, seed: int = 0, secure_aggregation: bool = False) -> dict[str, Any]:
        """Each private site's statistics, and the pooled ones, as `fedq stats --json` has them."""
        if not isinstance(data := self._origin, DataSettings):
            raise InvalidInput(
                "statistics are for a dataset at private sites, and this is an upload"
            )
        answers = ask_sites(
            self._service, data, statistics_question(UNNAMED_RUN, data, seed, secure_aggregation)
        )
        return description_of(
            statistics_in({site: answers[site] for site in data.sites}, data, secure_aggregation)
        )

    def federate(
        self, clients: int, partition: str | Mapping[str, Any] = "iid", *, seed: int = 0
    ) -> "RemoteDataset":
        """The same examples, divided among clients. `partition` is as in a job file."""
        how = dict(partition) if isinstance(partition, Mapping) else partition
        whole = self._upload.identifier
        call = made(calls.Federate, dataset=whole, clients=clients, partition=how, seed=seed)
        return RemoteDataset(self._service, self._service.call(call, DatasetInfo), self._collate)

    @property
    def _upload(self) -> DatasetInfo:
        if not isinstance(self._origin, DatasetInfo):
            raise NotAllowed(f"the dataset {self.name} stays at its sites, as they divide it")
        return self._origin

    def _column(self, name: str) -> RemoteTensor:
        if not (column := self._upload.profile.columns.get(name)):
            raise InvalidInput(f"the items of {self.name!r} have no single label")
        place = TensorName(item=self.identifier, column=name)
        return RemoteTensor(self._service, place, column.dtype, [self.nb_samples, *column.shape])


def site_identifier(name: str, sites: Sequence[str]) -> str:
    return f"{name}@{','.join(sites)}"


def collate_in(reading: Mapping[str, Any] | None) -> str | None:
    """The one key of [data] that means anything for an upload."""
    if dict(reading or {}).keys() - {"collate"}:
        raise InvalidInput(
            "sites and reading are for a private dataset, given by its name; "
            "of reading, an upload takes only collate"
        )
    return made(DataSettings, **as_written(reading or {})).collate


def limit_of(epsilon: float | None, delta: float | None) -> dict[str, float]:
    """The fields of a call that makes a dataset."""
    fields = {"privacy_limit": asked(epsilon), "privacy_delta": delta}
    return {key: value for key, value in fields.items() if value is not None}


def send_tensor(service: ServiceClient, tensor: torch.Tensor) -> RemoteTensor:
    is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
    if not is_dense or tensor.dtype not in DTYPES.values():
        raise InvalidInput("expected a dense torch tensor of real numbers or truth values")
    with scratch_folder(SCRATCH) as scratch, transferring(service) as moving:
        save_tensors({calls.TENSOR: tensor}, file := scratch / "tensor")
        moving.upload({(blob := blob_of(file)): file})
        return _tensor(service, service.call(moving.made(calls.KeepTensor, blob=blob), TensorInfo))


def send_examples(
    service: ServiceClient,
    dataset: Examples,
    name: str,
    description: str,
    tests: Identified | str | None,
    limit: Mapping[str, float],
    *,
    chunk_size: int,
    batch_size: int,
    progress: bool,
    collate: str | None = None,
) -> DatasetInfo:
    if batch_size < 1:
        raise InvalidInput(f"batch_size must be at least 1, not {batch_size}")
    label = f"Sending {name}" if progress else None
    with scratch_folder(SCRATCH) as scratch, transferring(service, label) as moving:
        table = table_of(dataset, scratch, collate)
        table.write(file := scratch / "columns")
        keep = moving.made(
            calls.KeepDataset,
            blob=(blob := blob_of(file)),
            name=name,
            description=description,
            tests=None if tests is None else stored(tests, "dataset"),
            **limit,
        )
        moving.upload({blob: file}, min(chunk_size, batch_size * -(-blob.size // table.rows)))
        return service.call(keep, DatasetInfo)


def join_tensors(
    service: ServiceClient,
    inputs: Sequence[RemoteTensor],
    labels: RemoteTensor | None,
    name: str,
    description: str,
    tests: Identified | str | None,
    limit: Mapping[str, float],
) -> DatasetInfo:
    is_list = isinstance(inputs, Sequence)
    if not is_list or not labels or not all(isinstance(t, RemoteTensor) for t in (*inputs, labels)):
        raise InvalidInput("give a list of RemoteTensors as `inputs`, and one as `labels`")
    call = made(
        calls.Join,
        inputs=[tensor._name for tensor in inputs],
        labels=labels._name,
        name=name,
        description=description,
        tests=None if tests is None else stored(tests, "dataset"),
        **limit,
    )
    return service.call(call, DatasetInfo)


def _tensor(service: ServiceClient, info: TensorInfo) -> RemoteTensor:
    return RemoteTensor(service, TensorName(item=info.identifier), info.dtype, info.shape)

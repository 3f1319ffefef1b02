"""Starting runs from a plan."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fedq._api import models
from fedq._api.bars import notice
from fedq._api.data import SCRATCH, RemoteDataset
from fedq._api.job import Table, differences, with_defaults
from fedq._api.local_data import inputs_of, table_of
from fedq._api.planning import RemotePlanning, require_same_scale
from fedq._api.references import Reference
from fedq._api.run import get_status, resume_call
from fedq._api.service_client import ServiceClient
from fedq._api.transfer import files_in, transferring
from fedq_common.errors import InvalidInput, NotFound
from fedq_common.files import scratch_folder
from fedq_coordinator.service.plans import Start
from fedq_coordinator.state.blobs import BlobFolder
from fedq_protos import service as calls
from fedq_protos.job import WAITING_KEYS, DataSettings, Job
from fedq_protos.names import Blob
from fedq_protos.service import Device, FitRequest, Launch, RunInfo
from fedq_protos.shards import Shard, Uploaded

# Stands for a timeout that is infinite.
_LONGEST_STEP_SECONDS = 7 * 24 * 3600.0


def launch(
    service: ServiceClient,
    launching: type[Launch],
    start: Start,
    blobs: BlobFolder,
    needed: Iterable[Blob],
    label: str | None,
    progress: bool,
    **fields: object,
) -> RunInfo:
    """`needed` are the blobs in the folder that the service may lack."""
    plan = blobs.add(partial(Path.write_bytes, data=start.model_dump_json().encode()))
    with transferring(service, label) as moving:
        call = moving.made(launching, start=plan, **fields)
        moving.upload(files_in(blobs.folder, [plan, *needed]))
        return admitted(service, call, progress=progress)


def admitted(service: ServiceClient, call: calls.Call, *, progress: bool) -> RunInfo:
    """A run with DP is admitted only once its sites have answered."""
    with notice(progress) as show:
        return service.call(call, RunInfo, show=show)


@dataclass(frozen=True)
class Launcher:
    """For one learner, whose model is on the service."""

    planning: RemotePlanning
    job: Job
    start: Start
    model: Reference
    datasets: dict[str, str]
    device: Device

    def stall_timeout(self, timeout: float | None) -> float:
        """A step may take as long as the caller would wait, unless the job says otherwise."""
        if "stall_timeout" in self.job.round.model_fields_set:
            return self.job.round.stall_timeout
        return _LONGEST_STEP_SECONDS if timeout is None or math.isinf(timeout) else timeout

    def begin(self, pace: FitRequest) -> RunInfo:
        with scratch_folder(SCRATCH) as scratch:
            fields = {"datasets": self.datasets, "pace": pace, "settings": self._settings()}
            return self._launch(calls.StartTraining, BlobFolder(scratch / "blobs"), [], fields)

    def resume(self, pace: FitRequest, *, any_optimizer: bool) -> RunInfo:
        service = self.planning.service
        if not (run := models.describe(service, self.model.identifier).run):
            raise NotFound("there is nothing to resume: the model has not been fitted")
        was, now = with_defaults(get_status(service, run).run.settings), self._settings()
        if any_optimizer:
            now["train"]["optimizer"] = was["train"]["optimizer"]
        waiting = {k: now["round"][k] for k in WAITING_KEYS if now["round"][k] != was["round"][k]}
        was["round"] |= waiting
        if changed := list(differences(was, now)):
            raise InvalidInput(
                f"a resumed fit keeps the settings that it began with, but {'; '.join(changed)}. "
                "Only the arguments of `fit`, such as lr and batch_size, may change"
            )
        call = resume_call(run, waiting, pace, self.device)
        return admitted(service, call, progress=self.planning.progress)

    def infer(
        self, kind: str, data: Any, batch_size: int | None, scoring: Table, timeout: float
    ) -> RunInfo:
        """`data` is a RemoteDataset, or examples that are sent for this run alone."""
        plan, datasets, shards = self.start.plan, {}, []
        origin = data._origin if isinstance(data, RemoteDataset) else None
        with scratch_folder(SCRATCH) as scratch:
            blobs = BlobFolder(scratch / "blobs")
            if isinstance(origin, DataSettings):
                splits = ["test", "train"] if kind == "test" else ["predict", "test"]
                shards = self.planning.site_shards(plan, origin, splits)
            else:
                require_same_scale(plan, {"the uploaded data": 1})
                if origin:
                    datasets = {"test": origin.identifier}
                else:
                    table = (table_of if kind == "test" else inputs_of)(
                        data, scratch, self.job.data.collate
                    )
                    shards = [Shard(source=Uploaded(blob=blobs.add(table.write)), rows=table.rows)]
            fields = {
                "kind": kind,
                "datasets": datasets,
                "shards": shards,
                **scoring,
                "batch_size": max(self.job.train.batch_size) if batch_size is None else batch_size,
                "stall_timeout": self.stall_timeout(timeout),
            }
            examples = [blob for shard in shards for blob in shard.blobs()]
            return self._launch(calls.StartInference, blobs, examples, fields)

    def _settings(self) -> dict[str, Any]:
        """What a resumed fit must agree on."""
        settings = self.job.model_dump(mode="json", exclude={"rounds"})
        return settings | {"validation_dataset": self.datasets.get("validation")}

    def _launch(
        self, call: type[Launch], blobs: BlobFolder, examples: list[Blob], fields: dict[str, Any]
    ) -> RunInfo:
        label = "Sending the examples" if examples and self.planning.progress else None
        about = {"name": self.model.name, "model": self.model.identifier, "device": self.device}
        return launch(
            self.planning.service,
            call,
            self.start,
            blobs,
            examples,
            label,
            self.planning.progress,
            **about,
            **fields,
        )

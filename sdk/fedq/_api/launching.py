"""Starting a run from a plan."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

from fedq._api.line import Line
from fedq._api.transfer import files_in, transferring
from fedq_coordinator.blobs import BlobFolder
from fedq_coordinator.service.plans import Start
from fedq_protos.names import Blob
from fedq_protos.service import Launch, RunInfo


def launch(
    line: Line,
    launching: type[Launch],
    start: Start,
    blobs: BlobFolder,
    needed: Iterable[Blob],
    label: str | None,
    **fields: object,
) -> RunInfo:
    """`needed` are the blobs in the folder that the service may lack."""
    plan = blobs.add(partial(Path.write_bytes, data=start.model_dump_json().encode()))
    with transferring(line, label) as moving:
        call = moving.made(launching, start=plan, **fields)
        moving.upload(files_in(blobs.folder, [plan, *needed]))
        return line.call(call, RunInfo)

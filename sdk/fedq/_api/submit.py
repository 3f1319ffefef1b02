"""`fedq submit`: all that `fedq run` does before round one, and then the service takes over."""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fedq._api.data import SCRATCH
from fedq._api.job import as_written
from fedq._api.launching import launch
from fedq._api.planning import RemotePlanning
from fedq._api.service_client import ServiceClient
from fedq._models.borrowing import keeping_random_state
from fedq._planning.changes import sources
from fedq._planning.checks import require_installed
from fedq._planning.planner import planner_of
from fedq._toml import job_name, read_tables, validated
from fedq_common.errors import InvalidInput
from fedq_common.files import scratch_folder
from fedq_coordinator.admission.rules import Facts, limited_sites, problems_of, refuse
from fedq_coordinator.service.plans import Start
from fedq_coordinator.state.blobs import BlobFolder
from fedq_protos.job import Job
from fedq_protos.service import Hello, RunInfo, StartTraining, Welcome


def submit_from_python(
    service: ServiceClient,
    given: Mapping[str, Any] | str | os.PathLike[str],
    name: str | None,
    import_path: Sequence[str] | None,
    *,
    progress: bool,
) -> RunInfo:
    """It leaves the caller's settings as they were. `import_path` is an embedded service's."""
    file = Path("job.toml" if isinstance(given, Mapping) else given)
    tables = as_written(given) if isinstance(given, Mapping) else read_tables(file, "job")
    job, folder = validated(Job, tables, file), file.absolute().parent
    named = [job.model.factory, job.data.factory, *job.functions.values()]
    tops = (each.partition(":")[0].partition(".")[0] for each in named if each)
    is_beside = any((folder / top).is_dir() or (folder / f"{top}.py").exists() for top in tops)
    if is_beside and import_path is not None and str(folder) not in import_path:
        raise InvalidInput(
            f"the workers of this connection cannot import from {folder}; "
            "add it to sys.path before fedq.connect()"
        )
    with ExitStack() as undo:
        undo.enter_context(keeping_random_state())
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(sys.path.__setitem__, slice(None), list(sys.path))
        return submit_job(service, job, file, name, progress=progress)


def submit_job(
    service: ServiceClient, job: Job, file: Path, name: str | None, *, progress: bool
) -> RunInfo:
    welcome, folder = service.call(Hello(), Welcome), file.absolute().parent
    sys.path[:0] = [str(folder), str(Path.cwd())]
    torch.set_num_threads(job.train.threads)  # Initialisers round differently on more.
    require_installed(job)
    hashes = sources(job)
    with planner_of(job) as planner, scratch_folder(SCRATCH) as scratch:
        answers = RemotePlanning(service, welcome.pool_trusts, True).answers(planner, job)
        prepared = planner.plan(answers, is_final=True)
        plan, head = prepared.save(blobs := BlobFolder(scratch / "blobs"), hashes, folder)
        # A service of the first release would leave this to each site, after others had spent.
        limited = limited_sites(job.data.dataset or "", answers, trains=True)
        refuse(problems_of(replace(Facts.of(plan), limited=limited)))
        return launch(
            service,
            StartTraining,
            Start(plan=plan, head=head),
            blobs,
            plan.blobs() | head.blobs(),
            "Sending the job" if progress else None,
            progress=True,
            name=name or job_name(file),
        )

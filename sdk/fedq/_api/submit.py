"""`fedq submit`: all that `fedq run` does before round one, and then the service takes over."""

import sys
from contextlib import closing
from pathlib import Path

import torch

from fedq._api.data import SCRATCH
from fedq._api.launching import launch
from fedq._api.service_client import ServiceClient
from fedq._api.surveys import UNNAMED_RUN, ask_sites
from fedq._planning.changes import sources
from fedq._planning.draft import Draft, check_strategy
from fedq_common.files import scratch_folder
from fedq_coordinator.service.plans import Start
from fedq_coordinator.state.blobs import BlobFolder
from fedq_protos.job import Job
from fedq_protos.service import Hello, RunInfo, StartTraining, Welcome


def submit_job(
    service: ServiceClient, job: Job, file: Path, name: str | None, *, progress: bool
) -> RunInfo:
    welcome, folder = service.call(Hello(), Welcome), file.absolute().parent
    sys.path[:0] = [str(folder), str(Path.cwd())]
    torch.set_num_threads(job.train.threads)  # Initialisers round differently on more.
    check_strategy(job)
    hashes = sources(job)
    with closing(Draft(job)) as draft, scratch_folder(SCRATCH) as scratch:
        question = draft.question(UNNAMED_RUN, pool_trusts=welcome.pool_trusts)
        prepared = draft.settle(ask_sites(service, job.data, question) if question else {})
        plan, head = prepared.save(blobs := BlobFolder(scratch / "blobs"), hashes)
        return launch(
            service,
            StartTraining,
            Start(plan=plan, head=head),
            blobs,
            plan.blobs() | head.blobs(),
            "Sending the job" if progress else None,
            name=name or (folder.name if file.stem == "job" else file.stem),
        )

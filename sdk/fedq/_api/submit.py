"""`fedq submit`: all that `fedq run` does before round one, and then the service takes over."""

import sys
from dataclasses import replace
from pathlib import Path

import torch

from fedq._api.data import SCRATCH
from fedq._api.launching import launch
from fedq._api.planning import RemotePlanning
from fedq._api.service_client import ServiceClient
from fedq._planning.changes import sources
from fedq._planning.planner import planner_of, require_installed
from fedq_common.files import scratch_folder
from fedq_coordinator.admission.rules import Facts, limited_sites, problems_of, refuse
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
    require_installed(job)
    hashes = sources(job)
    with planner_of(job) as planner, scratch_folder(SCRATCH) as scratch:
        answers = RemotePlanning(service, welcome.pool_trusts, True).answers(planner, job)
        prepared = planner.plan(answers, is_final=True)
        plan, head = prepared.save(blobs := BlobFolder(scratch / "blobs"), hashes)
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
            name=name or (folder.name if file.stem == "job" else file.stem),
        )

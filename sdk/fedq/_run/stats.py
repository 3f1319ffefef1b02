"""`fedq stats`: what a job's holders have, before there is any model."""

import json
import sys
from pathlib import Path
from typing import Any

from fedq._planning.data import client_names
from fedq._planning.describing import statistics_in, statistics_question
from fedq._run.job_file import JobData
from fedq._run.local_cluster import ClusterSettings, assemble
from fedq._run.tables import print_table
from fedq._toml import job_name
from fedq_common.concurrency import in_thread
from fedq_common.data.description import description_of
from fedq_common.data.layout import require_dropped
from fedq_common.data.splits import open_splits, with_gaps_allowed
from fedq_common.errors import InvalidInput
from fedq_common.files import replacing, scratch_folder
from fedq_coordinator.admission import survey
from fedq_coordinator.dispatch.dispatcher import Dispatcher, inbox_of
from fedq_coordinator.dispatch.leases import Timeouts
from fedq_coordinator.dispatch.waiting import require_all
from fedq_coordinator.state.store import new_run_id
from fedq_coordinator.status.statistics_page import largest, mean_and_deviation, statistics_page
from fedq_protos.statistics import Statistics

_LEVELS_SHOWN = 3


async def show_statistics(
    job: JobData, job_file: Path, page: Path, settings: ClusterSettings, *, as_json: bool
) -> None:
    folder = job_file.absolute().parent
    sys.path[:0] = [str(folder), str(Path.cwd())]
    if job.data.sites:
        holders = await _from_sites(job, folder, settings)
    elif job.secure_aggregation:
        raise InvalidInput("secure_aggregation is for private sites, but this job's data is here")
    elif settings.broker or settings.site_files:
        raise InvalidInput("--broker and --site are for private sites, but this job's data is here")
    else:
        holders = await in_thread(_from_files, job)
    try:
        page.parent.mkdir(parents=True, exist_ok=True)
        with replacing(page) as draft:
            name = job_name(job_file)
            draft.write_bytes(statistics_page(name, holders))
    except OSError as error:
        raise InvalidInput(f"cannot write {page}: {error.strerror}") from None
    described = description_of(holders)
    if as_json:
        print(json.dumps(described))
    else:
        _print({name: described["holders"][name] for name in largest(holders)}, described["pooled"])
    print(f"The plots are in {page}", file=sys.stderr if as_json else sys.stdout)


def _from_files(job: JobData) -> dict[str, Statistics]:
    with scratch_folder("fedq-data-") as scratch:
        splits = open_splits(
            job.data, with_gaps_allowed(job.data, job.data.reading), job.seed, scratch
        )
        require_dropped(splits.layout, splits.reading)
        return dict(zip(client_names(splits), splits.statistics(in_full=True), strict=True))


async def _from_sites(
    job: JobData, folder: Path, settings: ClusterSettings
) -> dict[str, Statistics]:
    if job.privacy:
        raise InvalidInput("sites' statistics have no noise, so [privacy] would not cover them")
    sites, run, holders = job.data.sites, new_run_id(), dict[str, Statistics]()
    questions = dict.fromkeys(
        sites, statistics_question(run, job.data, job.seed, job.secure_aggregation)
    )
    await settings.check(sites, resuming=False)
    async with assemble(settings, sites, run, folder) as cluster:
        with scratch_folder("fedq-survey-") as scratch:
            dispatcher = Dispatcher(
                cluster.transport, inbox_of(run, scratch), sites, scratch, Timeouts()
            )

            async def ask() -> None:
                answers = await survey.ask_sites(dispatcher, questions, job.round.deadline)
                require_all(sites, answers, job.round.deadline)
                holders.update(
                    statistics_in(
                        {site: answers[site] for site in sites}, job.data, job.secure_aggregation
                    )
                )

            await cluster.support(ask)
    return holders


def _print(holders: dict[str, Any], pooled: dict[str, Any]) -> None:
    shown = [*holders.values(), pooled]
    rows = [["rows", *(f"{its['rows']:,}" for its in shown)]]
    for part in ("labels", "columns"):
        for name in pooled[part]:
            rows.append([name, *(_cell(its[part].get(name), its["rows"]) for its in shown)])
    print_table(["", *holders, "all"], rows)


def _cell(column: dict[str, Any] | None, rows: int) -> str:
    if not (column and rows):
        return "withheld" if rows else ""
    lines = [] if column["mean"] is None else [mean_and_deviation(column["mean"], column["std"])]
    counts = column.get("counts", {})
    common = sorted(counts, key=lambda level: -counts[level])[:_LEVELS_SHOWN]
    lines += [f"{level or 'missing':.20}: {counts[level] / rows:.0%}" for level in common]
    lines += [f"{column['missing']:.1%} missing"] if column["missing"] else []
    return "\n".join(lines) or "withheld"

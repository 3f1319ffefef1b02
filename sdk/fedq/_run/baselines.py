"""`fedq baselines`: a job as it is, for each holder alone, and with all its data in one place."""

import json
import shutil
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path

from fedq._run.command import run_job
from fedq._run.local_cluster import ClusterSettings, assemble
from fedq._run.tables import print_table
from fedq_common.concurrency import in_thread
from fedq_common.data.arrays import chunks, spilled
from fedq_common.data.table import Table, open_table
from fedq_common.errors import FedqError, InvalidInput, RunFailed
from fedq_common.files import replacing
from fedq_common.transport.memory import MemoryTransport
from fedq_coordinator.admission.rules import Facts, problems_of, refuse
from fedq_coordinator.engine import Engine
from fedq_coordinator.rounds import early_stopping
from fedq_coordinator.state.blobs import BlobFolder
from fedq_coordinator.state.outputs import read_history
from fedq_coordinator.state.plan import MISSING_SITES, Plan, Record
from fedq_coordinator.state.store import DATABASE, StoredRun, new_run_id, open_store
from fedq_coordinator.status.baselines_page import FEDERATED, POOLED, Comparison, baselines_page
from fedq_coordinator.status.figures import figure
from fedq_protos.job import Job
from fedq_protos.metrics import METRICS
from fedq_protos.names import POOL
from fedq_protos.shards import Shard, Uploaded

MAX_HOLDERS = 64


async def run_baselines(
    job: Job, job_file: Path, out: Path, settings: ClusterSettings, *, as_json: bool
) -> None:
    """Each model is a run in a folder of its own, so the same command again resumes them all."""
    if job.privacy:
        raise InvalidInput("each baseline would spend privacy again; remove [privacy]")
    if job.secure_aggregation:
        raise InvalidInput("a baseline is one site's own model, which secure_aggregation hides")
    folders = {FEDERATED: out / "federated"}

    def set_up(run: StoredRun) -> None:
        if late := run.plan.late:
            raise RunFailed(f"the baselines need every site, but {', '.join(late.sites)} is away")
        # Only before the first round are the initial weights there to be copied.
        for name, folder, clients in _baselines(run.plan, out):
            folders[name] = folder
            if not run.head.round:
                _create(run, folder, clients)

    with redirect_stdout(sys.stderr):
        await run_job(job, job_file, folders[FEDERATED], settings, when_planned=set_up)
    if missing := read_history(folders[FEDERATED])[-1].get(MISSING_SITES):
        raise RunFailed(
            f"the baselines need every site's scores, but the last round lacks {missing}"
        )
    for name, folder in list(folders.items())[1:]:
        print(f"Training the baseline: {name}", file=sys.stderr)
        try:
            await _train(folder, job.rounds, settings, job_file.absolute().parent)
        except FedqError as error:
            error.args = (f"the baseline {name!r}: {error}",)
            raise
    _report(job, {name: read_history(each)[-1] for name, each in folders.items()}, out, as_json)


def _baselines(plan: Plan, out: Path) -> Iterator[tuple[str, Path, list[str] | None]]:
    """Each one's name, folder and clients. None stands for all their examples together."""
    holders: dict[str, list[str]] = {}
    for client, shard in plan.clients.items():
        if shard.rows:
            holders.setdefault(client if shard.site == POOL else shard.site, []).append(client)
    refuse(map(InvalidInput, _objections(plan, len(holders))))
    for holder, clients in holders.items():
        yield f"{holder} alone", out / f"alone-{holder}", clients
    if all(isinstance(shard.source, Uploaded) for shard in plan.clients.values()):
        yield POOLED, out / "pooled", None


def _objections(plan: Plan, holders: int) -> Iterator[str]:
    if "test" not in plan.held_out:
        yield "baselines are compared on test data; give `test` or holdout.test"
    if plan.blueprint.differs_by_client:
        yield "a model that differs by client cannot be scored on the others' data"
    if plan.blueprint.is_flower:
        yield "Flower clients score only themselves, so they have no baselines"
    if not 1 < holders <= MAX_HOLDERS:
        yield f"baselines are for 2 to {MAX_HOLDERS} holders, not {holders}"


def _create(run: StoredRun, folder: Path, clients: list[str] | None) -> None:
    if (folder / "state" / DATABASE).exists():
        with open_store(folder / "state") as store:
            if (earlier := store.find_run()) and earlier.head.round:
                raise InvalidInput(f"{folder} holds a run already; move it or choose another --out")
        shutil.rmtree(folder / "state")
    with open_store(folder / "state") as store:
        plan = _only(run.plan, clients) if clients else _joined(run, store.blobs)
        refuse(problems_of(Facts.of(plan)))
        for blob in (plan.blobs() & run.plan.blobs()) | run.head.blobs():
            store.blobs.adopt(blob, run.blobs.path(blob))
        store.create_run(new_run_id(), plan, run.head)


def _only(plan: Plan, clients: list[str], steps_times: int = 1) -> Plan:
    """It keeps all the held-out data, and prepares tables as the federation does."""
    job, train = plan.job, plan.job.train
    sizes = [plan.batch_size(client) for client in clients]
    changes = {
        "data": job.data.model_copy(update={"train": job.data.train[:1], "clients": len(clients)}),
        "train": train.model_copy(
            update={"batch_size": sizes, "steps": train.steps and train.steps * steps_times}
        ),
        "round": job.round.model_copy(update={"fraction": 1.0, "min_clients": None}),
    }
    kept = {client: plan.clients[client] for client in clients}
    return plan.model_copy(update={"job": job.model_copy(update=changes), "clients": kept})


def _joined(run: StoredRun, into: BlobFolder) -> Plan:
    """One client with every example, which takes as many steps as all do together."""
    shards = [each for each in run.plan.clients.values() if each.rows]
    tables = [open_table(run.blobs.path(each.blobs()[0])) for each in shards]
    columns = {}
    for name in tables[0].columns:
        arrays = [table.columns[name] for table in tables]
        if len({each.shape[1:] for each in arrays}) > 1:
            raise InvalidInput("the clients' examples differ in shape, so they cannot be joined")
        columns[name] = spilled(
            (each[part] for each in arrays for part in chunks(each)), into.folder
        )
    blob = into.add(Table("all examples", columns, structure=tables[0].structure).write)
    first = next(iter(run.plan.clients))
    whole = Shard(source=Uploaded(blob=blob), rows=sum(each.rows for each in shards))
    plan = _only(run.plan, [first], run.plan.job.clients_per_round)
    return plan.model_copy(update={"clients": {first: whole}})


async def _train(folder: Path, rounds: int, settings: ClusterSettings, modules: Path) -> None:
    with open_store(folder / "state") as store:
        if not (run := store.find_run()):
            raise InvalidInput(f"{folder} has lost its run; start afresh with another --out")
        await in_thread(run.verify)
        if run.plan.job.rounds != rounds:
            job = run.plan.job.model_copy(update={"rounds": rounds})
            await in_thread(run.amend, run.plan.model_copy(update={"job": job}), {})
        if early_stopping.is_finished(run):
            await Engine(
                run, await settings.lasting_transport() or MemoryTransport(), folder
            ).execute()
            return
        async with assemble(settings, run.plan.sites, run.id, modules) as cluster:
            await cluster.support(Engine(run, cluster.transport, folder).execute)


def _report(job: Job, records: dict[str, Record], out: Path, as_json: bool) -> None:
    scored = [
        k for k, v in records[FEDERATED].items() if k.startswith("test_") and isinstance(v, float)
    ]
    listed = [f"test_{each.key}" for each in job.evaluate.metrics]
    preferred = (key for key in (*listed, "test_accuracy", *scored) if key in scored)
    metric = next(preferred, "test_loss")
    comparison = Comparison(metric, METRICS.get(metric.removeprefix("test_")), records)
    with replacing(page := out / "baselines.html") as draft:
        draft.write_bytes(baselines_page(out.resolve().name, comparison))
    if as_json:
        print(json.dumps({"metric": metric, "models": records}))
        return
    scores = comparison.scores()
    rows = ([name, *(figure(its[name], metric) for its in scores.values())] for name in records)
    print_table([metric.replace("_", " "), *scores], rows)
    print(comparison.verdict(), f"The plot is in {page}")

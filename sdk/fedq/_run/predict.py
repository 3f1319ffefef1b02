"""`fedq predict`: a run's model applied to private data, with the results left at each site."""

from collections.abc import Iterator
from pathlib import Path

from fedq._planning.planner import profiles_in
from fedq._run.local_cluster import ClusterSettings, assemble
from fedq_common.concurrency import in_thread
from fedq_common.data.splits import common_scale
from fedq_common.errors import InvalidInput
from fedq_common.transport.interface import Transport
from fedq_coordinator.admission import survey
from fedq_coordinator.admission.site_shards import site_shards
from fedq_coordinator.dispatch.dispatcher import Dispatcher, inbox_of
from fedq_coordinator.dispatch.leases import Timeouts
from fedq_coordinator.dispatch.one_off import perform_all
from fedq_coordinator.dispatch.waiting import require_all
from fedq_coordinator.rounds import tasks
from fedq_coordinator.state.store import DATABASE, StoredRun, open_store
from fedq_protos.job import DataSettings
from fedq_protos.reports import PredictOutcome
from fedq_protos.settings import unknown
from fedq_protos.surveys import Profile
from fedq_protos.tasks import Predict, Task


async def predict_at_sites(
    out: Path, dataset: str | None, split: str | None, only: list[str], settings: ClusterSettings
) -> None:
    if not (out / "state" / DATABASE).is_file():
        raise InvalidInput(f"{out} is not the --out of `fedq run`")
    with open_store(out / "state") as store:
        run = store.find_run()
        if run is None or not run.head.round or not run.plan.job.data.sites:
            raise InvalidInput(f"{out} holds no round that was trained on private sites")
        if run.plan.blueprint.is_flower:
            raise InvalidInput("a Flower client has no way to predict")
        await in_thread(run.verify)
        data = run.plan.job.data
        data = data.model_copy(
            update={"dataset": dataset or data.dataset, "sites": sorted(set(only)) or data.sites}
        )
        for site in set(data.sites) - set(run.plan.sites):
            raise InvalidInput(f"--at: {unknown('site', site, run.plan.sites)}")
        await settings.check(data.sites, resuming=False)
        async with assemble(settings, data.sites, run.id, out) as cluster:
            await cluster.support(lambda: _predict(run, data, split, cluster.transport))


async def _predict(
    run: StoredRun, data: DataSettings, split: str | None, transport: Transport
) -> None:
    def dispatcher() -> Dispatcher:
        inbox = inbox_of(f"{run.id}-predict", run.folder)
        return Dispatcher(transport, inbox, data.sites, run.folder, Timeouts())

    question = survey.question(run.id, run.plan.job, data.dataset, [])
    question = question.model_copy(update={"layout": run.plan.layout})
    deadline = run.plan.job.round.deadline
    answers = await survey.ask_sites(dispatcher(), dict.fromkeys(data.sites, question), deadline)
    require_all(data.sites, answers, deadline)
    predicting = dispatcher()
    work = [
        task
        for site, profile in profiles_in(answers).items()
        for task in _tasks(run, predicting.inbox, site, data, profile, split)
    ]
    for task, result in (done_in_time := await perform_all(predicting, work, deadline)):
        await in_thread(predicting.spool.discard, result)
        if not isinstance(done := result.outcome, PredictOutcome):
            raise InvalidInput(f"site {task.site} returned no predictions")
        print(
            f"site {task.site}: {done.rows} predictions are in its state store, as {done.kept_as}"
        )
    require_all([task.site for task in work], [task.site for task, _ in done_in_time], deadline)


def _tasks(
    run: StoredRun, inbox: str, site: str, data: DataSettings, profile: Profile, split: str | None
) -> Iterator[Task]:
    split = split or ("predict" if "predict" in profile.rows else "test")
    if not any(profile.rows.get(split, [])):
        raise InvalidInput(
            f"site {site}: the dataset {data.dataset} has no {split} examples; "
            f"--split may be {', '.join(profile.rows)}"
        )
    trained = run.plan.blueprint.casting.divide_by
    common_scale(
        {"the training data": trained, f"{data.dataset} at site {site}": profile.divide_by}
    )
    owners = [client for client, shard in run.plan.clients.items() if shard.site == site]
    if run.plan.blueprint.personal and len(owners) > 1:
        raise InvalidInput(f"site {site} has {len(owners)} clients, each with a model of its own")
    owner = owners[0] if run.plan.blueprint.personal else None
    for shard in site_shards(site, data, profile, split, run.plan.layout):
        if shard.rows:
            yield tasks.inference_task(run, inbox, Predict, shard, owner, label="predict")

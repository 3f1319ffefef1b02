"""Work for sites that belongs to no round: a survey before a run, or predictions after one."""

import hashlib
from collections.abc import Sequence

from fedq_common.concurrency import in_thread, race, task_group
from fedq_common.errors import InvalidInput
from fedq_coordinator.dispatcher import Dispatcher
from fedq_coordinator.watch import say_what_is_awaited
from fedq_protos.canonical import canonical_json
from fedq_protos.forms import RecipeForm
from fedq_protos.job import Job
from fedq_protos.reports import Failed, Result
from fedq_protos.surveys import Survey, Surveyed
from fedq_protos.tasks import Request


async def perform_all(dispatcher: Dispatcher, requests: Sequence[Request]) -> list[Result]:
    """Uploads stay in the dispatcher's spool. The first failure raises InvalidInput."""

    async def perform(request: Request) -> Result:
        result = await dispatcher.perform(request)
        if isinstance(failure := result.outcome, Failed):
            named = failure.reason.startswith(f"site {request.site}")
            raise InvalidInput(f"{'' if named else f'site {request.site}: '}{failure.explained}")
        if not result.uploads():  # Or it would answer the same request on a later day.
            await in_thread(dispatcher.spool.discard, result)
        return result

    async def gather() -> list[Result]:
        async with task_group() as group:
            running = [group.create_task(perform(request)) for request in requests]
        return [each.result() for each in running]

    try:
        watch = say_what_is_awaited(dispatcher, lambda: requests[0].round)
        return await race(gather(), dispatcher.serve(), watch)
    finally:
        await dispatcher.leave()


def question(run: str, job: Job, dataset: str | None, recipes: list[RecipeForm]) -> Survey:
    """Not yet addressed to any site."""
    return Survey(
        id="survey",
        inbox="survey",
        run=run,
        round=0,
        needs=["survey"],
        stall_timeout=job.round.stall_timeout,
        recipes=recipes,
        dataset=dataset,
        reading=job.data.reading,
        seed=job.seed,
    )


async def survey(dispatcher: Dispatcher, question: Survey) -> dict[str, Surveyed]:
    """Put the question to one worker of each of the dispatcher's sites."""

    def addressed(site: str) -> Survey:
        # Named by its content, so that an answer left from an earlier start fits or is dropped.
        content = f"{site} {canonical_json(question, without={'run'})}"
        name = f"survey-0-{hashlib.sha256(content.encode()).hexdigest()[:12]}"
        return question.model_copy(update={"id": name, "inbox": dispatcher.inbox, "site": site})

    sites = list(dispatcher.workers)
    answers = {}
    results = await perform_all(dispatcher, [addressed(site) for site in sites])
    for site, result in zip(sites, results, strict=True):
        if not isinstance(result.outcome, Surveyed):
            raise InvalidInput(f"site {site} gave no answer to the survey")
        answers[site] = result.outcome
    return answers

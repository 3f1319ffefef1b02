"""Asking each site what it allows, and the sizes and types of its data."""

import hashlib

from fedq_common.errors import InvalidInput
from fedq_coordinator.dispatch.dispatcher import Dispatcher
from fedq_coordinator.dispatch.one_off import perform_all
from fedq_protos.canonical import canonical_json
from fedq_protos.forms import RecipeForm
from fedq_protos.job import Job
from fedq_protos.surveys import Survey, SurveyOutcome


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


async def ask_sites(dispatcher: Dispatcher, question: Survey) -> dict[str, SurveyOutcome]:
    """Put the question to one worker of each of the dispatcher's sites."""

    def addressed(site: str) -> Survey:
        # Named by its content, so that an answer left from an earlier start fits or is dropped.
        content = f"{site} {canonical_json(question, without={'run'})}"
        name = f"survey-0-{hashlib.sha256(content.encode()).hexdigest()[:12]}"
        return question.model_copy(update={"id": name, "inbox": dispatcher.inbox, "site": site})

    sites = list(dispatcher.progress.workers)
    answers = {}
    results = await perform_all(dispatcher, [addressed(site) for site in sites])
    for site, result in zip(sites, results, strict=True):
        if not isinstance(result.outcome, SurveyOutcome):
            raise InvalidInput(f"site {site} gave no answer to the survey")
        answers[site] = result.outcome
    return answers

"""Asking each site what it allows, and the sizes and types of its data."""

import hashlib
from collections.abc import Awaitable, Callable, Mapping

from fedq_common.errors import InvalidInput
from fedq_coordinator.admission.secure import with_pooled_statistics
from fedq_coordinator.dispatch.dispatcher import Dispatcher
from fedq_coordinator.dispatch.one_off import perform_each, while_serving
from fedq_protos.abilities import abilities_for
from fedq_protos.canonical import canonical_json
from fedq_protos.forms import RecipeForm
from fedq_protos.job import Job
from fedq_protos.surveys import Survey, SurveyOutcome

# Given each site's question, and the seconds after which to go on without those that are silent.
AskSites = Callable[[Mapping[str, Survey], float | None], Awaitable[dict[str, SurveyOutcome]]]


def question(
    run: str, job: Job, dataset: str | None, recipes: list[RecipeForm], *, uses_dp: bool = False
) -> Survey:
    """Not yet addressed to any site."""
    return Survey(
        id="survey",
        inbox="survey",
        run=run,
        round=0,
        needs=["survey", *["privacy"] * uses_dp, *abilities_for(job)],
        is_private=uses_dp,
        stall_timeout=job.round.stall_timeout,
        recipes=recipes,
        dataset=dataset,
        reading=job.data.reading,
        seed=job.seed,
    )


def addressed(question: Survey, site: str, inbox: str) -> Survey:
    # Named by its content, so that an answer left from an earlier start fits or is dropped.
    content = f"{site} {canonical_json(question, without={'run'})}"
    name = f"survey-0-{hashlib.sha256(content.encode()).hexdigest()[:12]}"
    return question.model_copy(update={"id": name, "inbox": inbox, "site": site})


async def ask_sites(
    dispatcher: Dispatcher, questions: Mapping[str, Survey], deadline: float | None = None
) -> dict[str, SurveyOutcome]:
    """Put each question to one worker of its site."""
    sent = {site: addressed(each, site, dispatcher.inbox) for site, each in questions.items()}

    async def ask() -> dict[str, SurveyOutcome]:
        answers = {}
        for request, result in await perform_each(dispatcher, [*sent.values()], deadline):
            if not isinstance(result.outcome, SurveyOutcome):
                raise InvalidInput(f"site {request.site} gave no answer to the survey")
            answers[request.site] = result.outcome
        return await with_pooled_statistics(dispatcher, sent, answers, deadline)

    return await while_serving(dispatcher, ask())

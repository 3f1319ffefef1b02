"""Asking private sites for their statistics."""

from collections.abc import Mapping

from fedq._planning.planner import profiles_in
from fedq_common.data.layout import agree, require_dropped
from fedq_common.errors import InvalidInput
from fedq_coordinator.admission import survey
from fedq_protos.job import DataSettings, Job, ModelSettings
from fedq_protos.statistics import Statistics
from fedq_protos.surveys import Survey, SurveyOutcome


def statistics_question(run: str, data: DataSettings, seed: int, is_secure: bool) -> Survey:
    job = Job(
        rounds=1,
        seed=seed,
        model=ModelSettings(file="none"),
        data=data,
        secure_aggregation=is_secure,
    )
    question = survey.question(run, job, data.dataset, [])
    return question.model_copy(update={"describes": True, "needs": [*question.needs, "statistics"]})


def statistics_in(
    answers: Mapping[str, SurveyOutcome], data: DataSettings, is_secure: bool
) -> dict[str, Statistics]:
    profiles = profiles_in(answers)
    layouts = {f"site {site}": its.layout for site, its in profiles.items() if its.columns}
    require_dropped(agree(layouts, data.reading), data.reading)
    if found := {site: its.statistics for site, its in profiles.items() if its.statistics}:
        return {"all sites": next(iter(found.values()))} if is_secure else found
    raise InvalidInput("no statistics came from the sites, so the service's fedq is too old")

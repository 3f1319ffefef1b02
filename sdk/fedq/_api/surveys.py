"""Questions to workers, put through the service."""

from fedq._api.bars import notice
from fedq._api.service_client import ServiceClient
from fedq_coordinator.admission import survey
from fedq_protos.job import DataSettings, Job, ModelSettings
from fedq_protos.names import POOL
from fedq_protos.service import Answers, AskSites
from fedq_protos.surveys import Survey, SurveyOutcome

# Surveys come before the service has named the run.
UNNAMED_RUN = "survey"


def ask_sites(
    service: ServiceClient,
    data: DataSettings,
    question: Survey | None = None,
    *,
    progress: bool = True,
    deadline: float | None = None,
) -> dict[str, SurveyOutcome]:
    """Waits for a site without a worker until the deadline, and says so.

    By default it asks for sizes."""
    if question is None:
        job = Job(rounds=1, model=ModelSettings(file=UNNAMED_RUN), data=data)
        question = survey.question(UNNAMED_RUN, job, data.dataset, [])
    with notice(progress) as show:
        call = AskSites(sites=data.sites or [POOL], question=question, deadline=deadline)
        return service.call(call, Answers, show=show).by_site

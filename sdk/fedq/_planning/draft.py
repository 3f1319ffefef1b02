"""A job file's way to a plan: all that can be checked here, and then what its sites answer."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from pydantic import ValidationError

from fedq._models.choice import library_recipes
from fedq._planning.data import DataSummary, from_sites, from_splits
from fedq._planning.model_files import load_weights, model_of
from fedq._planning.prepare import Prepared, check_model, loss_of, prepare
from fedq._planning.signature import ModelSignature, infer_signature, infer_signature_on_a_copy
from fedq._toml import explain
from fedq_common.data.splits import open_splits
from fedq_common.errors import InvalidInput
from fedq_common.files import scratch_folder
from fedq_common.privacy.accounting import require_opacus
from fedq_common.privacy.objections import job_objection, limit_objection
from fedq_common.strategies import objection, strategy_named
from fedq_coordinator.admission import survey
from fedq_protos.job import Job
from fedq_protos.sources import HELD_OUT
from fedq_protos.surveys import Profile, Survey, SurveyOutcome


def check_strategy(job: Job) -> None:
    try:
        strategy = strategy_named(job.strategy)
    except ValidationError as error:
        raise InvalidInput(explain(error, job.strategy.args, within=("strategy",))) from error
    if job.data.population and (reason := objection(strategy, job)):
        raise InvalidInput(f"the strategy {job.strategy.name} does not suit this job: {reason}")
    if job.privacy:
        require_opacus()
        if reason := job_objection(job):
            raise InvalidInput(f"[privacy] does not suit this job: {reason}")


def for_clients(job: Job, count: int) -> Job:
    """The job, checked again now that its population is known."""
    if job.data.population not in (0, count):
        raise InvalidInput(f"data.clients is {job.data.clients}, but the sites have {count}")
    try:
        job = job.for_clients(count)
    except ValidationError as error:
        raise InvalidInput(explain(error, job.model_dump())) from error
    check_strategy(job)
    return job


def profiles_in(answers: Mapping[str, SurveyOutcome]) -> dict[str, Profile]:
    profiles = {site: answer.profile for site, answer in answers.items() if answer.profile}
    for site in answers.keys() - profiles:
        raise InvalidInput(f"site {site} did not describe its dataset")
    return profiles


def check_limits(job: Job, answers: Mapping[str, SurveyOutcome]) -> None:
    """Each site would refuse by itself, but by then another might have spent some of its budget."""
    for site, answer in answers.items():
        if answer.budget and answer.profile:
            is_scored = any(any(answer.profile.rows.get(split, [])) for split in HELD_OUT)
            if reason := limit_objection(job, is_scored=is_scored):
                raise InvalidInput(
                    f"site {site} refuses the dataset {job.data.dataset} to this job: {reason}. "
                    f"It has {answer.budget}"
                )


class Draft:
    def __init__(self, job: Job) -> None:
        if job.data.dataset and not job.data.sites:
            raise InvalidInput("data.dataset needs data.sites, the sites that have it")
        self._job = job
        self._model, self._factory = model_of(job)
        self._inferred: tuple[DataSummary, ModelSignature] | None = None
        with ExitStack() as files:
            if not job.data.sites:
                scratch = files.enter_context(scratch_folder("fedq-data-"))
                splits = open_splits(job.data, job.data.reading, job.seed, scratch)
                self._inferred = self._signature(from_splits(splits))
            self._files = files.pop_all()

    def close(self) -> None:
        """Free the model, and any data that was unpacked."""
        self._files.close()
        vars(self).pop("_model", None)
        self._inferred = None

    def question(self, run: str, *, pool_trusts: bool) -> Survey | None:
        """None if no answer could change the plan."""
        job = self._job
        if not job.data.sites and (pool_trusts or job.model.form):
            return None
        recipes = library_recipes(self._model, self._factory)
        question = survey.question(run, job, job.data.dataset, recipes)
        if job.data.sites and job.privacy:
            private = {"is_private": True, "needs": [*question.needs, "privacy"]}
            return question.model_copy(update=private)
        return question

    def settle(self, answers: Mapping[str, SurveyOutcome]) -> Prepared:
        check_limits(self._job, answers)
        data, signature = self._inferred or self._signature(
            from_sites(self._job.data, profiles_in(answers))
        )
        terms = {site: answer.terms for site, answer in answers.items()}
        return prepare(self._job, self._model, self._factory, data, signature, terms)

    def _signature(self, data: DataSummary) -> tuple[DataSummary, ModelSignature]:
        job = self._job = for_clients(self._job, len(data.clients))
        find = infer_signature_on_a_copy if job.privacy else infer_signature
        signature = find(self._model, data, loss_of(job), job.model.output)
        if job.model.weights:
            load_weights(self._model, Path(job.model.weights))
        check_model(job, self._model, data, signature)  # Now, and not after a wait for workers.
        return data, signature

"""The one way from a job to a plan, for `fedq run`, `fedq submit` and the Python API.

It first checks all that it can by itself, then has a question for the sites, and plans with their
answers. Whether the plan may run is for admission to say.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError
from torch import nn

from fedq._models.arithmetic import check_arithmetic
from fedq._models.choice import PackedModel, choose_form, library_recipes
from fedq._planning.data import DataSummary, from_sites, from_splits
from fedq._planning.model_files import load_weights, model_of
from fedq._planning.personal_layers import personal_names
from fedq._planning.prepared import PreparedPlan, loss_of
from fedq._planning.rehearsal.rehearsal import Findings, Rehearsal
from fedq._planning.signature import ModelSignature, infer_signature
from fedq._toml import explain
from fedq_common.data.splits import open_splits
from fedq_common.errors import InvalidInput
from fedq_common.files import scratch_folder
from fedq_common.forms.policy import refusal
from fedq_common.models import Parts, parts_of
from fedq_common.privacy.accounting import require_opacus
from fedq_common.shared_memory import sharing_groups
from fedq_common.strategies import strategy_named
from fedq_coordinator.admission import survey
from fedq_coordinator.admission.rules import Facts, Problems, limited_sites, problems_of, refuse
from fedq_protos.forms import PolicyReport, RecipeForm
from fedq_protos.job import LOSSES, Job
from fedq_protos.names import POOL
from fedq_protos.service import ModelPackage
from fedq_protos.surveys import Profile, Survey, SurveyOutcome
from fedq_worker.site.policy import unlisted


class ModelSource(NamedTuple):
    module: nn.Module
    factory: RecipeForm | None = None
    # If the module was rebuilt from a stored graph. That cannot be traced again.
    graph: ModelPackage | None = None


class _Examined(NamedTuple):
    data: DataSummary
    signature: ModelSignature
    personal: set[str]


class Planner:
    """Holds the model and what is known of the data. It writes nothing."""

    def __init__(self, job: Job, model: ModelSource, data: DataSummary | None) -> None:
        """`data` is None where private sites have it."""
        self._job, self._model = job, model
        self._examined = self._examine(data) if data else None
        if not data:
            refuse(problems_of(Facts(job, model=model.module)))

    def question(self, run: str, *, pool_trusts: bool) -> Survey | None:
        """None if no answer could change the plan."""
        job, model = self._job, self._model
        if not job.data.sites and (pool_trusts or job.model.form):
            return None
        recipes = library_recipes(model.module, model.factory)
        dataset = job.data.dataset if job.data.sites else None
        return survey.question(run, job, dataset, recipes, uses_dp=bool(dataset and job.privacy))

    def plan(self, answers: Mapping[str, SurveyOutcome], *, is_final: bool) -> PreparedPlan:
        """`is_final` is False for a learner, each of whose fits may yet ask for privacy."""
        if is_final and not self._job.privacy:  # Or else admission asks again, with the costs.
            limited = limited_sites(self._job.data.dataset or "", answers, trains=True)
            refuse(problems_of(Facts(self._job, limited=limited)))
        data, signature, personal = self._examined or self._examine(
            from_sites(self._job.data, profiles_in(answers))
        )
        job, module = self._job, self._model.module
        on_original = Rehearsal(module, None, data, signature, personal, loss_of(job))
        rehearsal, findings = on_original, Findings()

        def rehearse(packed: PackedModel) -> None:
            nonlocal rehearsal, findings
            refuse(problems_of(Facts(job, form=packed.form)))
            rehearsal = on_original if self._model.graph else replace(on_original, packed=packed)
            try:
                findings = rehearsal.run_or_blame_form(job)
            except InvalidInput:
                if is_final:  # A learner may only be tested, or be fitted with other batches.
                    raise

        policies = {site: its.terms for site, its in answers.items()}
        packed = self._packed(signature, policies, rehearse)
        if is_final:
            findings.warn()
        return PreparedPlan(job, packed, rehearsal, findings)

    def _examine(self, data: DataSummary) -> _Examined:
        job = self._job = _for_clients(self._job, len(data.clients))
        module, graph = self._model.module, self._model.graph
        known, is_private = graph.casting if graph else None, bool(job.privacy)
        signature = infer_signature(
            module, data, loss_of(job), job.model.output, known, is_private=is_private
        )
        if job.model.weights:
            load_weights(module, Path(job.model.weights))
        facts = Facts(
            job,
            model=module,
            held_out=data.held_out,
            has_accuracy=signature.has_accuracy,
            has_class_names=bool(data.layout.classes),
        )
        parts = parts_of(module)
        refuse([*problems_of(facts), *_weights_problems(job, parts)])
        check_arithmetic(module, signature.example, job.train.arithmetic)
        personal = personal_names(job.personal, module, parts) if job.personal else set()
        return _Examined(data, signature, personal)

    def _packed(
        self,
        signature: ModelSignature,
        policies: Mapping[str, PolicyReport],
        rehearse: Callable[[PackedModel], None],
    ) -> PackedModel:
        """`policies` has that of each site whose workers do not simply trust the job."""
        job, (module, factory, graph) = self._job, self._model
        refuse(self._policy_problems(policies))
        if graph:
            rehearse(packed := PackedModel(graph.form, {}))
            return packed
        return choose_form(
            module,
            signature.example,
            factory=factory,
            sites=policies,
            seed=job.seed,
            only=job.model.form,
            arithmetic=job.train.arithmetic,
            rehearse=rehearse,
        )

    def _policy_problems(self, policies: Mapping[str, PolicyReport]) -> Problems:
        loss, form, graph = self._job.train.loss, self._job.model.form, self._model.graph
        if graph and form not in (None, "graph"):
            yield InvalidInput(f"the model is stored as a graph, and cannot go as {form}")
        for site, its in policies.items():
            # The pool's workers may differ, so there a task looks for one that allows it.
            if site != POOL and loss not in LOSSES and (reason := unlisted(loss, its.allow)):
                yield InvalidInput(f"site {site} refuses the job: {reason}")
            if graph and (reason := refusal(graph.form, its)):
                yield InvalidInput(f"site {site} refuses the model's graph: {reason}")


@contextmanager
def planner_of(job: Job) -> Iterator[Planner]:
    """For a job that names its model and data itself. Unpacked data lasts until the block ends."""
    if job.data.dataset and not job.data.sites:
        raise InvalidInput("data.dataset needs data.sites, the sites that have it")
    model = ModelSource(*model_of(job))
    with scratch_folder("fedq-data-") as scratch:
        splits = (
            None if job.data.sites else open_splits(job.data, job.data.reading, job.seed, scratch)
        )
        yield Planner(job, model, from_splits(splits) if splits else None)


def require_installed(job: Job) -> None:
    """That the job's strategy is here and takes its parameters, and Opacus if that is needed."""
    try:
        strategy_named(job.strategy)
    except ValidationError as error:
        raise InvalidInput(explain(error, job.strategy.args, within=("strategy",))) from error
    if job.privacy:
        require_opacus()


def _weights_problems(job: Job, parts: Parts) -> Problems:
    if not parts.parameters:
        model = job.model.factory or "the model"
        yield InvalidInput(f"{model} has nothing to train: no parameter requires a gradient")
    if strategy_named(job.strategy).uploads == "gradients":
        names = {each: name for name, each in parts.parameters.items()}
        for first, second, *_ in sharing_groups(names):
            yield InvalidInput(
                f"{names[first]} and {names[second]} share their memory, but {job.strategy.name} "
                "sends only gradients and would step each alone; tie them by assigning one "
                "parameter to both layers, or choose another strategy"
            )
    for name, value in (parts.parameters | parts.frozen).items():
        if not value.isfinite().all():
            yield InvalidInput(f"the initial tensor {name!r} holds NaN or infinity")
            return


def _for_clients(job: Job, count: int) -> Job:
    """The job, checked again now that its population is known."""
    if job.data.population not in (0, count):
        raise InvalidInput(f"data.clients is {job.data.clients}, but the sites have {count}")
    try:
        return job.for_clients(count)
    except ValidationError as error:
        raise InvalidInput(explain(error, job.model_dump())) from error


def profiles_in(answers: Mapping[str, SurveyOutcome]) -> dict[str, Profile]:
    profiles = {site: answer.profile for site, answer in answers.items() if answer.profile}
    for site in answers.keys() - profiles:
        raise InvalidInput(f"site {site} did not describe its dataset")
    return profiles

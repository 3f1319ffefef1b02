"""The one way from a job to a plan, for `fedq run`, `fedq submit` and the Python API.

It first checks all that it can by itself, then has a question for the sites, and plans with their
answers. Whether the plan may run is for admission to say.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torch import nn

from fedq._models.arithmetic import check_arithmetic
from fedq._models.choice import PackedModel, choose_form, library_recipes
from fedq._planning.blueprint import draft_blueprint
from fedq._planning.checks import (
    for_clients,
    group_problems,
    policy_problems,
    warn_of_unscaled,
    weights_problems,
)
from fedq._planning.data import DataSummary, from_sites, from_splits
from fedq._planning.flower import FlowerPlanner
from fedq._planning.model_files import load_weights, model_of
from fedq._planning.own_code import fit_of, has_own_code, own_code_of, with_scoring
from fedq._planning.personal_layers import personal_names
from fedq._planning.prepared import PreparedPlan
from fedq._planning.pretrained import (
    check_text,
    classes_of,
    name_classes,
    pretrained_model,
    tokenizer_of,
)
from fedq._planning.rehearsal.rehearsal import Findings, Rehearsal
from fedq._planning.signature import ModelSignature, infer_signature
from fedq_common.data.splits import open_splits
from fedq_common.data.tokenizers import Tokenizer
from fedq_common.errors import InvalidInput
from fedq_common.files import scratch_folder
from fedq_common.forms.policy import refusal
from fedq_common.layer_names import freeze
from fedq_common.models import parts_of
from fedq_coordinator.admission import survey
from fedq_coordinator.admission.joining import require_start_without
from fedq_coordinator.admission.rules import Facts, Problems, limited_sites, problems_of, refuse
from fedq_coordinator.admission.secure import secure_plan, site_problems
from fedq_coordinator.dispatch.waiting import require_all, silent_sites
from fedq_coordinator.state.plan import LateSites
from fedq_protos.forms import PolicyReport, RecipeForm
from fedq_protos.job import Job
from fedq_protos.metrics import EvaluateSettings
from fedq_protos.names import POOL
from fedq_protos.service import ModelPackage
from fedq_protos.surveys import Profile, Survey, SurveyOutcome


class ModelSource(NamedTuple):
    module: nn.Module
    factory: RecipeForm | None = None
    # If the module was rebuilt from a stored graph. That cannot be traced again.
    graph: ModelPackage | None = None


class Planner:
    """Holds the model and what is known of the data. It writes nothing."""

    def __init__(
        self,
        job: Job,
        model: ModelSource,
        data: DataSummary | None,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        """`data` is None where private sites have it."""
        self._job, self._model, self._tokenizer = job, model, tokenizer
        self._question: Survey | None = None
        self._examined = self._examine(data) if data else None
        if not data:
            refuse(problems_of(Facts(job, model=model.module)))

    def question(self, run: str, *, pool_trusts: bool) -> Survey | None:
        """None if no answer could change the plan."""
        job, model = self._job, self._model
        if not job.data.sites and (pool_trusts or job.model.form):
            return None
        recipes = library_recipes(model.module, model.factory, job.model.freeze)
        dataset = job.data.dataset if job.data.sites else None
        uses_dp = bool(dataset and job.privacy)
        self._question = survey.question(run, job, dataset, recipes, uses_dp=uses_dp)
        return self._question

    def _late_sites(self, answers: Mapping[str, SurveyOutcome], is_final: bool) -> LateSites | None:
        """A learner's epochs follow its largest client, so it needs every site."""
        job, asked = self._job, (self._job.data.sites or [POOL]) if self._question else []
        if not (self._question and (absent := [site for site in asked if site not in answers])):
            return None
        filled = [each for each in profiles_in(answers).values() if each.columns]
        if not (is_final and filled):
            require_all(asked, answers, job.round.deadline)
        clients = sum(len(each.rows.get("train", [])) for each in profiles_in(answers).values())
        require_start_without(job, absent, clients)
        warnings.warn(
            f"{silent_sites(absent, job.round.deadline)}; starting without it", stacklevel=1
        )
        like = filled[0].model_copy(update={"statistics": None})
        return LateSites(sites=absent, question=self._question, like=like)

    def plan(self, answers: Mapping[str, SurveyOutcome], *, is_final: bool) -> PreparedPlan:
        """`is_final` is False for a learner, each of whose fits may yet ask for privacy."""
        late = self._late_sites(answers, is_final)
        refuse(site_problems(answers, is_secure=self._job.secure_aggregation))
        if is_final and not self._job.privacy:  # Or else admission asks again, with the costs.
            limited = limited_sites(self._job.data.dataset or "", answers, trains=True)
            refuse(problems_of(Facts(self._job, limited=limited)))
        on_original = self._examined or self._examine(
            from_sites(self._job.data, profiles_in(answers))
        )
        job = self._job
        if is_final and not on_original.summary.held_out and job.evaluate != EvaluateSettings():
            raise InvalidInput("[evaluate] needs test or validation data to score")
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
        packed = self._packed(on_original.signature, policies, rehearse)
        if is_final:
            findings.warn()
        return PreparedPlan(
            job, packed, rehearsal, findings, self._tokenizer, late, secure_plan(job, answers)
        )

    def _examine(self, data: DataSummary) -> Rehearsal:
        job = self._job = for_clients(self._job, len(data.clients))
        module, graph = self._model.module, self._model.graph
        self._tokenizer = self._tokenizer or tokenizer_of(job, module, is_needed=data.is_text)
        if self._tokenizer and data.is_text:
            check_text(job, module, self._tokenizer, data)
        if job.model.pretrained:
            name_classes(module, data.layout.classes)
        infer = partial(
            infer_signature,
            module,
            data,
            known=graph.casting if graph else None,
            is_private=bool(job.privacy),
        )
        signature, misfit = fit_of(job, module, data, infer)
        warn_of_unscaled(module, data, signature.casting)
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
        refuse([*problems_of(facts), *weights_problems(job, parts), *group_problems(job, parts)])
        check_arithmetic(module, signature.example, job.train.arithmetic)
        personal = personal_names(job.personal, module, parts) if job.personal else set()
        blueprint = draft_blueprint(job, module, signature)
        rehearsal = Rehearsal(module, None, data, signature, personal, blueprint)
        if not has_own_code(job):
            return rehearsal
        own = own_code_of(job, module, data, signature.casting)
        blueprint = blueprint.model_copy(update={"own": own})
        return with_scoring(job, replace(rehearsal, blueprint=blueprint), misfit)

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
            freeze=job.model.freeze,
            calls_only_forward=not has_own_code(job),
        )

    def _policy_problems(self, policies: Mapping[str, PolicyReport]) -> Problems:
        form, graph = self._job.model.form, self._model.graph
        if graph and form not in (None, "graph"):
            yield InvalidInput(f"the model is stored as a graph, and cannot go as {form}")
        yield from policy_problems(self._job, policies)
        for site, its in policies.items():
            if graph and (reason := refusal(graph.form, its)):
                yield InvalidInput(f"site {site} refuses the model's graph: {reason}")


@contextmanager
def planner_of(job: Job) -> Iterator[Planner | FlowerPlanner]:
    """For a job that names its model and data itself. Unpacked data lasts until the block ends."""
    if job.model.flower:
        yield FlowerPlanner(job)
        return
    if job.data.dataset and not job.data.sites:
        raise InvalidInput("data.dataset needs data.sites, the sites that have it")
    # A pretrained classifier comes after the data, which says how many classes it needs.
    model = None if job.model.pretrained else ModelSource(*model_of(job))
    is_text = bool(job.data.text or (job.data.sites and (job.data.task or job.data.tokenizer)))
    tokenizer = tokenizer_of(job, model and model.module, is_needed=True) if is_text else None
    with scratch_folder("fedq-data-") as scratch:
        data = None
        if not job.data.sites:
            reading = job.data.reading
            splits = open_splits(job.data, reading, job.seed, scratch, None, tokenizer)
            data = from_splits(splits, scratch)
        if not model:
            tokenizer = tokenizer or tokenizer_of(job, None, is_needed=False)
            model = ModelSource(pretrained_model(job, tokenizer, classes_of(job, data)))
            freeze(model.module, job.model.freeze)
        yield Planner(job, model, data, tokenizer)


def profiles_in(answers: Mapping[str, SurveyOutcome]) -> dict[str, Profile]:
    profiles = {site: answer.profile for site, answer in answers.items() if answer.profile}
    for site in answers.keys() - profiles:
        raise InvalidInput(f"site {site} did not describe its dataset")
    return profiles

"""What `fedq run` does before round one, for a live module and data that is elsewhere."""

from collections.abc import Mapping
from contextlib import nullcontext
from itertools import chain
from typing import NamedTuple

from torch import nn

from fedq._api.service_client import ServiceClient
from fedq._api.surveys import UNNAMED_RUN, ask_sites
from fedq._models.borrowing import borrowed, keeping_random_state
from fedq._models.choice import PackedModel, library_recipes
from fedq._planning.data import DataSummary, from_sites, from_uploads, site_shards
from fedq._planning.draft import for_clients, profiles_in
from fedq._planning.prepare import Prepared, check_model, loss_of, prepare
from fedq._planning.signature import ModelSignature, infer_signature
from fedq_common.data.casting import cast_inputs
from fedq_common.data.columns import call_for
from fedq_common.data.splits import blaming, common_scale
from fedq_common.errors import InvalidInput
from fedq_common.forms.policy import refusal
from fedq_coordinator.admission import survey
from fedq_coordinator.service.plans import Start
from fedq_coordinator.state.blobs import BlobFolder
from fedq_coordinator.state.plan import Plan
from fedq_protos.forms import GraphForm
from fedq_protos.job import DataSettings, Job
from fedq_protos.service import DatasetInfo, ModelPackage
from fedq_protos.shards import Shard
from fedq_protos.surveys import SurveyOutcome


class Planner(NamedTuple):
    service: ServiceClient
    pool_trusts: bool
    progress: bool

    def plan(
        self,
        job: Job,
        model: nn.Module,
        uploads: Mapping[str, DatasetInfo],
        blobs: BlobFolder,
        parcel: ModelPackage | None = None,
    ) -> Start:
        """`uploads` is by split, and empty for private sites. `parcel` is what `model` came in."""
        on_a_gpu = any(t.device.type != "cpu" for t in chain(model.parameters(), model.buffers()))
        with keeping_random_state(), borrowed(model) if on_a_gpu else nullcontext(model) as model:
            prepared = self._prepare(job, model, uploads, parcel)
            plan, head = prepared.save(blobs, {})
        if uploads:  # The service knows their shards.
            plan = plan.model_copy(update={"clients": {}, "held_out": {}})
        return Start(plan=plan, head=head)

    def _prepare(
        self,
        job: Job,
        model: nn.Module,
        uploads: Mapping[str, DatasetInfo],
        parcel: ModelPackage | None,
    ) -> Prepared:
        if uploads:
            data = from_uploads(uploads)
        else:
            answers = self._survey(job, model)
            data = from_sites(job.data, profiles_in(answers))
        job = for_clients(job, len(data.clients))
        # A graph cannot be traced again, so it goes on as it is.
        is_graph = parcel and isinstance(parcel.form, GraphForm)
        signature = _stored_signature(parcel, data) if parcel and is_graph else None
        signature = signature or infer_signature(model, data, loss_of(job), job.model.output)
        parts, personal = check_model(job, model, data, signature)  # Before any wait for the pool.
        if uploads:
            answers = {} if self.pool_trusts or job.model.form else self._survey(job, model)
        terms = {site: answer.terms for site, answer in answers.items()}
        if not (parcel and is_graph):
            return prepare(job, model, None, data, signature, terms)
        if job.model.form not in (None, "graph"):
            raise InvalidInput(f"the model is stored as a graph, and cannot go as {job.model.form}")
        for site, its in terms.items():
            if reason := refusal(parcel.form, its):
                raise InvalidInput(f"site {site} refuses the model's graph: {reason}")
        packed = PackedModel(parcel.form, {})
        return Prepared(
            job, data, parts, personal, signature.casting, packed, signature.has_accuracy
        )

    def _survey(self, job: Job, model: nn.Module) -> dict[str, SurveyOutcome]:
        dataset = job.data.dataset if job.data.sites else None
        question = survey.question(UNNAMED_RUN, job, dataset, library_recipes(model, None))
        return ask_sites(self.service, job.data, question, progress=self.progress)

    def site_shards(self, plan: Plan, data: DataSettings, splits: list[str]) -> list[Shard]:
        """The first of these splits that any of the sites has."""
        job = plan.job.model_copy(update={"data": data})
        question = survey.question(UNNAMED_RUN, job, data.dataset, [])
        question = question.model_copy(update={"layout": plan.layout})
        profiles = profiles_in(ask_sites(self.service, data, question, progress=self.progress))
        scales = {f"site {site}": its.divide_by for site, its in profiles.items() if its.columns}
        require_same_scale(plan, scales)
        for split in splits:
            if shards := [
                shard
                for site, profile in profiles.items()
                for shard in site_shards(site, data, profile, split, plan.layout)
                if shard.rows
            ]:
                return shards
        raise InvalidInput(f"no site has {' or '.join(splits)} examples in {data.dataset}")


def require_same_scale(plan: Plan, divisors: dict[str, float]) -> None:
    common_scale({"the training data": plan.blueprint.casting.divide_by, **divisors})


def package_of(start: Start) -> ModelPackage:
    blueprint = start.plan.blueprint
    weights = filter(None, [start.head.weights, blueprint.frozen, blueprint.personal])
    return ModelPackage(
        form=blueprint.form,
        weights=list(weights),
        aliases=start.plan.aliases,
        casting=blueprint.casting,
    )


def naming_model(start: Start, identifier: str) -> Start:
    job = start.plan.job
    job = job.model_copy(update={"model": job.model.model_copy(update={"file": identifier})})
    return Start(plan=start.plan.model_copy(update={"job": job}), head=start.head)


def _stored_signature(parcel: ModelPackage, data: DataSummary) -> ModelSignature:
    assert parcel.casting
    casting = parcel.casting.model_copy(update={"divide_by": data.divide_by})
    for sample in data.samples:
        with blaming(sample.source):
            inputs = cast_inputs(sample.columns, casting)
    return ModelSignature(casting, call_for(inputs, casting.call), has_accuracy=True)

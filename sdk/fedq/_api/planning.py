"""Planning through the service, for a live module and data that is elsewhere."""

from collections.abc import Mapping
from contextlib import nullcontext
from itertools import chain
from typing import NamedTuple

from torch import nn

from fedq._api.service_client import ServiceClient
from fedq._api.surveys import UNNAMED_RUN, ask_sites
from fedq._models.borrowing import borrowed, keeping_random_state
from fedq._planning.data import from_uploads
from fedq._planning.flower import FlowerPlanner
from fedq._planning.planner import ModelSource, Planner, profiles_in
from fedq._planning.prepared import PreparedPlan
from fedq_common.data.splits import common_scale
from fedq_common.errors import InvalidInput
from fedq_common.layer_names import freeze
from fedq_common.models import parts_of
from fedq_coordinator.admission import survey
from fedq_coordinator.admission.site_shards import site_shards
from fedq_coordinator.dispatch.waiting import require_all
from fedq_coordinator.service.plans import Start
from fedq_coordinator.state.blobs import BlobFolder
from fedq_coordinator.state.plan import Plan
from fedq_protos.forms import GraphForm
from fedq_protos.job import DataSettings, Job
from fedq_protos.service import DatasetInfo, ModelPackage
from fedq_protos.shards import Shard
from fedq_protos.surveys import SurveyOutcome


class RemotePlanning(NamedTuple):
    """Gives the planner what it needs from the service: sizes, and the sites' answers."""

    service: ServiceClient
    pool_trusts: bool
    progress: bool

    def plan(
        self,
        job: Job,
        module: nn.Module,
        uploads: Mapping[str, DatasetInfo],
        blobs: BlobFolder,
        parcel: ModelPackage | None = None,
    ) -> tuple[Start, PreparedPlan]:
        """`uploads` is by split, and empty for private sites. `parcel` is what `module` came in."""
        graph = parcel if parcel and isinstance(parcel.form, GraphForm) else None
        on_a_gpu = any(t.device.type != "cpu" for t in chain(module.parameters(), module.buffers()))
        with keeping_random_state(), borrowed(module) if on_a_gpu else nullcontext(module) as lent:
            data = from_uploads(uploads, job.data.collate) if uploads else None
            trained = parts_of(lent).parameters.keys() if graph else None
            with freeze(lent, job.model.freeze):
                if graph and trained != parts_of(lent).parameters.keys():
                    raise InvalidInput(
                        "the model is stored as a graph, so no more of it can be frozen"
                    )
                planner = Planner(job, ModelSource(lent, graph=graph), data)
                prepared = planner.plan(self.answers(planner, job), is_final=False)
                plan, head = prepared.save(blobs, {})
        if uploads:  # The service knows their shards.
            plan = plan.model_copy(update={"clients": {}, "held_out": {}})
        return Start(plan=plan, head=head), prepared

    def answers(self, planner: Planner | FlowerPlanner, job: Job) -> dict[str, SurveyOutcome]:
        question = planner.question(UNNAMED_RUN, pool_trusts=self.pool_trusts)
        return (
            ask_sites(
                self.service,
                job.data,
                question,
                progress=self.progress,
                deadline=job.round.deadline,
            )
            if question
            else {}
        )

    def site_shards(self, plan: Plan, data: DataSettings, splits: list[str]) -> list[Shard]:
        """The first of these splits that any of the sites has."""
        job = plan.job.model_copy(update={"data": data})
        question = survey.question(UNNAMED_RUN, job, data.dataset, [])
        question = question.model_copy(update={"layout": plan.layout})
        deadline = job.round.deadline
        answers = ask_sites(self.service, data, question, progress=self.progress, deadline=deadline)
        require_all(data.sites, answers, deadline)
        profiles = profiles_in(answers)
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

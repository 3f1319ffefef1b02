"""The plan for Flower clients, which have neither a module nor data that could be looked at."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fedq._planning.blueprint import strategy_version
from fedq._planning.checks import for_clients, policy_problems
from fedq._planning.model_files import read_weights
from fedq_common import code
from fedq_common.errors import InvalidInput
from fedq_common.updates.pairwise_sum import is_averaged
from fedq_coordinator.admission import survey
from fedq_coordinator.admission.joining import require_start_without
from fedq_coordinator.admission.rules import Facts, problems_of, refuse
from fedq_coordinator.admission.secure import secure_plan, site_problems
from fedq_coordinator.state.blobs import BlobFolder
from fedq_coordinator.state.plan import Head, Plan, SecurePlan
from fedq_protos.forms import RecipeForm
from fedq_protos.job import Job
from fedq_protos.model_spec import InputSpec, ModelSpec, OwnCode
from fedq_protos.names import POOL
from fedq_protos.shards import FlowerData, Shard
from fedq_protos.surveys import Survey, SurveyOutcome


class FlowerPlanner:
    def __init__(self, job: Job) -> None:
        self._job = for_clients(job, len(job.data.sites) or job.data.population)
        refuse(problems_of(Facts(self._job, held_out=["test"])))

    def question(self, run: str, *, pool_trusts: bool) -> Survey | None:
        return survey.question(run, self._job, None, []) if self._job.data.sites else None

    def plan(self, answers: Mapping[str, SurveyOutcome], *, is_final: bool) -> "FlowerPlan":
        if absent := set(self._job.data.sites) - answers.keys():
            require_start_without(self._job, absent, len(answers))
        refuse(policy_problems(self._job, {site: its.terms for site, its in answers.items()}))
        refuse(site_problems(answers, is_secure=self._job.secure_aggregation))
        return FlowerPlan(self._job, secure_plan(self._job, answers))


@dataclass
class FlowerPlan:
    job: Job
    secure: SecurePlan | None

    def save(
        self, blobs: BlobFolder, sources: dict[str, str], folder: Path | None = None
    ) -> tuple[Plan, Head]:
        """Without model.weights it has none yet, and the run asks a client for them."""
        job, data = self.job, self.job.data
        assert job.model.flower
        weights = read_weights(Path(job.model.weights)) if job.model.weights else {}
        if weights.keys() != set(map(str, range(len(weights)))):
            raise InvalidInput("model.weights: a Flower client's arrays are named 0, 1 and so on")
        places = dict(zip(data.sites, data.sites, strict=True))
        places = places or dict.fromkeys(map(str, range(data.population)), POOL)
        clients = {
            k: Shard(source=FlowerData(site=site, client=k), rows=1) for k, site in places.items()
        }
        blueprint = ModelSpec(
            form=RecipeForm(factory=code.identify(job.model.flower), args=job.model.args),
            frozen=None,
            loss="model",
            casting=InputSpec(inputs={}, floats="float32"),
            own=OwnCode(args=job.train.args),
            strategy=strategy_version(job),
            is_flower=True,
        )
        plan = Plan(
            job=job,
            sources=sources,
            blueprint=blueprint,
            parameters=[name for name, each in weights.items() if is_averaged(each.dtype)],
            aliases={},
            secure=self.secure,
            clients=clients,
            held_out={"test": list(clients.values())},
        )
        return plan, Head(round=0, weights=blobs.save(weights))

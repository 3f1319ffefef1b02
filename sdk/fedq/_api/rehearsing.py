"""A learner's rehearsals, since only a fit or a test says with what batches and what privacy."""

from fedq._planning.meaning import require_fit
from fedq._planning.prepared import PreparedPlan
from fedq._planning.rehearsal.rehearsal import Findings
from fedq_common.errors import InvalidInput
from fedq_common.layer_names import freeze
from fedq_common.privacy.objections import model_objection
from fedq_coordinator.admission.rules import Facts, problems_of, refuse
from fedq_coordinator.service.plans import Start
from fedq_protos.losses import LOSSES
from fedq_protos.service import FitRequest


class Rehearsals:
    """Remembers those that have passed, so that many short fits pay for one."""

    def __init__(self, prepared: PreparedPlan) -> None:
        self._job, self._rehearsal = prepared.job, prepared.rehearsal
        self._changing_frozen = prepared.findings.changing_frozen
        self._passed: dict[object, Findings] = {}

    def before_fit(self, start: Start, pace: FitRequest) -> Start:
        """The plan, with what the rehearsal has found."""
        job, privacy = self._job, pace.privacy
        if privacy and (reason := model_objection(self._rehearsal.original)):
            raise InvalidInput(reason)
        key = pace.batch_size, privacy and (privacy.unit, privacy.noises_metrics)
        if key not in self._passed:
            sizes = [pace.batch_size] if pace.batch_size else job.train.batch_size
            train = job.train.model_copy(update={"batch_size": sizes})
            # A fit goes through whole epochs, however many rounds that takes.
            job = job.model_copy(update={"train": train, "privacy": privacy, "rounds": 2**62})
            refuse(problems_of(Facts(job)) if privacy else ())
            with freeze(self._rehearsal.original, job.model.freeze):
                self._passed[key] = self._rehearsal.run(job)
            self._passed[key].warn()
        findings = self._passed[key]
        if late := sorted(set(findings.changing_frozen) - set(self._changing_frozen)):
            raise InvalidInput(
                f"training changes the frozen {late[0]}, which could not be seen when the learner "
                "was made; make it again with this fit's batch size as max_batch_size"
            )
        fields = findings._replace(changing_frozen=self._changing_frozen).blueprint_fields()
        blueprint = start.plan.blueprint.model_copy(update=fields)
        return Start(plan=start.plan.model_copy(update={"blueprint": blueprint}), head=start.head)

    def before_test(self, metric: str | None, *, is_noised: bool) -> None:
        own = self._job.train.loss.name
        if metric in LOSSES and metric != own:
            require_fit(self._rehearsal.signature.scores, metric)
        if is_noised and metric in (None, own) and own not in LOSSES:
            self._rehearsal.check_noised_scores(self._job)

"""What the planner checks of a job besides the rules of admission."""

import warnings
from collections.abc import Mapping

from pydantic import ValidationError
from torch import nn

from fedq._planning.data import DataSummary
from fedq._toml import explain
from fedq_common.data.column_names import ColumnNames
from fedq_common.errors import InvalidInput
from fedq_common.forms.policy import unlisted
from fedq_common.layer_names import is_named_by
from fedq_common.models import Parts
from fedq_common.privacy.accounting import require_opacus
from fedq_common.shared_memory import sharing_groups
from fedq_common.strategies import strategy_named
from fedq_common.training.optimizers import check_settings
from fedq_coordinator.admission.rules import Problems
from fedq_protos.forms import PolicyReport
from fedq_protos.job import Job
from fedq_protos.model_spec import InputSpec
from fedq_protos.names import POOL
from fedq_protos.optimizers import OtherOptimizer
from fedq_protos.settings import unknown


def require_installed(job: Job) -> None:
    """That the job's strategy is here and takes its parameters, and Opacus if that is needed."""
    try:
        strategy_named(job.strategy)
    except ValidationError as error:
        raise InvalidInput(explain(error, job.strategy.args, within=("strategy",))) from error
    if job.train.optimizer.groups or isinstance(job.train.optimizer, OtherOptimizer):
        check_settings(job.train.named_optimizer)
    if job.privacy:
        require_opacus()


def weights_problems(job: Job, parts: Parts) -> Problems:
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


def for_clients(job: Job, count: int) -> Job:
    """The job, checked again now that its population is known."""
    if job.data.population not in (0, count):
        raise InvalidInput(f"data.clients is {job.data.clients}, but the sites have {count}")
    try:
        return job.for_clients(count)
    except ValidationError as error:
        raise InvalidInput(explain(error, job.model_dump())) from error


def group_problems(job: Job, parts: Parts) -> Problems:
    left = list(parts.parameters)
    for pattern in (each.match for each in job.train.optimizer.groups):
        if not any(is_named_by(name, pattern) for name in left):
            layers = {name.rpartition(".")[0] or name for name in left}
            yield InvalidInput(
                "train.optimizer.groups: among the trainable layers that no earlier group has, "
                + unknown("layer", pattern, layers)
            )
        left = [name for name in left if not is_named_by(name, pattern)]


def policy_problems(job: Job, policies: Mapping[str, PolicyReport]) -> Problems:
    """The pool's workers may differ, so there a task looks for one that allows it."""
    for site in (site for site in policies if site != POOL):
        for name in dict.fromkeys(job.functions.values()):
            if reason := unlisted(name, policies[site].allow):
                yield InvalidInput(f"site {site} refuses the job: {reason}")


def warn_of_unscaled(model: nn.Module, data: DataSummary, casting: InputSpec) -> None:
    scaled = ColumnNames(data.layout.scales)
    names = [name for name in data.unscaled if name not in scaled]
    first = next((each for each in model.modules() if not any(each.children())), model)
    is_handled = casting.divide_by != 1 or casting.normalisation or "Norm" in type(first).__name__
    if names and not is_handled and casting.floats in casting.inputs.values():
        more = f" and {len(names) - 3} more columns" if len(names) > 3 else ""
        warnings.warn(
            f"the values of {', '.join(names[:3])}{more} average 50 or more, which often makes "
            'training diverge or stall; unless the model scales them, set normalize = "standard"',
            stacklevel=1,
        )

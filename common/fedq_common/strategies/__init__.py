"""Strategies by name, and what each allows."""

from functools import cache
from importlib.metadata import entry_points

from fedq_common import code
from fedq_common.code import Unavailable
from fedq_common.errors import one_line
from fedq_common.strategies.base import Strategy
from fedq_common.strategies.fed_avg_g import FedAvgG
from fedq_common.strategies.fed_avg_m import FedAvgM
from fedq_common.strategies.fed_avg_u import FedAvgU
from fedq_common.strategies.fed_avg_w import FedAvgW
from fedq_common.strategies.fed_buff import FedBuff
from fedq_common.strategies.fed_nova import FedNova
from fedq_common.strategies.fed_opt import FedAdagrad, FedAdam, FedYogi
from fedq_common.strategies.fed_prox import FedProx
from fedq_common.strategies.fed_scr import FedScr
from fedq_common.strategies.fed_stc import FedStc
from fedq_common.strategies.robust import Median, TrimmedMean
from fedq_common.strategies.scaffold import Scaffold
from fedq_common.updates.transforms import transforms_of
from fedq_protos.job import Job
from fedq_protos.model_spec import LIGHTNING
from fedq_protos.names import Code
from fedq_protos.settings import unknown
from fedq_protos.tasks import Named

ENTRY_POINTS = "fedq.strategies"

BUILT_IN: dict[str, type[Strategy]] = {
    "fed_avg_w": FedAvgW,
    "fed_avg_g": FedAvgG,
    "fed_avg_u": FedAvgU,
    "fed_prox": FedProx,
    "fed_scr": FedScr,
    "fed_stc": FedStc,
    "fed_avg_m": FedAvgM,
    "fed_adagrad": FedAdagrad,
    "fed_adam": FedAdam,
    "fed_yogi": FedYogi,
    "scaffold": Scaffold,
    "median": Median,
    "trimmed_mean": TrimmedMean,
    "fed_buff": FedBuff,
    "fed_nova": FedNova,
}


def strategy_named(named: Named, version: Code | None = None) -> Strategy:
    """Raises Unavailable for the name, and pydantic's ValidationError for the parameters.

    A name of the form module:Class is imported, so the caller must have the right to.
    """
    if ":" in named.name:
        found = code.load(version or code.identify(named.name))
        return _checked(found, named.name).model_validate(named.args)
    return (BUILT_IN.get(named.name) or _plugged_in(named.name)).model_validate(named.args)


@cache
def _plugged_in(name: str) -> type[Strategy]:
    installed = entry_points(group=ENTRY_POINTS)
    if name not in installed.names:
        raise Unavailable(unknown("strategy", name, [*BUILT_IN, *installed.names]))
    try:
        found = installed[name].load()
    except Exception as error:
        raise Unavailable(f"cannot load the strategy {name!r}: {one_line(error)}") from error
    return _checked(found, name)


def _checked(found: object, name: str) -> type[Strategy]:
    if not (isinstance(found, type) and issubclass(found, Strategy)):
        raise Unavailable(f"the strategy {name!r} is not a subclass of fedq.strategies.Strategy")
    if missing := sorted(found.__abstractmethods__):
        raise Unavailable(f"the strategy {name!r} must define {' and '.join(missing)}")
    return found


def takes_the_mean(strategy: Strategy) -> bool:
    return type(strategy).combine is Strategy.combine


def adopts_the_merge(strategy: Strategy) -> bool:
    """Its server half only passes on the combined uploads as the new weights."""
    return type(strategy).server_update is FedAvgW.server_update and not (
        strategy.extras or strategy.scalars
    )


def why_not_summed(strategy: Strategy, job: Job) -> str | None:
    """Why a worker may not add several clients' updates together before uploading."""
    if job.data.sites:
        return "private sites train one client at a time"
    if job.model.flower:
        return "each Flower client says what its update weighs"
    if job.privacy:
        return "under [privacy] each client has its own noise or clipping"
    if not takes_the_mean(strategy):
        return "it needs each client's update on its own"
    if transforms_of(strategy, job.resolved_compression):
        return "compressed updates travel singly"
    if strategy.results_per_round(job):
        return "asynchronous results arrive one by one"
    return None


def objection(strategy: Strategy, job: Job) -> str | None:
    if strategy.compresses and job.compression:
        return "it compresses its own uploads; remove [compression]"
    if (job.round.clients_per_task or 1) > 1 and (reason := why_not_summed(strategy, job)):
        return f"{reason}; remove round.clients_per_task"
    if strategy.needs_the_loop and (job.train.fit or job.model.flower):
        key = "train.fit" if job.train.fit else "model.flower"
        return f"it has a part in each step, but with {key} the loop is not fedq's; use train.step"
    if strategy.uploads == "gradients" and job.train.step == LIGHTNING:
        return "the coordinator steps the job's optimizer, and not the module's"
    if strategy.uploads == "gradients" and job.train.schedule.unit == "step":
        return 'its optimizer steps once a round; remove the schedule\'s unit = "step"'
    return strategy.objection(job)

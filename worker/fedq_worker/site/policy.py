"""Whether a site lets a task run, decided before anything is fetched, imported or loaded."""

from fedq_common.forms import policy
from fedq_protos.names import Code
from fedq_protos.secure import ABILITY
from fedq_protos.settings import unknown
from fedq_protos.shards import AtSite, FlowerData, FromFactory, Shard
from fedq_protos.site import Site
from fedq_protos.tasks import Evaluate, Initialize, Predict, Task, Train


def refusal(task: Task, site: Site, *, trusted: bool) -> str | None:
    """`trusted` lifts the rules on code, and never those on data."""
    reasons = [_about_data(shard, site) for shard in task.work.shards()]
    if task.site != site.name:
        reasons.append(f"the task is for site {task.site}")
    reasons.append(_about_masks(task, site))
    strategy = task.work.strategy.name if isinstance(task.work, Train) else ""
    if ":" in strategy and strategy != getattr(task.blueprint.strategy, "name", None):
        reasons.append(f"the task gives no version of its strategy {strategy:.200}")
    if not trusted:
        reasons.append(policy.refusal(task.blueprint.form, site.policy))
        reasons += [policy.unlisted(code.name, site.policy.allow) for code in _imports(task)]
    return next((f"site {site.name} refuses the job: {why}" for why in reasons if why), None)


def _about_masks(task: Task, site: Site) -> str | None:
    if isinstance(task.work, Evaluate | Predict) and task.work.state and not task.work.client:
        return "the task names a state, but not whose it is"
    tells_nothing = isinstance(task.work, Predict | Initialize)
    if task.masking or tells_nothing:
        return None
    is_required = site.secure_aggregation and site.secure_aggregation.required
    if is_required or ABILITY in task.needs:
        return "its results may only be summed under masks; set secure_aggregation = true"
    return None


def _imports(task: Task) -> list[Code]:
    sources = (shard.source for shard in task.work.shards())
    factories = [each.factory for each in sources if isinstance(each, FromFactory)]
    return [*task.blueprint.functions(), *factories]


def _about_data(shard: Shard, site: Site) -> str | None:
    if shard.site != site.name:
        return f"its data belongs to site {shard.site}"
    limited = [name for name, dataset in site.datasets.items() if dataset.privacy_limit]
    if isinstance(shard.source, FlowerData) and limited:
        return f"its dataset {limited[0]} has a privacy_limit, and a Flower client could read it"
    if isinstance(source := shard.source, AtSite) and source.dataset not in site.datasets:
        return unknown("dataset", source.dataset, site.datasets)
    return None

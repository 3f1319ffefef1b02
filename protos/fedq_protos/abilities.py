"""The keys of a job that an earlier worker would pass over, and so must refuse by name."""

from collections.abc import Callable

from fedq_protos.job import DataSettings, Job
from fedq_protos.optimizers import OtherOptimizer

_FIRST_LOSSES = ("cross_entropy", "nll", "bce", "l2", "mse", "next_token")


def _has_a_new_loss(job: Job) -> bool:
    loss = job.train.loss
    return bool(loss.options) or (loss.is_built_in and loss.name not in _FIRST_LOSSES)


def _has_new_table_keys(data: DataSettings) -> bool:
    return bool(data.sites and (data.table_keys or data.format or data.encoding or data.holdout))


_IS_USED: dict[str, Callable[[Job], object]] = {
    "model.freeze": lambda job: job.model.freeze,
    "model.flower": lambda job: job.model.flower,
    "data.collate": lambda job: job.data.collate,
    "data.mean": lambda job: job.data.mean,
    "data.text": lambda job: job.data.text or job.data.task,
    "data.tables": lambda job: _has_new_table_keys(job.data),
    "train.loss": _has_a_new_loss,
    "train.optimizer": lambda job: isinstance(job.train.optimizer, OtherOptimizer),
    "train.optimizer.groups": lambda job: job.train.optimizer.groups,
    "train.schedule.unit": lambda job: job.train.schedule.unit == "step",
    "train.clip_grad_norm": lambda job: job.train.clip_grad_norm,
    "train.accumulate": lambda job: job.train.accumulate > 1,
    "train.step": lambda job: job.train.step,
    "train.fit": lambda job: job.train.fit,
    "evaluate.metrics": lambda job: job.evaluate.further_metrics,
    "evaluate.step": lambda job: job.evaluate.step,
    "secure_aggregation": lambda job: job.secure_aggregation,
    "strategy.name": lambda job: ":" in job.strategy.name,
}
JOB_ABILITIES = frozenset(_IS_USED)


def abilities_for(job: Job) -> list[str]:
    return [key for key, is_used in _IS_USED.items() if is_used(job)]

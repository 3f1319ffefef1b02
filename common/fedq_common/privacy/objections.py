"""What cannot be made private. A coordinator asks before a run, and a site asks again."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from torch import jit, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from fedq_common.strategies import strategy_named, takes_the_mean
from fedq_protos.forms import Form, GraphForm
from fedq_protos.job import Job
from fedq_protos.model_spec import LIGHTNING
from fedq_protos.sources import HELD_OUT, ByColumn

MASKS_MUST_SAY = "one mask could change how all are read; set binary = true or false beside `masks`"
_MAX_NAMED = 5
_USE_GROUP_NORM = "use GroupNorm in its place, as opacus.validators.ModuleValidator.fix(model) does"


def model_objection(model: nn.Module) -> str | None:
    faults = [
        f"{name or 'the model'} ({type(layer).__name__}) {fault}"
        for name, layer in model.named_modules()
        if (fault := _fault_of(layer))
    ]
    faults += [
        f"{name} is complex, and noise is for real numbers"
        for name, parameter in model.named_parameters()
        if parameter.is_complex() and parameter.requires_grad
    ]
    more = [f"and {len(faults) - _MAX_NAMED} more"] if len(faults) > _MAX_NAMED else []
    lines = ["the model cannot be made private:", *faults[:_MAX_NAMED], *more]
    return "\n  ".join(lines) if faults else None


def _fault_of(layer: nn.Module) -> str | None:
    if isinstance(layer, _BatchNorm):
        return f"mixes the records of a batch; {_USE_GROUP_NORM}"
    if isinstance(layer, _InstanceNorm) and layer.track_running_stats:
        return "keeps statistics of the records; set track_running_stats=False, or use GroupNorm"
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
        return "rewrites the rows that the records look up; remove max_norm"
    if isinstance(layer, jit.ScriptModule):
        return "is TorchScript, which cannot be run record by record; give the module itself"
    return None


def form_objection(form: Form) -> str | None:
    """A graph has no layers to look at, so this goes by its operators."""
    for operator in form.operators if isinstance(form, GraphForm) else []:
        if "batch_norm" in operator:
            return f"the model's {operator} mixes the records of a batch; {_USE_GROUP_NORM}"
        if "embedding_renorm" in operator:
            return f"the model's {operator} rewrites the rows that the records look up"
    return None


def job_objections(job: Job) -> Iterator[str]:
    """Under DP-SGD a strategy sees only noised gradients, so every strategy may stay."""
    assert job.privacy
    trained = Counter(Path(path).resolve() for path in job.data.train)
    for path in (path for path, count in trained.items() if count > 1):
        yield f"data.train lists {path.name} more than once, but each record is counted once"
    for split in HELD_OUT:
        held_out = {Path(path).resolve() for path in job.data.files.get(split, [])}
        if held_out & trained.keys() and not job.privacy.noises_metrics:
            yield f"data.{split} is also a training file, and its scores would have no noise"
    if not job.data.sites:  # A site may give what the job leaves open, and answers for itself.
        yield from job.data.privacy_objections(job.data.reading)
    if isinstance(job.data.partition, ByColumn) and job.privacy.unit == "record":
        yield 'a by_column partition names its clients after records; use unit = "client"'
    if job.model.flower:
        yield "a Flower client does its own training and weighing; remove model.flower"
    if job.train.loss.is_balanced:
        yield 'the classes would be counted without noise; list weights in place of "balanced"'
    for key in _keys_without_noise(job):
        yield f"only the job's loss and accuracy can be noised; remove {key}"
    if job.privacy.noises_metrics and job.evaluate.every > 1:
        yield "noised scores are charged for every round; remove evaluate.every"
    if job.privacy.unit == "record":
        yield from _by_record_objections(job)
        if not job.train.shuffle:
            yield "its batches are drawn at random; remove train.shuffle"
        return
    strategy, name = strategy_named(job.strategy), f"the strategy {job.strategy.name}"
    if not takes_the_mean(strategy):
        yield f"{name} looks at each client's update, where only their noised mean may be used"
    for further in (*strategy.extras, *strategy.scalars)[:1]:
        yield f"{name} would release its clients' {further} without noise"
    if strategy.results_per_round(job):
        yield f"{name} counts clients as they arrive, which is not a random sample"
    if job.personal:
        yield "personal layers would be released without noise; remove [personal]"
    if job.round.deadline:
        yield "one client could decide whether another is counted; remove round.deadline"


def _keys_without_noise(job: Job) -> Iterator[str]:
    used = {
        "evaluate.metrics": job.evaluate.further_metrics,
        "evaluate.step": job.evaluate.step,
        'step = "lightning"': job.train.step == LIGHTNING,
    }
    return (key for key, is_used in used.items() if is_used)


def _by_record_objections(job: Job) -> Iterator[str]:
    if job.train.fit:
        yield "DP-SGD needs the loop, which train.fit owns; use train.step"
    if job.train.loss.name == "cox":
        yield "the loss cox compares records, but DP-SGD runs each alone"
    if job.data.finds_mask_values:
        yield f"{MASKS_MUST_SAY} in data.train"

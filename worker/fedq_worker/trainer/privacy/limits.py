"""What a dataset with a privacy_limit refuses, whatever is left of its budget."""

from collections.abc import Mapping
from pathlib import Path

from fedq_common.data.casting import CLASS_AXES
from fedq_protos.data import PREDICT, Layout, ReadOptions
from fedq_protos.model_spec import LIGHTNING, ModelSpec
from fedq_protos.shards import AtSite
from fedq_protos.site import SiteDataset
from fedq_protos.tasks import Task

# With these a job could test a column for a value, by whether the data can still be read.
_SITES_OWN_KEYS = (
    *("label", "classes", "spellings", "sample_weight", "text", "task", "collate"),
    *("format", "encoding", "columns", "holdout"),
)


def needs_cpu(task: Task, datasets: Mapping[str, SiteDataset]) -> bool:
    """On a GPU, a record with an index out of range cannot be left out: it ends the whole task."""
    sources = (shard.source for shard in task.work.shards())
    own = [datasets[each.dataset] for each in sources if isinstance(each, AtSite)]
    is_limited = any(each.privacy_limit and not each.privacy_allows_gpu for each in own)
    return task.uses_dp and (is_limited or task.is_limited)


def task_objection(task: Task, source: AtSite, dataset: SiteDataset) -> str | None:
    if task.blueprint.form.kind == "code":
        return "a model that is shipped as code could do anything with the records"
    if reason := code_objection(task.blueprint):
        return reason
    if not task.uses_dp:
        without_noise = _WITHOUT_NOISE.get(task.kind)
        if reason := without_noise(source, dataset) if without_noise else _noise_is_needed(task):
            return reason
    elif not _fits_every_class(task.blueprint, source.layout):
        # Or the task would fail only if some record had a class that the model lacks.
        return "the model and its loss must allow for each of the listed classes"
    return reading_objection(source.reading, source.layout, dataset)


def code_objection(blueprint: ModelSpec) -> str | None:
    """DP-SGD clips and noises whatever a loss or a step does. Nothing guards any other code."""
    step = blueprint.own and blueprint.own.step
    for each in blueprint.functions():
        if each is not blueprint.loss and each is not step:
            return f"{each.name} is refused: of a job's own code, only a loss or train.step may run"
    return (
        'step = "lightning" is refused: its hooks would see the records'
        if step == LIGHTNING
        else None
    )


def _noise_is_needed(task: Task) -> str:
    return {
        "train": 'training must be private, with [privacy] and unit = "record"',
        "evaluate": "exact scores are refused; set privacy.metric_epsilon",
    }.get(task.kind, f"a task of the kind {task.kind} must be noised")


def _prediction_objection(source: AtSite, dataset: SiteDataset) -> str | None:
    if source.split != PREDICT:
        return f"predictions are made only for its `{PREDICT}` examples"
    places = {split: {Path(p).resolve() for p in paths} for split, paths in dataset.files.items()}
    if places.pop(PREDICT, set()) & set().union(*places.values()):
        # Nothing is charged for it, and whether it fails can depend on one record.
        return f"its `{PREDICT}` examples must not be its train, test or validation file"
    return None


# The only kinds that may run without noise, each with what it must then observe.
_WITHOUT_NOISE = {"predict": _prediction_objection}


def _fits_every_class(blueprint: ModelSpec, layout: Layout) -> bool:
    classes, loss, shape = (
        len(layout.classes or []),
        blueprint.loss_for_labels,
        blueprint.casting.output_shape,
    )
    if blueprint.own and blueprint.own.evaluate != "loss":
        return True  # A record on which the step fails is left out.
    if isinstance(loss, str) and loss in CLASS_AXES:
        return bool(shape and shape[CLASS_AXES[loss]] >= classes)
    return loss != "bce" or classes <= 2


def reading_objection(
    asked: ReadOptions, layout: Layout | None, dataset: SiteDataset
) -> str | None:
    for key in _SITES_OWN_KEYS:
        if getattr(asked, key) not in (None, getattr(dataset, key)):
            return f"only the site's own file may set `{key}`"
    if asked.missing == "drop":
        return 'missing = "drop" would count the missing cells, by the sizes that leave the site'
    if dataset.text and not dataset.tokenizer:
        return "a job's tokenizer could test its text; the site's own file must set `tokenizer`"
    if layout:
        own, agreed = set(dataset.classes or []), set(layout.classes or [])
        if bool(own) != bool(agreed) or own - agreed:
            return "the job's classes must include those that the site's own file lists"
    return None

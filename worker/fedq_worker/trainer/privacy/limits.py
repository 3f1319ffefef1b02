"""What a dataset with a privacy_limit refuses, whatever is left of its budget."""

from collections.abc import Mapping
from pathlib import Path

from fedq_common.data.casting import CLASS_AXES
from fedq_protos.data import PREDICT, Layout, ReadOptions
from fedq_protos.shards import AtSite
from fedq_protos.site import SiteDataset
from fedq_protos.tasks import Evaluate, ModelSpec, Predict, Task

# With these a job could test a column for a value, by whether the data can still be read.
_SITES_OWN_KEYS = ("label", "classes", "sample_weight")


def needs_cpu(task: Task, datasets: Mapping[str, SiteDataset]) -> bool:
    """On a GPU, a record with an index out of range cannot be left out: it ends the whole task."""
    sources = (shard.source for shard in task.work.shards())
    own = [datasets[each.dataset] for each in sources if isinstance(each, AtSite)]
    is_limited = any(each.privacy_limit and not each.privacy_allows_gpu for each in own)
    return task.uses_dp and (is_limited or task.is_limited)


def task_objection(task: Task, source: AtSite, dataset: SiteDataset) -> str | None:
    if task.blueprint.form.kind == "code":
        return "a model that is shipped as code could do anything with the records"
    if isinstance(task.work, Predict):
        if source.split != PREDICT:
            return f"predictions are made only for its `{PREDICT}` examples"
        if _predicts_on_protected_file(dataset):
            # Nothing is charged for it, and whether it fails can depend on one record.
            return f"its `{PREDICT}` examples must not be its train, test or validation file"
    elif task.work.privacy is None:
        if isinstance(task.work, Evaluate):
            return "exact scores are refused; set privacy.metric_epsilon"
        return 'training must be private, with [privacy] and unit = "record"'
    elif not _fits_every_class(task.blueprint, source.layout):
        # Or the task would fail only if some record had a class that the model lacks.
        return "the model and its loss must allow for each of the listed classes"
    return reading_objection(source.reading, source.layout, dataset)


def _predicts_on_protected_file(dataset: SiteDataset) -> bool:
    places = {split: {Path(p).resolve() for p in paths} for split, paths in dataset.files.items()}
    return bool(places.pop(PREDICT, set()) & set().union(*places.values()))


def _fits_every_class(blueprint: ModelSpec, layout: Layout) -> bool:
    classes, loss, shape = len(layout.classes or []), blueprint.loss, blueprint.casting.output_shape
    if isinstance(loss, str) and loss in CLASS_AXES:
        return bool(shape and shape[CLASS_AXES[loss]] >= classes)
    return loss != "bce" or classes <= 2


def reading_objection(
    asked: ReadOptions, layout: Layout | None, dataset: SiteDataset
) -> str | None:
    for key in _SITES_OWN_KEYS:
        if getattr(asked, key) not in (None, getattr(dataset, key)):
            return f"only the site's own file may set `{key}`"
    if layout:
        own, agreed = set(dataset.classes or []), set(layout.classes or [])
        if bool(own) != bool(agreed) or own - agreed:
            return "the job's classes must include those that the site's own file lists"
    return None

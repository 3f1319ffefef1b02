"""What a dataset with a privacy_limit refuses, whatever is left of its budget."""

from fedq_protos.data import PREDICT, Layout, Reading
from fedq_protos.shards import AtSite
from fedq_protos.site import SiteDataset
from fedq_protos.tasks import Evaluate, Predict, Task

# With these a job could test a column for a value, by whether the data can still be read.
_SITES_OWN_KEYS = ("label", "classes", "sample_weight")


def task_objection(task: Task, source: AtSite, dataset: SiteDataset) -> str | None:
    if task.blueprint.form.kind == "code":
        return "a model that is shipped as code could do anything with the records"
    if isinstance(task.work, Predict):
        if source.split != PREDICT:
            return f"predictions are made only for its `{PREDICT}` examples"
    elif task.work.privacy is None:
        if isinstance(task.work, Evaluate):
            return "exact scores are refused; set privacy.metric_epsilon"
        return 'training must be private, with [privacy] and unit = "record"'
    return reading_objection(source.reading, source.layout, dataset)


def reading_objection(asked: Reading, layout: Layout | None, dataset: SiteDataset) -> str | None:
    for key in _SITES_OWN_KEYS:
        if getattr(asked, key) not in (None, getattr(dataset, key)):
            return f"only the site's own file may set `{key}`"
    if layout:
        own, agreed = set(dataset.classes or []), set(layout.classes or [])
        if bool(own) != bool(agreed) or own - agreed:
            return "the job's classes must include those that the site's own file lists"
    return None

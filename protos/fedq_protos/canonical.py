"""The one form of a message that may be hashed.

Task ids, releases, ledger keys and dataset fingerprints are such hashes. Were one to change, a
resumed run would train again, or a site be charged twice. So the fields that a class had when it
was first hashed are listed here, in order, and any later field counts only once it is used.
"""

from collections.abc import Set
from functools import cache

from pydantic import BaseModel
from pydantic_core import to_json

from fedq_protos import (
    data,
    forms,
    model_spec,
    names,
    privacy,
    schedules,
    secure,
    service,
    shards,
    site,
    sources,
    surveys,
    tables,
    tasks,
)

_FIRST_FIELDS: dict[type[BaseModel], str] = {
    names.Blob: "sha256 size",
    names.Code: "name digest",
    forms.RecipeForm: "kind factory args",
    forms.Likeness: "versions weights numbers tables defaults",
    forms.GraphForm: "kind program operators",
    forms.CodeForm: "kind format module python",
    data.ReadOptions: "label sample_weight features classes shape divide_by decimal",
    data.Layout: "features classes",
    shards.Uploaded: "kind blob",
    shards.FromFactory: "kind factory args split part picks loader_workers",
    shards.AtSite: "kind site dataset split part reading layout",
    shards.Shard: "source rows",
    privacy.StepNoise: "noise max_grad_norm loss_noise",
    privacy.ScoreNoise: "noise accuracy",
    privacy.PlannedRelease: "split part noise batch_size steps",
    tasks.Named: "name args",
    model_spec.InputSpec: "inputs floats divide_by call output_shape",
    model_spec.Arithmetic: "precision channels_last",
    model_spec.ModelSpec: "form frozen personal loss output casting",
    tasks.Assignment: "client position shard batch_size first_step steps state",
    tasks.Compression: "top_k dtype error_feedback",
    tasks.Train: "kind clients strategy optimizer lr shuffle keep_optimizer_state compression "
    "shared privacy",
    tasks.Evaluate: "shard batch_size client state kind privacy",
    tasks.Predict: "shard batch_size client state kind",
    tasks.Task: "site run round seed threads blueprint weights work is_limited",
    surveys.Survey: "id inbox site run round needs stall_timeout recipes dataset reading seed "
    "is_private layout",
    sources.Iid: "name",
    sources.Dirichlet: "name alpha min_size",
    sources.KLabels: "name k",
    site.SiteDataset: "factory args clients partition",
    service.Federate: "clients partition seed",
}
# Each of their fields counts only once it is used.
_LATER = (
    *(data.Normalisation, data.TextFields, shards.FlowerData),
    *(schedules.Constant, schedules.StepDecay, schedules.Cosine, schedules.Linear),
    *(model_spec.LossOptions, model_spec.MetricSpec, model_spec.OwnCode, tasks.StepOptions),
    *(secure.Masking, secure.Slot, secure.Charter, secure.SignedKey, secure.Receipt, secure.Cohort),
    *(tasks.CountLabels, tasks.Initialize, tables.Scale, tables.Holdout, sources.ByColumn),
)
_FIRST_FIELDS |= {
    kind: " ".join(key for key in ("kind", "name") if key in kind.model_fields) for kind in _LATER
}


def canonical_json(
    model: BaseModel, *, only: Set[str] | None = None, without: Set[str] = frozenset()
) -> str:
    names = (type(model).model_fields.keys() if only is None else only) - without
    return to_json(_fields(model, frozenset(names)), inf_nan_mode="null").decode()


@cache
def _layout(
    kind: type[BaseModel], names: frozenset[str] | None
) -> tuple[list[str], dict[str, object]]:
    """The first fields, and the later ones with their defaults."""
    first, declared = _FIRST_FIELDS[kind].split(), kind.model_fields
    wanted = declared.keys() if names is None else names
    later = sorted(wanted - set(first))
    defaults = {name: declared[name].get_default(call_default_factory=True) for name in later}
    return [name for name in first if name in wanted], defaults


def _fields(model: BaseModel, names: frozenset[str] | None = None) -> dict[str, object]:
    first, later = _layout(type(model), names)
    used_later = [name for name, default in later.items() if getattr(model, name) != default]
    return {name: _plain(getattr(model, name)) for name in (*first, *used_later)}


def _plain(value: object) -> object:
    if value is None or isinstance(value, (str, int, float)):  # First, as the next check is slow.
        return value
    if isinstance(value, BaseModel):
        return _fields(value)
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return [*map(_plain, value)] if isinstance(value, list) else value

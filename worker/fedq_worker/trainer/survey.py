"""Telling a coordinator what this site allows, and the sizes and types of a dataset."""

from dataclasses import replace
from functools import partial
from itertools import islice

from fedq_common.data.column_names import ColumnNames
from fedq_common.data.columns import input_columns
from fedq_common.data.labels import MAX_CLASSES
from fedq_common.data.numbering import hashed
from fedq_common.data.splits import DatasetSplits
from fedq_common.data.statistics import merged, withheld, without_small_counts
from fedq_common.data.structure import Structure
from fedq_common.errors import InvalidInput, users_code
from fedq_common.forms import loading, policy
from fedq_common.privacy.objections import MASKS_MUST_SAY
from fedq_common.tensors import dtype_name
from fedq_protos.forms import PolicyReport
from fedq_protos.secure import SiteLimits
from fedq_protos.site import SiteDataset
from fedq_protos.sources import HELD_OUT, ByColumn
from fedq_protos.statistics import ColumnStatistics, Statistics
from fedq_protos.surveys import Column, Profile, Survey, SurveyOutcome
from fedq_protos.tables import Preparation
from fedq_worker.trainer.datasets import DatasetCache
from fedq_worker.trainer.privacy import limits
from fedq_worker.trainer.privacy.budget import SiteBudget
from fedq_worker.trainer.privacy.redaction import Refused
from fedq_worker.trainer_protocol import Setup


def answer(
    survey: Survey, setup: Setup, datasets: DatasetCache, budget: SiteBudget
) -> SurveyOutcome:
    allowed = (form for form in survey.recipes if not policy.refusal(form, setup.policy))
    unavailable = {
        form.factory.name: why for form in allowed if (why := loading.why_unavailable(form))
    }
    secure = setup.secure_aggregation
    limits_told = secure and SiteLimits(**secure.model_dump() | {"peers": sorted(secure.peers)})
    terms = PolicyReport(
        **setup.policy.model_dump(), unavailable=unavailable, secure_aggregation=limits_told
    )
    keeps_sums = not survey.masking and (survey.is_secure or bool(secure and secure.required))
    if keeps_sums and survey.describes and not survey.is_secure:
        raise Refused("its statistics may only be summed; set secure_aggregation = true")
    outcome = partial(SurveyOutcome, terms=terms, datasets=sorted(setup.datasets))
    if not (name := survey.dataset):
        return outcome(profile=None)
    asked = name, survey.reading, survey.seed, survey.layout
    predicting = survey.layout is not None and not survey.is_private
    opened = partial(
        datasets.open_dataset, *asked, predicting=predicting, describing=survey.describes
    )
    dataset = setup.datasets.get(name)
    if not dataset or not (dataset.privacy_limit or survey.is_private):
        splits = opened()
        found = (
            {}
            if survey.layout or keeps_sums
            else _measured(splits, survey, dataset, setup.policy.min_count)
        )
        return outcome(profile=_with_numbering(splits).model_copy(update=found))
    if survey.describes:
        raise Refused("its statistics would have no noise, so under privacy they stay at the site")
    if dataset.privacy_limit:
        budget.refuse(name, limits.reading_objection(survey.reading, survey.layout, dataset))
    with budget.redacting():
        splits = opened()
        if not survey.layout or survey.is_private:
            for reason in dataset.privacy_objections(splits.reading):
                raise Refused(f"under privacy, {reason}")
        if isinstance(dataset.partition, ByColumn) and not survey.layout:
            raise Refused("under privacy, a by_column partition would count a column's values")
        if splits.reading.collate:
            raise Refused("with `collate`, its shapes would be a record's own; pad all items alike")
        if dataset.finds_mask_values:
            raise Refused(f"{MASKS_MUST_SAY} in the site's file")
        if splits.layout.classes and not (
            survey.layout or dataset.classes or survey.reading.classes
        ):
            raise Refused(
                "the names of its classes could reveal a record, so they stay at the site; "
                f"list every possible class as datasets.{name}.classes in the site's file"
            )
        balance = budget.balance(name, splits) if dataset.privacy_limit else None
        over_budget = budget.why_unaffordable(survey, name, splits) if survey.planned else None
        return outcome(profile=_profile(splits), budget=balance, over_budget=over_budget)


def _measured(
    splits: DatasetSplits, survey: Survey, dataset: SiteDataset | None, least: int
) -> dict[str, object]:
    """The fields of a profile that come from the values in its rows."""
    asked, train = splits.reading.preparation, splits.by_name.get("train", [])
    found: dict[str, object] = {}
    if sum(each.rows for each in train) >= least:
        found["unscaled"] = splits.unscaled_columns()
    if not (survey.describes or asked.keys_that_measure):
        return found
    statistics = merged(splits.statistics(in_full=survey.describes))
    if not survey.describes:
        statistics = _only_needed(statistics, asked)
    if survey.reading.holdout and dataset and not dataset.holdout:
        # The sums with and without a job's hold-out differ by those of its rows.
        parts = (each for split in HELD_OUT for each in splits.by_name.get(split, []))
        if sum(each.rows for each in parts if each.owner is not None) < least:
            statistics = withheld(statistics)
    return found | {"statistics": without_small_counts(statistics, least)}


def _only_needed(statistics: Statistics, asked: Preparation) -> Statistics:
    sums = asked.model_copy(update={"categorical": {}}).keys_that_measure
    unlisted = ColumnNames(name for name, levels in asked.categorical.items() if not levels)
    columns = {
        name: each if name in unlisted or (sums and each.counts is None) else ColumnStatistics()
        for name, each in statistics.columns.items()
    }
    return statistics.model_copy(update={"columns": columns})


def _with_numbering(splits: DatasetSplits) -> Profile:
    """Not with privacy, since a class that is found could reveal a record."""
    numbering = hashed(dict(islice(splits.numbering.items(), MAX_CLASSES)))
    layout = splits.layout.model_copy(update={"numbering": numbering})
    return _profile(replace(splits, layout=layout))


def _profile(splits: DatasetSplits) -> Profile:
    columns: dict[str, Column] = {}
    structure: Structure = None
    for shard_data in splits.parts():
        with users_code(f"cannot read {shard_data.name}"):
            example, structure = shard_data.take([0]), structure or shard_data.structure()
        if columns and input_columns(example) != input_columns(columns):
            raise InvalidInput(f"{shard_data.name} has other inputs than the rest of its dataset")
        for name, value in example.items():
            # A float in any file must not be cut to a whole number.
            if name not in columns or value.is_floating_point():
                columns[name] = Column(dtype=dtype_name(value.dtype), shape=list(value.shape[1:]))
    return Profile(
        rows={split: [each.rows for each in parts] for split, parts in splits.by_name.items()},
        columns=columns,
        layout=splits.layout,
        divide_by=splits.divide_by,
        normalisation=splits.reading.normalisation,
        structure=structure,
        text=splits.reading.text,
        task=splits.reading.task,
        preparation=splits.reading.preparation,
        holdout_mark=splits.holdout_mark,
        by_client=[
            k for k, parts in splits.by_name.items() if any(p.owner is not None for p in parts)
        ],
    )

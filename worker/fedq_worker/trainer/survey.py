"""Telling a coordinator what this site allows, and the sizes and types of a dataset."""

from fedq_common.data.columns import input_columns
from fedq_common.data.splits import DatasetSplits
from fedq_common.errors import InvalidInput, users_code
from fedq_common.forms import loading, policy
from fedq_common.tensors import dtype_name
from fedq_protos.forms import PolicyReport
from fedq_protos.surveys import Column, Profile, Survey, SurveyOutcome
from fedq_worker.trainer.datasets import DatasetCache
from fedq_worker.trainer_protocol import Setup


def splits_for(survey: Survey, dataset_cache: DatasetCache) -> DatasetSplits:
    assert survey.dataset
    asked = survey.dataset, survey.reading, survey.seed, survey.layout
    return dataset_cache.open_dataset(*asked, predicting=survey.layout is not None)


def answer(
    survey: Survey, setup: Setup, dataset_cache: DatasetCache, splits: DatasetSplits | None = None
) -> SurveyOutcome:
    allowed = (form for form in survey.recipes if not policy.refusal(form, setup.policy))
    unavailable = {
        form.factory.name: why for form in allowed if (why := loading.why_unavailable(form))
    }
    profile = _profile(splits or splits_for(survey, dataset_cache)) if survey.dataset else None
    terms = PolicyReport(**setup.policy.model_dump(), unavailable=unavailable)
    return SurveyOutcome(terms=terms, datasets=sorted(setup.datasets), profile=profile)


def _profile(splits: DatasetSplits) -> Profile:
    columns: dict[str, Column] = {}
    for shard_data in splits.parts():
        with users_code(f"cannot read {shard_data.name}"):
            example = shard_data.take([0])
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
    )

"""Telling a coordinator what this site allows, and the sizes and types of a dataset."""

from fedq_common.data.columns import input_columns
from fedq_common.data.splits import Holdings
from fedq_common.errors import InvalidInput, users_code
from fedq_common.forms import loading, policy
from fedq_common.tensors import dtype_name
from fedq_protos.forms import Terms
from fedq_protos.surveys import Column, Profile, Survey, Surveyed
from fedq_worker.trainer.datasets import Library
from fedq_worker.trainer_protocol import Setup


def holdings_for(survey: Survey, library: Library) -> Holdings:
    assert survey.dataset
    asked = survey.dataset, survey.reading, survey.seed, survey.layout
    return library.open_dataset(*asked, predicting=survey.layout is not None)


def answer(
    survey: Survey, setup: Setup, library: Library, holdings: Holdings | None = None
) -> Surveyed:
    allowed = (form for form in survey.recipes if not policy.refusal(form, setup.policy))
    unavailable = {
        form.factory.name: why for form in allowed if (why := loading.why_unavailable(form))
    }
    profile = _profile(holdings or holdings_for(survey, library)) if survey.dataset else None
    terms = Terms(**setup.policy.model_dump(), unavailable=unavailable)
    return Surveyed(terms=terms, datasets=sorted(setup.datasets), profile=profile)


def _profile(holdings: Holdings) -> Profile:
    columns: dict[str, Column] = {}
    for portion in holdings.portions():
        with users_code(f"cannot read {portion.name}"):
            example = portion.take([0])
        if columns and input_columns(example) != input_columns(columns):
            raise InvalidInput(f"{portion.name} has other inputs than the rest of its dataset")
        for name, value in example.items():
            # A float in any file must not be cut to a whole number.
            if name not in columns or value.is_floating_point():
                columns[name] = Column(dtype=dtype_name(value.dtype), shape=list(value.shape[1:]))
    return Profile(
        rows={split: [each.rows for each in parts] for split, parts in holdings.splits.items()},
        columns=columns,
        layout=holdings.layout,
        divide_by=holdings.divide_by,
    )

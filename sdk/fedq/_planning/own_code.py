"""Planning for the user's own step, loop or evaluation step: their batches, and what scores."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import torch
from torch import nn

from fedq._planning.data import DataSummary
from fedq._planning.meaning import kind_of_scores, require_fit
from fedq._planning.rehearsal.rehearsal import Rehearsal, blaming_own_code
from fedq._planning.signature import ModelSignature, Scoring, castings
from fedq_common import code
from fedq_common.data.columns import TARGET, WEIGHT, Call, input_columns
from fedq_common.data.structure import usual_structure
from fedq_common.errors import InvalidInput
from fedq_common.models import has_lazy_layers
from fedq_common.tensors import dtype_name
from fedq_common.training.lightning import defines
from fedq_common.training.losses import class_hits
from fedq_common.training.own_steps import Evaluated
from fedq_protos.job import Job
from fedq_protos.losses import Loss
from fedq_protos.model_spec import LIGHTNING, InputSpec, OwnCode
from fedq_protos.names import Code

_SCORING_KEYS = "name a train.loss that suits the model's output, or give [evaluate] step"


class Fit(NamedTuple):
    signature: ModelSignature
    # Why the job's loss cannot score the model, if it cannot.
    misfit: InvalidInput | None = None


def has_own_code(job: Job) -> bool:
    return bool(job.train.step or job.train.fit or job.evaluate.step)


def fit_of(
    job: Job, model: nn.Module, data: DataSummary, infer: Callable[[Scoring | None], ModelSignature]
) -> Fit:
    """The user's own training needs neither the job's loss nor a model that takes the inputs."""
    try:
        return Fit(infer(Scoring.of(job)))
    except InvalidInput as error:
        is_needed = job.train.loss != Loss() and not job.evaluate.step and not job.model.pretrained
        if is_needed or not (job.train.step or job.train.fit):
            raise
        misfit = error
    try:
        return Fit(infer(None), misfit)
    except InvalidInput:
        if has_lazy_layers(model):
            raise InvalidInput("the model has lazy layers; run it once in its factory") from None
    return Fit(ModelSignature(_as_stored(model, data), Call((), {}), False, None), misfit)


def _as_stored(model: nn.Module, data: DataSummary) -> InputSpec:
    casting = next(castings(model, data))
    if data.divide_by != 1 or data.normalisation or data.layout.features:
        return casting
    stored = {name: _widest(data, name) for name in casting.inputs}
    inputs = {k: casting.floats if v.is_floating_point else "int64" for k, v in stored.items()}
    return casting.model_copy(update={"inputs": inputs})


def _widest(data: DataSummary, column: str) -> torch.dtype:
    dtypes = (each.columns[column].dtype for each in data.samples if column in each.columns)
    return reduce(torch.promote_types, dtypes)


def own_code_of(job: Job, model: nn.Module, data: DataSummary, casting: InputSpec) -> OwnCode:
    """A dataset's items keep their types. A file's take the model's, as in the built-in loop."""
    train, columns = job.train, data.samples[0].columns
    dtypes = {name: dtype_name(_widest(data, name)) for name in columns}
    if data.is_text or not data.structure:
        for name in columns.keys() - input_columns(columns):
            is_float = name == WEIGHT or _widest(data, name).is_floating_point
            dtypes[name] = casting.floats if is_float else "int64"
        dtypes |= casting.inputs
    elif data.divide_by != 1 or data.normalisation:  # Files that have been through `collate`.
        dtypes |= casting.inputs
    if train.step == LIGHTNING:
        for method in ("training_step", "configure_optimizers"):
            if not (defines(model, method) and hasattr(model, "on_train_epoch_end")):
                raise InvalidInput(f'step = "lightning" needs a LightningModule with a {method}')
    return OwnCode(
        step="lightning" if train.step == LIGHTNING else _identified(train.step),
        fit=_identified(train.fit),
        args=train.args,
        structure=data.structure or usual_structure(columns),
        dtypes=dtypes,
    )


def _identified(name: str | None) -> Code | None:
    return code.identify(name) if name else None


def with_scoring(job: Job, rehearsal: Rehearsal, misfit: InvalidInput | None) -> Rehearsal:
    """With what is to score held-out data. docs/own-training.md gives the order of choice."""
    train, has_accuracy = job.train, rehearsal.signature.has_accuracy
    if function := _identified(job.evaluate.step):
        return _with_function(job, _changed(rehearsal, False, evaluate=function, has_loss=False))
    if train.step == LIGHTNING and defines(rehearsal.original, "validation_step"):
        if job.evaluate.metrics:
            _warn_of_prepared_inputs(job, rehearsal)
        return _changed(rehearsal, True, evaluate=LIGHTNING)
    if not misfit and (train.loss != Loss() or _learns_from_labels(job, rehearsal)):
        if rehearsal.summary.held_out:
            _warn_of_prepared_inputs(job, rehearsal)
        return _changed(rehearsal, has_accuracy, evaluate="loss")
    why = misfit or "the training does not use the labels"
    if job.evaluate.metrics:
        raise InvalidInput(f"evaluate.metrics: {_SCORING_KEYS} ({why})")
    if isinstance(train.step, str) and train.step != LIGHTNING:
        return _noting_state(job, _changed(rehearsal, False, evaluate="step"))
    if rehearsal.summary.held_out:
        raise InvalidInput(f"to score held-out data, {_SCORING_KEYS} ({why})")
    return _changed(rehearsal, False, evaluate="nothing")


def _changed(rehearsal: Rehearsal, has_accuracy: bool, **fields: object) -> Rehearsal:
    assert rehearsal.blueprint.own
    own = rehearsal.blueprint.own.model_copy(update=fields)
    return replace(
        rehearsal,
        blueprint=rehearsal.blueprint.model_copy(update={"own": own}),
        signature=rehearsal.signature._replace(has_accuracy=has_accuracy),
    )


def _learns_from_labels(job: Job, rehearsal: Rehearsal) -> bool:
    """An autoencoder's outputs would pass for a classifier's too."""
    batch = rehearsal.made_up_for_own_code()[-1]
    try:
        first, second = (
            rehearsal.trained_on(job, batch | {TARGET: labels})
            for labels in (batch[TARGET], (batch[TARGET] == 0).to(batch[TARGET].dtype))
        )
    except InvalidInput:  # The rehearsal will say whether that matters.
        return True
    return not all(first[name].equal(second[name]) for name in first)


def _warn_of_prepared_inputs(job: Job, rehearsal: Rehearsal) -> None:
    """Scaling would be missing from the scores. Augmentation should be, so this only warns."""
    batch, given = rehearsal.made_up_for_own_code()[-1], list[object]()
    with suppress(InvalidInput):
        rehearsal.trained_on(job, batch, lambda *args: given.extend(args[:1]))
    plain = [batch[name].double() for name in input_columns(batch)]
    firsts = [each.double() for each in given if isinstance(each, torch.Tensor)]
    if firsts and not any(first.equal(each) for first in firsts for each in plain):
        warnings.warn(
            "your training changes the inputs before it calls the model, but held-out data is "
            "scored on them as they are; if scoring needs that change too, give [evaluate] step",
            stacklevel=2,
        )


def _noting_state(job: Job, rehearsal: Rehearsal) -> Rehearsal:
    """A step that reads what a client has kept cannot be scored without one."""
    with rehearsal.scoring_trial(job) as (run, asked):
        run()
        by_client = not asked().isdisjoint({"state", "client"})
    return _changed(rehearsal, rehearsal.signature.has_accuracy, scores_by_client=by_client)


def _with_function(job: Job, rehearsal: Rehearsal) -> Rehearsal:
    with rehearsal.scoring_trial(job) as (run, _), blaming_own_code(f"{job.evaluate.step} fails"):
        evaluated: Evaluated = run()
        kind = evaluated.pair and kind_of_scores(
            evaluated.pair[0], lambda: run(gradients=True).pair[0]
        )
    loss, has_loss = job.train.loss, False
    is_classifier = bool(evaluated.pair) and class_hits(*evaluated.pair) is not None  # type: ignore[misc]
    if evaluated.pair and loss.name != "model":
        # The default loss is nobody's choice, unless fedq trains by it.
        has_loss = loss != Loss() or (is_classifier and kind != "probabilities")
    if has_loss and loss.is_built_in:
        require_fit(kind, loss.name)
    blueprint = rehearsal.blueprint.model_copy(
        update={"gives_probabilities": kind == "probabilities"}
    )
    rehearsal = _changed(replace(rehearsal, blueprint=blueprint), True, has_loss=has_loss)
    return _noting_state(job, rehearsal)

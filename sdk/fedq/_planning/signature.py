"""Finding out, before any training, whether the model, the data and the loss go together."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice, product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedq._models.borrowing import borrowed, copy_of, keeping_random_state
from fedq._models.observing import Sketch
from fedq._models.trials import run
from fedq._planning.data import DataSummary, Sample, made_up_like
from fedq._planning.meaning import Meaning, ScoreKind, misplaced_classes
from fedq_common import code
from fedq_common.data.casting import CLASS_AXES, cast, cast_inputs, cast_targets, labels_in
from fedq_common.data.columns import TARGET, Call, call_for, input_columns
from fedq_common.data.splits import blaming
from fedq_common.errors import InvalidInput, user_error, users_code
from fedq_common.models import grown, has_lazy_layers, materialise, shapes_of
from fedq_common.tensors import Tensors, dtype_name, slices
from fedq_common.training.losses import Objective, objective, scores_in
from fedq_protos.data import PAD
from fedq_protos.job import Job
from fedq_protos.model_spec import CallStyle, InputSpec, LossOptions
from fedq_protos.names import Code

_MAX_TRIALS = 32
_BY_CLASS = ("cross_entropy", "token_classes", "next_token")
_FOR_PRETRAINED = "; list them as data.classes"
_CHECKED_LABELS = 2**22


class Scoring(NamedTuple):
    """A job's loss, as workers are told it."""

    loss: Code | str
    entry: str | int | None = None
    options: LossOptions = LossOptions()
    ignore_index: int | None = None

    @classmethod
    def of(cls, job: Job) -> "Scoring":
        given = job.train.loss
        loss = (
            {"mse": "l2"}.get(given.name, given.name)
            if given.is_built_in
            else code.identify(given.name)
        )
        pos_weight = (
            [given.pos_weight] if isinstance(given.pos_weight, int | float) else given.pos_weight
        )
        options = LossOptions(  # Balanced weights are added once the holders have counted.
            label_smoothing=given.label_smoothing or 0,
            weight=given.weight if isinstance(given.weight, list) else None,
            pos_weight=pos_weight if isinstance(pos_weight, list) else None,
        )
        return cls(loss, job.model.output, options, given.ignore_index)

    def objective(self) -> Objective:
        with users_code("cannot make the loss"):
            return objective(self.loss, self.entry, self.options)


class ModelSignature(NamedTuple):
    casting: InputSpec
    # It has no arguments if only the user's own code can call the model.
    example: Call
    has_accuracy: bool
    # None if the output has no tensor to score.
    scores: ScoreKind | None
    # The built-in loss that the model's own equals.
    like: str | None = None


@torch.no_grad()
def infer_signature(
    model: nn.Module,
    summary: DataSummary,
    scoring: Scoring | None,
    known: InputSpec | None = None,
    *,
    is_private: bool = False,
) -> ModelSignature:
    """The model gains only what a first call makes, such as the weights of lazy layers.

    `known` is how a stored graph takes its inputs. Without `scoring`, labels are not looked at.
    """
    shapes, first = shapes_of(model), summary.samples[0]
    # This model is shipped, so with private records not even what cannot be undone may stay in it.
    is_copied = is_private or has_lazy_layers(model)
    with keeping_random_state(), borrowed(copy_of(model) if is_copied else model) as stand_in:
        signature = _signature_of(stand_in.eval(), summary, scoring, known)
        made = {name: Sketch.of(each) for name, each in grown(stand_in, shapes).items()}
    casting = signature.casting
    if made:
        other = (made_up_like(first, seed=1) if is_private else first).without_first_row()
        materialise(model, lambda: _output(model, other, casting, scoring))
        _require_same_start(made, grown(model, shapes))
    if not is_private:
        return signature
    return signature._replace(example=_call(made_up_like(first), casting, scoring))


def _require_same_start(made: Mapping[str, Sketch], again: Tensors) -> None:
    for name, sketch in made.items():
        if name not in again or not sketch.is_like(Sketch.of(again[name])):
            raise InvalidInput(
                f"the model makes or resizes {name} from the batches that it sees, so no two "
                "clients would agree on it. Give it its final shape when the model is built, "
                "perhaps by calling it once, or register it with persistent=False to have it "
                "reset for each client"
            )


def _signature_of(
    model: nn.Module, summary: DataSummary, scoring: Scoring | None, known: InputSpec | None
) -> ModelSignature:
    if scoring:
        scoring.objective()
        for sample in summary.samples:
            _require_labels(sample)
    casting = known or _choose_casting(model, summary, scoring)
    casting = casting.model_copy(update=_preparation(model, summary, scoring))
    if not scoring:
        return ModelSignature(casting, _call(summary.samples[0], casting, None), False, None)
    loss, entry, like = scoring.loss, scoring.entry, None
    if loss == "model":
        like = _built_in_like(model, _call(summary.samples[0], casting, scoring), entry)
        scoring = scoring._replace(options=LossOptions(like=like))
    checked_as = {"token_classes": "next_token"}.get(like, like) if like in _BY_CLASS else loss
    its_objective = scoring.objective()
    for sample in reversed(summary.samples):
        output = _output(model, sample, casting, scoring)
        shape = _output_shape(output, loss, entry)
        casting = casting.model_copy(update={"output_shape": shape})
        if isinstance(checked_as, str) and checked_as != "model":
            _check_output(scores_in(output, entry), sample.columns[TARGET], checked_as, summary)
        with blaming(sample.source):
            batch = cast(sample.columns, casting, loss)
        _check_loss(its_objective, output, batch, sample.source)
    example = its_objective.call(batch, casting.call)
    meaning = Meaning(model, example, its_objective, output, batch)
    kind = None if shape is None else meaning.check(loss)
    for table in summary.tables if summary.collate in (None, PAD) else ():
        labels = table.columns[TARGET]
        with blaming(table.source):
            for part in slices(table.rows, max(1, _CHECKED_LABELS // labels[0].size)):
                cast_targets(torch.tensor(labels[part]), casting, checked_as)
    return ModelSignature(casting, example, meaning.has_accuracy(loss), kind, like)


def _require_labels(sample: Sample) -> None:
    with blaming(sample.source):
        if labels_in(sample.columns) is None:
            raise InvalidInput(
                "it has no labels. A file needs an array named y, and a dataset's items are "
                '(x, y), (x, y, weight) or a dict with the key "labels"; '
                "to do without, give train.step"
            )


def _preparation(
    model: nn.Module, summary: DataSummary, scoring: Scoring | None
) -> dict[str, object]:
    """The fields of an `InputSpec` that follow from the job, and not from trying the model."""
    padding = getattr(getattr(model, "config", None), "pad_token_id", None)
    is_padded = summary.is_text or summary.collate == PAD
    return {
        "divide_by": summary.divide_by,
        "normalisation": summary.normalisation,
        "ignore_index": scoring and scoring.ignore_index,
        "padding_token": padding
        if is_padded and isinstance(padding, int) and padding > 0
        else None,
    }


def _built_in_like(model: nn.Module, call: Call, entry: str | int | None) -> str | None:
    """Found by value. It tells which label goes with which output, and how batches are weighed."""
    labels, gaps = call.kwargs["labels"], {}
    if not labels.is_floating_point():  # They differ from their neighbours, so that a shift shows.
        labels = (torch.arange(labels.numel()) % 3 % 2).view(labels.shape)
    try:
        output = run(model, Call(call.args, call.kwargs | {"labels": labels}))
        own = objective("model").loss(output, {TARGET: labels})
    except Exception:  # The real batch will show what is wrong.
        return None
    for name in _BY_CLASS if not labels.is_floating_point() else ("bce", "l2"):
        with suppress(Exception):
            ours = objective(name, "logits" if entry is None else entry).loss(
                output, {TARGET: labels}
            )
            tolerance = max(1e-5, 4 * torch.finfo(ours.dtype).eps)
            if (gap := abs(ours.item() / own.item() - 1)) < tolerance:
                gaps[name] = gap
    return min(gaps, key=gaps.__getitem__, default=None)


def _choose_casting(model: nn.Module, summary: DataSummary, scoring: Scoring | None) -> InputSpec:
    errors = []
    for casting in islice(castings(model, summary), _MAX_TRIALS):
        try:
            _output(model, summary.samples[0], casting, scoring)
            return casting
        except InvalidInput as error:
            errors.append(error)
    raise errors[0]


def castings(model: nn.Module, summary: DataSummary) -> Iterator[InputSpec]:
    """The ways in which the model might take these columns, the likeliest first."""
    dtypes = (each.dtype for each in model.parameters() if each.is_floating_point())
    floats = dtype_name(next(dtypes, torch.float32))
    # Whole numbers are tokens to a model that looks them up, and otherwise plain features.
    looks_up = any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in model.modules())
    names, choices = input_columns(summary.samples[0].columns), {}
    for name in names:
        stored = {
            sample.columns[name].dtype for sample in summary.samples if name in sample.columns
        }
        whole = "bool" if stored == {torch.bool} else "int64"
        # Attention takes a mask of floats too, but adds it to the scores and so hides nothing.
        is_mask = whole == "bool" and len(names) > 1
        choices[name] = [whole, floats] if looks_up or is_mask else [floats, whole]
        # Files may differ in type, and a float among them must not be cut to a whole number.
        if any(dtype.is_floating_point for dtype in stored):
            choices[name] = [floats]
    by_name = not all(name[2:].isdigit() or not name[2:] for name in choices)
    styles: list[CallStyle] = ["keywords", "dict"] if by_name else ["positional"]
    for chosen, style in product(product(*choices.values()), styles):
        if (summary.divide_by == 1 and not summary.normalisation) or floats in chosen:
            inputs = dict(zip(choices, chosen, strict=True))
            casting = InputSpec(inputs=inputs, floats=floats, call=style)
            yield casting.model_copy(update=_preparation(model, summary, None))


def _call(sample: Sample, casting: InputSpec, scoring: Scoring | None) -> Call:
    with blaming(sample.source):
        if not (scoring and scoring.loss == "model"):
            return call_for(cast_inputs(sample.columns, casting), casting.call)
        casting = casting.model_copy(update={"ignore_index": scoring.ignore_index})
        return objective("model").call(cast(sample.columns, casting, "model"), casting.call)


def _output(model: nn.Module, sample: Sample, casting: InputSpec, scoring: Scoring | None) -> Any:
    call, inputs = _call(sample, casting, scoring), {k: sample.columns[k] for k in casting.inputs}
    try:
        return run(model, call)
    except Exception as error:
        shapes = ", ".join(
            f"{tuple(each.shape[1:])}{f' in {name}' if name[1:] else ''}"
            for name, each in inputs.items()
        )
        raise user_error(
            f"the model does not fit {sample.source}, whose examples have shape {shapes}", error
        ) from error


def _output_shape(output: Any, loss: Code | str, entry: str | int | None) -> list[int] | None:
    try:
        return list(scores_in(output, entry).shape[1:])
    except InvalidInput:
        if (
            isinstance(loss, Code) or loss == "model"
        ) and entry is None:  # The user's own loss takes anything.
            return None
        raise


def _check_output(scores: Tensor, y: Tensor, loss: str, summary: DataSummary) -> None:
    named = len(summary.layout.classes or [])
    if named and (loss in ("l2", "l1") or (loss == "bce" and named > 2)):
        raise InvalidInput(f'the labels are {named} classes; use loss = "cross_entropy"')
    if loss not in CLASS_AXES:
        return
    classes = scores.shape[1:][CLASS_AXES[loss]] if scores.ndim > 1 else 1
    if classes == 1:
        raise InvalidInput(
            f'the model has one output, but {loss} needs one for each class; use loss = "bce" '
            'for two classes or "l2" for regression'
        )
    if named > classes:
        raise InvalidInput(
            f"the model has {classes} outputs, but the data has {named} classes"
            + _FOR_PRETRAINED * summary.is_text
        )
    if loss != "next_token" and scores.shape[1:-1] == y.shape[1:] != scores.shape[2:]:
        raise misplaced_classes(scores, loss)


def _check_loss(scoring: Objective, output: Any, batch: Tensors, source: str) -> None:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Using a target size")  # Torch would broadcast.
            loss, _ = scoring.loss(output, batch), scoring.hits(output, batch)
    except InvalidInput as error:
        raise InvalidInput(f"the model does not fit {source}: {error}") from error
    except Exception as error:
        raise user_error(f"the loss does not fit the model's output and {source}", error) from error
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise InvalidInput("the loss must return a tensor of one value, the mean over the batch")

"""Finding out, before any training, whether the model, the data and the loss go together."""

import warnings
from collections.abc import Iterator, Mapping
from itertools import islice, product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedq._models.borrowing import borrowed, copy_of, keeping_random_state
from fedq._models.observing import Sketch
from fedq._planning.data import DataSummary, Sample, made_up_like
from fedq._planning.meaning import Meaning, ScoreKind, misplaced_classes
from fedq_common.data.casting import CLASS_AXES, cast, cast_inputs, cast_targets
from fedq_common.data.columns import TARGET, Call, call_for, input_columns
from fedq_common.data.splits import blaming
from fedq_common.errors import InvalidInput, user_error, users_code
from fedq_common.models import grown, has_lazy_layers, materialise, shapes_of
from fedq_common.tensors import Tensors, dtype_name, slices
from fedq_common.training.losses import Objective, objective, scores_in
from fedq_protos.names import Code
from fedq_protos.tasks import CallStyle, InputSpec

_MAX_TRIALS = 32
_CHECKED_LABELS = 2**22


class ModelSignature(NamedTuple):
    casting: InputSpec
    example: Call
    has_accuracy: bool
    # None if the output has no tensor to score.
    scores: ScoreKind | None


@torch.no_grad()
def infer_signature(
    model: nn.Module,
    summary: DataSummary,
    loss: Code | str,
    entry: str | int | None,
    known: InputSpec | None = None,
    *,
    is_private: bool = False,
) -> ModelSignature:
    """The model gains only what a first call makes, such as the weights of lazy layers.

    `known` is how a stored graph takes its inputs.
    """
    shapes, first = shapes_of(model), summary.samples[0]
    # This model is shipped, so with private records not even what cannot be undone may stay in it.
    is_copied = is_private or has_lazy_layers(model)
    with keeping_random_state(), borrowed(copy_of(model) if is_copied else model) as stand_in:
        signature = _signature_of(stand_in.eval(), summary, loss, entry, known)
        made = {name: Sketch.of(each) for name, each in grown(stand_in, shapes).items()}
    casting = signature.casting
    if made:
        other = (made_up_like(first, seed=1) if is_private else first).without_first_row()
        materialise(model, lambda: _output(model, other, casting))
        _require_same_start(made, grown(model, shapes))
    if not is_private:
        return signature
    inputs = cast_inputs(made_up_like(first).columns, casting)
    return signature._replace(example=call_for(inputs, casting.call))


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
    model: nn.Module,
    summary: DataSummary,
    loss: Code | str,
    entry: str | int | None,
    known: InputSpec | None,
) -> ModelSignature:
    with users_code("cannot make the loss"):
        scoring = objective(loss, entry)
    casting = (
        known.model_copy(update={"divide_by": summary.divide_by})
        if known
        else _choose_casting(model, summary)
    )
    for sample in reversed(summary.samples):
        output = _output(model, sample, casting)
        shape = _output_shape(output, loss, entry)
        casting = casting.model_copy(update={"output_shape": shape})
        if isinstance(loss, str):
            _check_output(scores_in(output, entry), sample.columns[TARGET], loss, summary)
        with blaming(sample.source):
            batch = cast(sample.columns, casting, loss)
        _check_loss(scoring, output, batch, sample.source)
    example = call_for(batch, casting.call)
    meaning = Meaning(model, example, scoring, output, batch)
    kind = None if shape is None else meaning.check(loss)
    for table in summary.tables:
        labels = table.columns[TARGET]
        with blaming(table.source):
            for part in slices(table.rows, max(1, _CHECKED_LABELS // labels[0].size)):
                cast_targets(torch.tensor(labels[part]), casting, loss)
    return ModelSignature(casting, example, meaning.has_accuracy(loss), kind)


def _choose_casting(model: nn.Module, summary: DataSummary) -> InputSpec:
    errors = []
    for casting in islice(_castings(model, summary), _MAX_TRIALS):
        try:
            _output(model, summary.samples[0], casting)
            return casting
        except InvalidInput as error:
            errors.append(error)
    raise errors[0]


def _castings(model: nn.Module, summary: DataSummary) -> Iterator[InputSpec]:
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
        if summary.divide_by == 1 or floats in chosen:
            inputs = dict(zip(choices, chosen, strict=True))
            yield InputSpec(inputs=inputs, floats=floats, divide_by=summary.divide_by, call=style)


def _output(model: nn.Module, sample: Sample, casting: InputSpec) -> Any:
    with blaming(sample.source):
        inputs = {name: each.clone() for name, each in cast_inputs(sample.columns, casting).items()}
    args, kwargs = call_for(inputs, casting.call)
    try:
        return model(*args, **kwargs)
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
        if isinstance(loss, Code) and entry is None:  # The user's own loss takes anything.
            return None
        raise


def _check_output(scores: Tensor, y: Tensor, loss: str, summary: DataSummary) -> None:
    named = len(summary.layout.classes or [])
    if named and (loss == "l2" or (loss == "bce" and named > 2)):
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
        raise InvalidInput(f"the model has {classes} outputs, but the data has {named} classes")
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

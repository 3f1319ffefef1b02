"""The first form that every site accepts and that carries the model faithfully."""

import hashlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from fedq._models.arithmetic import check_graph
from fedq._models.borrowing import borrowed, keeping_random_state
from fedq._models.capturing import capture
from fedq._models.obstacles import copying_obstacles, obstacles
from fedq._models.pickling import hollow_pickle, hollow_script
from fedq._models.recipes import library_recipes
from fedq._models.round_trip import ModelFails, RoundTrip, Unshippable, described
from fedq._models.trials import tensors_of, with_tensors
from fedq_common.data.columns import Call
from fedq_common.errors import InvalidInput
from fedq_common.forms.code_form import PYTHON
from fedq_common.forms.policy import kind_refusal, refusal
from fedq_common.forms.program import program_bytes
from fedq_common.models import parts_of
from fedq_protos.forms import CodeForm, Form, FormName, GraphForm, PolicyReport, RecipeForm
from fedq_protos.model_spec import Arithmetic
from fedq_protos.names import Blob

__all__ = ["PackedModel", "choose_form", "library_recipes"]

_PLAIN = Arithmetic()
_WAY_OUT = (
    "Remove one of these causes. Any model can travel as a factory that the sites install and "
    'list in policy.allow, or as code where they add "code" to policy.models.'
)


class PackedModel(NamedTuple):
    form: Form
    contents: dict[Blob, bytes]


class _Candidate(NamedTuple):
    kind: FormName
    label: str
    pack: Callable[[], PackedModel]


def choose_form(
    model: nn.Module,
    example: Call,
    *,
    factory: RecipeForm | None,
    sites: Mapping[str, PolicyReport],
    seed: int,
    only: FormName | None = None,
    arithmetic: Arithmetic = _PLAIN,
    rehearse: Callable[[PackedModel], None] = lambda packed: None,
    freeze: Sequence[str] = (),
    calls_only_forward: bool = True,
) -> PackedModel:
    """With no `sites`, the workers trust the job. `example` has a batch of two rows or more,
    or no argument at all if only the user's own code can call the model.

    `rehearse` has the last word, and raises Unshippable if another form might do better.
    """
    parts_of(model)  # Refuses a state dict that could not follow any form.
    trip = RoundTrip(model, _on_the_cpu(example), seed)
    reasons = []
    # The trials' warnings would be about calls that the user never made.
    with keeping_random_state(), torch.enable_grad(), warnings.catch_warnings(action="ignore"):
        candidates = list(_candidates(trip, library_recipes(model, factory, freeze)))
        if not calls_only_forward:  # A graph has no other method, and its layers cannot be called.
            candidates.sort(key=lambda each: each.kind == "graph")
        for kind, label, pack in candidates:
            if only not in (None, kind):
                continue
            try:
                _ask(sites, partial(kind_refusal, kind))
                packed = pack()
                _ask(sites, partial(refusal, packed.form))
                if packed.form == factory:
                    trip.check_own_factory(packed.form)
                else:
                    trip.check(*packed)
                if kind == "graph":
                    check_graph(trip, *packed, arithmetic)
            except ModelFails:
                raise
            except Exception as error:
                reasons.append(f"- as {label}: {described(error)}")
                continue
            try:
                rehearse(packed)
            except Unshippable as error:
                reasons.append(f"- as {label}: {error}")
            else:
                return packed
    raise InvalidInput("\n".join(["the model cannot be sent to the workers:", *reasons, _WAY_OUT]))


def _on_the_cpu(example: Call) -> Call:
    return with_tensors(example, [tensor.detach().cpu() for tensor in tensors_of(example)])


def _ask(
    sites: Mapping[str, PolicyReport], objection: Callable[[PolicyReport], str | None]
) -> None:
    refusals = [
        f"site {name!r} refuses: {reason}"
        for name, terms in sites.items()
        if (reason := objection(terms))
    ]
    if refusals:
        raise Unshippable("; ".join(refusals))


def _candidates(trip: RoundTrip, recipes: list[RecipeForm]) -> Iterator[_Candidate]:
    for recipe in recipes:
        yield _Candidate(
            "recipe", f"the recipe {recipe.factory.name}", partial(PackedModel, recipe, {})
        )
    if not recipes:
        yield _Candidate("recipe", "a recipe", _no_recipe)
    yield _Candidate("graph", "a graph", partial(_as_graph, trip))
    yield _Candidate("code", "code", partial(_as_code, trip.model, trip.example))


def _no_recipe() -> PackedModel:
    raise Unshippable("no factory is known that builds it")


def _as_graph(trip: RoundTrip) -> PackedModel:
    if isinstance(trip.model, torch.jit.ScriptModule):
        raise Unshippable("it is TorchScript; hand over the module that it was made from")
    if not trip.try_original():
        raise Unshippable("a graph holds only forward, which does not take the examples' inputs")
    stretches = trip.stretches
    with borrowed(trip.model) as model:
        for obstacle in obstacles(model, trip.example):
            raise Unshippable(obstacle)
        program, constants = capture(model, trip.example, stretches)
        content = program_bytes(program, constants)
    form = GraphForm(program=_blob(content), operators=program.operators())
    return PackedModel(form, {form.program: content})


def _as_code(original: nn.Module, example: Call) -> PackedModel:
    for obstacle in copying_obstacles(original, example):
        raise Unshippable(obstacle)
    with borrowed(original) as model:
        if isinstance(model, torch.jit.ScriptModule):
            content = hollow_script(model)
            form = CodeForm(format="torchscript", module=_blob(content))
        else:
            content = hollow_pickle(model)
            form = CodeForm(format="pickle", module=_blob(content), python=PYTHON)
    return PackedModel(form, {form.module: content})


def _blob(content: bytes) -> Blob:
    return Blob(sha256=hashlib.sha256(content).hexdigest(), size=len(content))

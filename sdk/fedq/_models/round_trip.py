"""Loading a form as a worker would, and comparing the result with the original.

Beside the original, only one copy of the weights is in memory at a time.
"""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn

from fedq._models.borrowing import borrowed, rewinding
from fedq._models.observing import Observation, first_difference, observe, observe_output
from fedq._models.trials import Stretch, Trial, run, stretches_of, tensors_of, trials_for
from fedq_common.data.columns import Call
from fedq_common.errors import InvalidInput, one_line, users_line
from fedq_common.forms.graph_form import WrongShape
from fedq_common.forms.loading import load_model
from fedq_common.models import has_lazy_layers, materialise, seed_globals
from fedq_common.tensors import Spec, mismatches
from fedq_protos.forms import Form
from fedq_protos.names import Blob


class Unshippable(Exception):
    """This form cannot carry this model. Another may."""


class ModelFails(InvalidInput):
    """The original itself, so no form will do."""

    def __init__(self, error: Exception) -> None:
        super().__init__(f"the model fails on an example batch: {described(error)}")


def described(error: Exception) -> str:
    text = str(error) if isinstance(error, Unshippable | InvalidInput) else one_line(error)
    place = users_line(error)
    return text.partition("\n")[0] + (f" ({place})" if place else "")


def load_form(form: Form, contents: Mapping[Blob, bytes], seed: int, example: Call) -> nn.Module:
    """As a worker does, but for the values in its state dict."""
    with TemporaryDirectory() as folder:
        for blob, content in contents.items():
            Path(folder, blob.sha256).write_bytes(content)
        model = load_model(form, lambda blob: Path(folder, blob.sha256), seed)
    if has_lazy_layers(model):
        materialise(model, lambda: run(model, example))
    return model


class RoundTrip:
    """Holds the original's results on trial batches, and compares a shipped form with them."""

    def __init__(self, model: nn.Module, example: Call, seed: int) -> None:
        self.model, self.example, self._seed = model, example, seed
        self._expected: list[tuple[Trial, list[Observation]]] = []

    @cached_property
    def stretches(self) -> list[Stretch]:
        with borrowed(self.model) as model:
            return stretches_of(model, self.example)

    def try_original(self) -> list[tuple[Trial, list[Observation]]]:
        """The trials that the original can do, and what it does in them."""
        if self._expected or not tensors_of(self.example):
            return self._expected
        expected = self._expected
        trials = trials_for(self.example, self.stretches)
        with borrowed(self.model) as model:
            for trial in trials:
                try:
                    expected.append((trial, observe(model, trial)))
                except Exception as error:
                    if trial is trials[0]:
                        raise ModelFails(error) from error
        return expected

    def shipped(self, form: Form, contents: Mapping[Blob, bytes]) -> nn.Module:
        """As a worker would have it."""
        shipped = load_form(form, contents, self._seed, self.example)
        self._take_weights(shipped)
        return shipped

    def check(self, form: Form, contents: Mapping[Blob, bytes]) -> None:
        expected = self.try_original()
        shipped = self.shipped(form, contents)
        for trial, observations in expected:
            try:
                found = observe(shipped, trial)
            except Exception as error:
                if trial.is_stretched and isinstance(error, WrongShape):
                    continue  # A graph may refuse a length, as long as it gets none wrong.
                raise Unshippable(f"it fails {trial.where}: {described(error)}") from error
            for training, ours, theirs in zip(trial.modes, observations, found, strict=True):
                if difference := first_difference(ours, theirs):
                    mode = "train" if training else "eval"
                    raise Unshippable(f"{trial.where}, in {mode} mode, {difference}")

    def check_own_factory(self, form: Form) -> None:
        """The code is the same, so this only looks for edits made after the factory ran."""
        found = self._output_of_rebuilt(form)
        with borrowed(self.model) as model:
            try:
                expected = self._output_of(model)
            except Exception as error:
                raise ModelFails(error) from error
        if difference := first_difference(expected, found):
            raise Unshippable(f"the factory builds another model: {difference}")

    def _output_of_rebuilt(self, form: Form) -> Observation:
        rebuilt = load_form(form, {}, self._seed, self.example)
        self._take_weights(rebuilt)
        ours, theirs = _layers(self.model), _layers(rebuilt)
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                raise Unshippable(
                    f"the factory builds another model: its layer {name!r} is "
                    f"{theirs.get(name, 'missing')}, not {ours.get(name, 'missing')}"
                )
        with rewinding(rebuilt):  # It may have layers in common with the original.
            return self._output_of(rebuilt)

    @torch.no_grad()
    def _output_of(self, model: nn.Module) -> Observation:
        if not tensors_of(self.example):
            return {}
        seed_globals(self._seed)
        seen = observe_output(run(model.eval(), self.example))
        return {name: value for name, value in seen.items() if not isinstance(value, str)}

    @torch.no_grad()
    def _take_weights(self, shipped: nn.Module) -> None:
        ours, theirs = (each.state_dict(keep_vars=True) for each in (self.model, shipped))
        specs = ({name: Spec.of(t) for name, t in each.items()} for each in (ours, theirs))
        for problem in mismatches(*specs).values():
            raise Unshippable(f"it gives another model, whose {problem}")
        our_roles, their_roles = _roles(ours), _roles(theirs)
        for name, role in our_roles.items():
            if (other := their_roles[name]) != role:
                raise Unshippable(f"it gives another model, whose {name!r} is {other}, not {role}")
            theirs[name].copy_(ours[name])


def _roles(state: Mapping[str, Tensor]) -> dict[str, str]:
    first_names: dict[Tensor, str] = {}
    roles = {}
    for name, tensor in state.items():
        if (first := first_names.setdefault(tensor, name)) != name:
            roles[name] = f"tied to {first!r}"
        else:
            roles[name] = "trained" if tensor.requires_grad else "fixed"
    return roles


def _layers(model: nn.Module) -> dict[str, str]:
    """With the settings of torch's own layers, since eval mode hides such as a dropout rate."""
    return {
        name: f"{type(layer).__name__}({layer.extra_repr()})"
        if type(layer).__module__.startswith("torch.nn.")
        else type(layer).__name__
        for name, layer in model.named_modules()
    }

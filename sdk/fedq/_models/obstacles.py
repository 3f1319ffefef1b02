"""What a graph would lose without a word. Some of it shows in no short comparison."""

import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from fedq._models.borrowing import borrowed, rewinding
from fedq._models.trials import leaves, run
from fedq_common.data.columns import Call
from fedq_common.shared_memory import overlapping
from fedq_common.snapshots import Snapshot

_HOOK_ADVICE = "for a gradient that differs from the value, combine x and x.detach()"


def obstacles(model: nn.Module, example: Call) -> Iterator[str]:
    for name, module in model.named_modules():
        if module._backward_hooks or module._backward_pre_hooks:
            yield f"a graph would lose the backward hook on {name or 'the model'}; {_HOOK_ADVICE}"
    yield from copying_obstacles(model, example)
    for training in (True, False):
        with rewinding(model):
            yield from _obstacles_in_calls(model.train(training), example)


def copying_obstacles(model: nn.Module, example: Call) -> Iterator[str]:
    """A pickle loses these too."""
    for name, parameter in model.named_parameters():
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            yield f"it would lose the backward hook on {name}; register that in a factory"
    held = Snapshot({"": model}, without_values=None).tensors
    names = {each.live: each.name for each in held if each.live.is_leaf}
    pairs = [pair for pair in overlapping(names) if any(each.requires_grad for each in pair)]
    replaced = _replaced_by_a_call(model, example) if pairs else set()
    for first, second in pairs:
        if replaced.isdisjoint([names[first], names[second]]):
            yield (
                f"{names[first]} and {names[second]} share their memory, and would no longer be "
                "tied; use one parameter in both places, as in linear(x, weight.t())"
            )


def _replaced_by_a_call(original: nn.Module, example: Call) -> set[str]:
    """Such as the weight under spectral_norm, which is a view only until then."""
    with borrowed(original) as model:
        snapshot = Snapshot({"": model}, without_values=None)
        run(model, example)
        parameters = {name for name, _ in model.named_parameters()}
        return {change.name for change in snapshot.changes()} - parameters


def _obstacles_in_calls(model: nn.Module, example: Call) -> Iterator[str]:
    generators = _python_generators(model)
    with _HookWatch() as watch:
        output = run(model, example)
    if watch.saw_hook:
        yield f"a graph would lose the backward hook that forward registers; {_HOOK_ADVICE}"
    for name in _custom_functions(output):
        advice = "pass use_reentrant=False" if name == "CheckpointFunction" else _HOOK_ADVICE
        yield f"a graph would lose the backward of the autograd.Function {name}; {advice}"
    if _python_generators(model) != generators:
        yield "a graph would repeat one draw from random or NumPy; draw with torch.rand"
    # Between the first call and the second, since it is harmless to note a size.
    snapshot = Snapshot({"self": model}, without_values=None)
    run(model, example)
    for name, _, value in snapshot.changes():
        if isinstance(value, int | float | np.number):
            yield f"a graph would freeze {name}, which each call changes; keep it in a buffer"


class _HookWatch(TorchFunctionMode):
    saw_hook = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.saw_hook |= func is Tensor.register_hook
        return func(*args, **(kwargs or {}))


def _custom_functions(output: Any) -> Iterator[str]:
    waiting: list[Any] = [leaf.grad_fn for _, leaf in leaves(output) if isinstance(leaf, Tensor)]
    seen = {None}
    while waiting:
        if (node := waiting.pop()) in seen:
            continue
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]
        name = type(node).__name__.removesuffix("Backward")
        if isinstance(node, BackwardCFunction) and name != "CondAutogradOp":  # A graph has cond.
            yield name


def _python_generators(model: nn.Module) -> list[Any]:
    states = [random.getstate(), repr(np.random.get_state())]
    for _, value in _attributes(model):
        if type(value) is random.Random:
            states.append(value.getstate())
        elif isinstance(value, np.random.Generator):
            states.append(repr(value.bit_generator.state))
        elif isinstance(value, np.random.RandomState):
            states.append(repr(value.get_state()))
    return states


def _attributes(model: nn.Module) -> Iterator[tuple[str, Any]]:
    for path, module in model.named_modules(prefix="self"):
        for name, value in vars(module).items():
            yield f"{path}.{name}", value

"""The calls on which a shipped model must agree with the original."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fedq._models.borrowing import rewinding
from fedq_common.data.columns import Call


class Stretch(NamedTuple):
    """An axis, other than the batch's, on which some inputs may take another length together."""

    axis: int
    inputs: tuple[int, ...]


class Trial(NamedTuple):
    where: str
    call: Call
    # The mode of each of a series of calls: True is train.
    modes: tuple[bool, ...]
    is_stretched: bool = False
    has_gradients: bool = True


def tensors_of(call: Call) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(call) if isinstance(leaf, Tensor)]


def with_tensors(call: Call, tensors: list[Tensor]) -> Call:
    supply = iter(tensors)
    changed: Call = tree_map_only(Tensor, lambda _: next(supply), call)
    return changed


def run(model: nn.Module, call: Call) -> Any:
    """On copies, since a model may change its input in place."""
    args, kwargs = with_tensors(call, [tensor.clone() for tensor in tensors_of(call)])
    return model(*args, **kwargs)


def leaves(output: Any, name: str = "output") -> Iterator[tuple[str, Any]]:
    if isinstance(output, Mapping):
        for key, value in output.items():
            yield from leaves(value, f"{name}[{key!r}]")
    elif isinstance(output, tuple | list):
        yield from leaves(dict(enumerate(output)), name)
    else:
        yield name, output


def trials_for(example: Call, stretches: list[Stretch]) -> list[Trial]:
    rows = len(tensors_of(example)[0])
    other = 5 if rows == 3 else 3
    return [
        Trial("on the example batch", example, (True, True, False)),
        Trial("at batch size 1", with_rows(example, 1), (True,)),
        Trial("at batch size 1", with_rows(example, 1), (False,)),
        Trial("without gradients", example, (False,), has_gradients=False),
        Trial(f"at batch size {other}", with_rows(example, other), (True, False)),
        *(
            Trial(f"at another length of axis {s.axis}", stretched(example, s), (True, False), True)
            for s in stretches
        ),
    ]


def with_rows(call: Call, rows: int) -> Call:
    return with_tensors(call, [_resized(tensor, 0, rows) for tensor in tensors_of(call)])


def stretches_of(model: nn.Module, example: Call) -> list[Stretch]:
    """Found by trying. Inputs of one length, such as tokens and their mask, go together first."""
    alike = defaultdict[tuple[int, int], list[int]](list)
    for index, tensor in enumerate(tensors_of(example)):
        for axis in range(1, tensor.ndim):
            if tensor.shape[axis] > 1:
                alike[axis, tensor.shape[axis]].append(index)

    def is_taken(stretch: Stretch) -> bool:
        with rewinding(model), torch.no_grad():
            try:
                run(model.eval(), stretched(example, stretch))
            except Exception:
                return False
        return True

    found = []
    for (axis, _), inputs in alike.items():
        if is_taken(together := Stretch(axis, tuple(inputs))):
            found.append(together)
        elif len(inputs) > 1:
            found += filter(is_taken, (Stretch(axis, (index,)) for index in inputs))
    return found


def stretched(call: Call, stretch: Stretch) -> Call:
    tensors = tensors_of(call)
    for index in stretch.inputs:
        length = tensors[index].shape[stretch.axis]
        # Shorter where possible: the example may already be as long as the model allows.
        tensors[index] = _resized(tensors[index], stretch.axis, length - 1 if length > 2 else 3)
    return with_tensors(call, tensors)


def _resized(tensor: Tensor, axis: int, length: int) -> Tensor:
    return tensor.index_select(axis, torch.arange(length) % tensor.shape[axis])

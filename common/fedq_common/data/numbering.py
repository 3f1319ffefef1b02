"""Which number a torch Dataset gives each of its classes, and that all datasets agree on it."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from fedq_common.data.labels import gist, noted, tidy
from fedq_common.errors import InvalidInput
from fedq_common.models import keeping_globals

# By the class's name. Empty where a dataset does not name its classes.
Numbering = dict[str, int]

_WAY_OUT = (
    "number them alike, as with an ImageFolder's `find_classes` or a `target_transform`, or name "
    "the folders as `train` and `test` in a job. If only the names differ, set `class_to_idx` to {}"
)


def numbering_of(dataset: Any, name: str) -> Numbering:
    if isinstance(dataset, Subset):
        return numbering_of(dataset.dataset, name)
    if isinstance(dataset, ConcatDataset):
        parts = {f"part {i} of {name}": part for i, part in enumerate(dataset.datasets)}
        return common_numbering({its: numbering_of(part, its) for its, part in parts.items()})
    numbering = _stated(dataset)
    if transform := getattr(dataset, "target_transform", None):
        try:
            with keeping_globals():
                numbering = {label: _class_in(transform(n)) for label, n in numbering.items()}
        except Exception:  # Its labels are no classes, or the transform takes something else.
            return {}
    plain = {_plain(label): number for label, number in numbering.items()}
    return plain if len(plain) == len(numbering) else numbering


def common_numbering(numberings: Mapping[str, Numbering]) -> Numbering:
    """All of them in one. They are keyed by what messages should call each dataset."""
    numbers: dict[str, tuple[int, str]] = {}
    meanings: dict[int, tuple[set[str], str]] = {}
    for source, own in numberings.items():
        labels = defaultdict[int, set[str]](set)
        for label, number in own.items():
            labels[number].add(label)
            usual, other = numbers.setdefault(label, (number, source))
            if usual != number:
                cause = f"one class is {usual} in {other} but {number} in {source}"
                raise _complaint(cause, label)
        for number, ours in labels.items():
            theirs, other = meanings.setdefault(number, (ours, source))
            # A dataset that merges classes may lack some of them.
            if ours.isdisjoint(theirs) and len(ours) == len(theirs) == 1:
                cause = f"{number} stands for one class in {other} and for another in {source}"
                raise _complaint(cause, *theirs, *ours)
    return {label: number for label, (number, _) in numbers.items()}


def hashed(numbering: Numbering) -> Numbering:
    """Enough for a comparison, where the names themselves should not go."""
    return {
        hashlib.sha256(label.encode(errors="replace")).hexdigest()[:12]: number
        for label, number in numbering.items()
    }


def _stated(dataset: Any) -> Numbering:
    given = getattr(dataset, "class_to_idx", None)
    if isinstance(given, Mapping):
        if (found := _by_folder(dataset)) is not None:
            return found
        with suppress(TypeError, ValueError):
            return {str(label): int(number) for label, number in given.items()}
    names: Any = getattr(dataset, "classes", None)
    if isinstance(features := getattr(dataset, "features", None), Mapping):  # Hugging Face's
        names = getattr(features.get("labels", features.get("label")), "names", None)
    is_list = isinstance(names, list | tuple) and all(isinstance(each, str) for each in names)
    if not is_list or len(set(names)) < len(names):
        return {}
    return {label: number for number, label in enumerate(names)}


def _by_folder(dataset: Any) -> Numbering | None:
    """An ImageFolder's items come from `samples`, which users edit and leave `class_to_idx`."""
    if not any(kind.__name__ == "DatasetFolder" for kind in type(dataset).__mro__):
        return None
    found: Numbering = {}
    try:
        depth = len(Path(dataset.root).parts)
        for path, number in ((Path(path), int(number)) for path, number in dataset.samples):
            label = path.parts[depth]
            if label not in dataset.class_to_idx or found.setdefault(label, number) != number:
                return {}  # Its labels no longer follow its folders.
    except (AttributeError, IndexError, TypeError, ValueError):
        return {}
    return dict(sorted(found.items()))


def _class_in(label: Any) -> int:
    """A whole number, or the place in a one-hot row."""
    values = np.asarray(label)
    if values.size > 1:
        return int(values.argmax())
    if values.item() % 1:
        raise ValueError("a fraction is no class")
    return int(values.item())


def _plain(label: str) -> str:
    """Spelling does not count, and torchvision's MNIST calls the class 7 "7 - seven"."""
    return re.sub(r"^(\d) - [a-z]+$", r"\1", gist(tidy(label)))


def _complaint(cause: str, *labels: str) -> InvalidInput:
    complaint = InvalidInput(f"the datasets number their classes differently: {cause}; {_WAY_OUT}")
    return noted(complaint, f"It concerns {' and '.join(map(repr, labels))}.")

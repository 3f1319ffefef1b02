"""Finding columns by name, and which of a table's columns are its features."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from fedq_common.data.labels import noted, tidy
from fedq_common.errors import InvalidInput
from fedq_protos.data import ReadOptions

_PANDAS_INDEX = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__")
_ROLES = "`label`, `sample_weight`, `features`, `id`, `drop` and `partition`"


class ColumnNames:
    """A name is found as it is written, or else in another letter case."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        self._exact: dict[str, list[int]] = defaultdict(list)
        self._folded: dict[str, list[int]] = defaultdict(list)
        for place, name in enumerate(map(tidy, self.names)):
            self._exact[name].append(place)
            self._folded[name.casefold()].append(place)

    def places(self, name: str) -> list[int]:
        return self._exact.get(name := tidy(name)) or self._folded.get(name.casefold(), [])

    def __contains__(self, name: str) -> bool:
        return bool(self.places(name))

    def spelling(self, name: str) -> str | None:
        return next((self.names[place] for place in self.places(name)), None)


class Header(ColumnNames):
    def __init__(self, source: str, names: Iterable[str]) -> None:
        super().__init__(names)
        self._source = source

    def position(self, name: str) -> int:
        if not (places := self.places(name)):
            missing = InvalidInput(f"{self._source} has no column {tidy(name)!r}")
            raise noted(missing, f"It has {self.names}")
        if len(places) > 1:
            raise InvalidInput(f"{self._source} has {len(places)} columns named {tidy(name)!r}")
        return places[0]

    def positions(self, names: Sequence[str], reading: ReadOptions) -> list[int]:
        """Of columns to train on. None may be one that `reading` leaves out."""
        positions, taken = [*map(self.position, names)], self._left_out(reading)
        for name, position in zip(names, positions, strict=True):
            if position in taken:
                raise InvalidInput(
                    f"{self._source}: the column {tidy(name)!r} is named twice among {_ROLES}"
                )
            taken.add(position)
        return positions

    def features(self, reading: ReadOptions) -> list[str]:
        """In the table's own order."""
        others = [*reading.labels, *filter(None, [reading.sample_weight])]
        if reading.features is None:
            taken = {*self.positions(others, reading), *self._left_out(reading)}
            features = [
                name
                for place, name in enumerate(self.names)
                if name and place not in taken and not _PANDAS_INDEX.match(name)
            ]
        else:
            features = sorted(reading.features, key=self.position)
        if not features:
            raise InvalidInput(f"{self._source} has no column to use as a feature")
        self.positions([*others, *features], reading)
        return features

    def _left_out(self, reading: ReadOptions) -> set[int]:
        names = filter(None, [reading.id, *(reading.drop or [])])
        return {place for name in names for place in self.places(name)}

"""The coordinator's arithmetic: the sum of a cohort's uploads, less their self masks."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedq_common.errors import RunFailed
from fedq_common.files import read_at
from fedq_common.secure.charter import place_of
from fedq_common.secure.encoding import UploadLayout, as_doubles, words_in
from fedq_common.secure.primitives import key_from_shares
from fedq_common.tensors import TensorFile
from fedq_protos.secure import Cohort


class OpenedSum:
    """It reads the uploads a slice at a time, so its memory does not grow with their number."""

    def __init__(
        self,
        cohort: Cohort,
        layout: UploadLayout,
        uploads: Sequence[Path],
        shares: Mapping[str, Mapping[str, str]],
    ) -> None:
        """`shares` is by the site that has opened them, and then by member."""
        self._layout, self._uploads = layout, uploads
        places = {site: place_of(site, cohort.charter) for site in shares}
        self._keys = [
            (key_from_shares({places[k]: bytes.fromhex(v[member]) for k, v in shares.items()}), -1)
            for member in cohort.members
        ]
        parts = (words_in(read_at(path, *layout.place_of_figures)) for path in uploads)
        if (figures := layout.figures_in(layout.add_figures(parts, self._keys))) is None:
            raise RunFailed("its masks do not cancel, so a site has spoilt the sum")
        self.figures = figures

    def slices(self, name: str, start: TensorFile | None) -> Iterator[tuple[slice, Tensor]]:
        """The weighted mean, in double precision. Without `start`, that of the changes."""
        layout, segment = self._layout, self._layout.segments[name]
        for part in segment.slices():
            (offset, size), word = layout.place(segment, part), layout.word(segment)
            total = np.zeros(size // word.itemsize, word)
            for path in self._uploads:
                total += np.frombuffer(read_at(path, offset, size), word)
            layout.apply_masks(total, self._keys, segment, part)
            mean = torch.from_numpy(total).double().div_(segment.scale)
            if start and segment.has_start:
                mean += as_doubles(start.read(name, part))
            yield part, torch.view_as_complex(mean.view(-1, 2)) if segment.is_complex else mean

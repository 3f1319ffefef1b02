"""Predictions for new rows, which are prepared as the training rows were."""

import csv
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor, nn

from fedq._toml import explain
from fedq_common.data import predictions, readers
from fedq_common.data.casting import cast_inputs
from fedq_common.data.columns import call_for, input_columns, rows_in
from fedq_common.data.preparation import prepared
from fedq_common.data.records import Records
from fedq_common.data.shard_data import ShardData
from fedq_common.data.splits import common_scale
from fedq_common.data.table import Table
from fedq_common.data.tokenizers import Tokenizer
from fedq_common.errors import InvalidInput, users_code
from fedq_common.files import replacing, scratch_folder
from fedq_common.tensors import slices
from fedq_common.training.losses import scores_in, with_batch_axis
from fedq_coordinator.state.plan import Plan
from fedq_protos.data import PREDICT, ReadOptions

Rows = Sequence[Mapping[str, Any]] | Mapping[str, Sequence[Any]]
Columns = dict[str, list[Any]]

# How a file is written, which may differ from the training files.
_FILE_KEYS = ("format", "encoding", "columns", "decimal", "id")
_TRAINING_KEYS = ("label", "shape", "divide_by", "text", "task")
_FOREIGN_KEYS = {"parquet": ["columns", "encoding"], "xlsx": ["encoding"], "jsonl": ["columns"]}
_TABLE_BATCH = 4096


@dataclass(frozen=True, eq=False, repr=False)
class Predictor:
    """The `predict` of a module from `fedq.load`."""

    module: nn.Module
    plan: Plan
    tokenizer: Tokenizer | None

    def __call__(self, source: str | os.PathLike[str] | Rows, **keys: Any) -> Columns:
        """By column, a value for each row of a file, a list of dicts or a DataFrame.

        `keys` say how a file is written: format, encoding, columns, decimal and id.
        """
        joined: Columns = {}
        for part in self.parts(source, keys):
            for name, values in part.items():
                joined.setdefault(name, []).extend(values)
        return joined

    def write(self, source: Path, output: Path, keys: Mapping[str, Any]) -> int:
        """As CSV. Returns the number of rows."""
        rows = 0
        try:
            with replacing(output) as draft, draft.open("w", encoding="utf-8", newline="") as file:
                for part in self.parts(source, keys):
                    lines = list(zip(*part.values(), strict=True))
                    header = [] if rows else [list(part)]
                    csv.writer(file).writerows(map(predictions.as_cells, [*header, *lines]))
                    rows += len(lines)
        except OSError as error:
            raise InvalidInput(f"cannot write {output}: {error.strerror}") from None
        return rows

    def parts(self, source: Any, keys: Mapping[str, Any]) -> Iterator[Columns]:
        layout = self.plan.layout
        with scratch_folder("fedq-data-") as scratch:
            reading = self._reading(source, keys)
            table, ids = self._read(source, reading, scratch)
            if not table.rows:
                raise InvalidInput(f"{table.source} holds no rows")
            is_complete = table.raw.is_complete if table.raw else None
            if is_complete is not None and (dropped := int((~is_complete).sum())):
                warnings.warn(
                    f"{dropped} rows have a missing cell. Training dropped such rows, so they get "
                    "no prediction",
                    stacklevel=1,
                )
            asked = reading.preparation.model_copy(update={"missing": layout.missing})
            shard = ShardData(table.source, prepared(table, layout, asked, scratch))
            size = _TABLE_BATCH if table.raw else self.plan.job.scoring_batch_size
            for rows in slices(table.rows, size):
                places = np.arange(*rows.indices(table.rows))
                columns = self._columns(self._scores(shard.take(places)))
                if is_complete is not None:
                    kept = is_complete[places]
                    columns = {
                        name: [v if keep else None for v, keep in zip(values, kept, strict=True)]
                        for name, values in columns.items()
                    }
                if ids and reading.id:
                    name = f"{reading.id}_id" if reading.id in columns else reading.id
                    columns = {name: list(islice(ids, len(places)))} | columns
                yield columns

    def _reading(self, source: Any, keys: Mapping[str, Any]) -> ReadOptions:
        for key in keys.keys() - set(_FILE_KEYS):
            raise InvalidInput(
                f"new rows are prepared as in training, so {key!r} cannot be set; "
                f"these can: {', '.join(_FILE_KEYS)}"
            )
        own = self.plan.job.data.reading.model_dump(
            include={*_FILE_KEYS, *_TRAINING_KEYS}, exclude_none=True
        )
        named = readers.format_of(Path(source)) if isinstance(source, str | os.PathLike) else "rows"
        if named:  # Its own suffix counts for more than the training files' format.
            own.pop("format", None)
        for key in _FOREIGN_KEYS.get(named or "", []):
            own.pop(key, None)
        given = own | ({"id": self.plan.layout.id} if self.plan.layout.id else {}) | dict(keys)
        try:
            return ReadOptions.model_validate(given)
        except ValidationError as error:
            raise InvalidInput(explain(error, given)) from None

    def _read(
        self, source: Any, reading: ReadOptions, scratch: Path
    ) -> tuple[Table, Iterator[str] | None]:
        layout, casting = self.plan.layout, self.plan.blueprint.casting
        if isinstance(source, str | os.PathLike):
            table = readers.read(
                path := Path(source), PREDICT, reading, layout, scratch, self.tokenizer
            )
            if not table.raw:
                common_scale({"the training data": casting.divide_by, str(path): table.divide_by})
            return table, readers.ids_in(path, PREDICT, reading, layout)
        rows = Records(Path("the rows"), is_labelled=False, given=_as_records(source))
        table = rows.read_inputs(reading, layout, scratch)
        return table, rows.ids(reading, layout)

    @torch.no_grad()
    def _scores(self, stored: dict[str, Tensor]) -> Tensor:
        blueprint, shapes = self.plan.blueprint, self.plan.origin.input_shapes
        inputs = {name: stored[name] for name in input_columns(stored)}
        if self.plan.layout.features:  # A site may have given the rows a `shape`.
            inputs = {k: v.reshape(len(v), *shapes.get(k, v.shape[1:])) for k, v in inputs.items()}
        device = next(self.module.parameters(), torch.empty(0)).device
        cast = {k: v.to(device) for k, v in cast_inputs(inputs, blueprint.casting).items()}
        call, modes = (
            call_for(cast, blueprint.casting.call),
            {m: m.training for m in self.module.modules()},
        )
        try:
            with users_code("the model fails on the new rows"):
                output = self.module.eval()(*call.args, **call.kwargs)
        finally:
            for each, was_training in modes.items():
                each.training = was_training
        scores = with_batch_axis(scores_in(output, blueprint.output), rows_in(inputs))
        if sum(size > 1 for size in scores.shape[1:]) > 1:
            raise InvalidInput(
                f"the model gives each example an output of the shape {list(scores.shape[1:])}, "
                "which is no row of a table; call the module from fedq.load instead"
            )
        return scores.reshape(len(scores), -1).double().cpu()

    def _columns(self, scores: Tensor) -> Columns:
        loss, classes = predictions.loss_behind(self.plan.blueprint), self.plan.layout.classes
        chosen = predictions.chosen_classes(scores, loss, classes)
        shares = predictions.probabilities(scores, loss, classes)
        if not chosen and scores.shape[1] == 1:
            return {predictions.PREDICTION: scores[:, 0].tolist()}
        first: Columns = {predictions.PREDICTION: chosen} if chosen else {}
        return first | (shares or predictions.outputs(scores))


def _as_records(rows: Any) -> Sequence[Mapping[str, Any]]:
    if hasattr(rows, "to_dict"):
        rows = rows.to_dict("records")
    if isinstance(rows, Mapping):
        if not any(isinstance(each, list | tuple | np.ndarray) for each in rows.values()):
            return [rows]
        if len({np.shape(each)[:1] for each in rows.values()}) > 1:
            raise InvalidInput("the columns differ in their number of rows")
        return [dict(zip(rows, cells, strict=True)) for cells in zip(*rows.values(), strict=True)]
    if not (isinstance(rows, Sequence) and all(isinstance(each, Mapping) for each in rows)):
        raise InvalidInput(
            "predict takes a path, a DataFrame, a dict of columns or a list of dicts, "
            f"not this {type(rows).__name__}"
        )
    return rows

"""Rows of text in a JSONL file, as tokens and the labels to learn from them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import structlog

from fedq_common.data.arrays import Array
from fedq_common.data.columns import IGNORED_LABEL, TARGET, TOKEN_MASK, TOKENS
from fedq_common.data.items import Columns
from fedq_common.data.jsonl import Row, rows_of
from fedq_common.data.labels import Classes, Complain, classes_in, noted
from fedq_common.data.padding import padded_columns
from fedq_common.data.table import Table
from fedq_common.data.tokenizers import Tokenizer
from fedq_common.errors import InvalidInput, one_line
from fedq_protos.data import Layout, ReadOptions, TextFields

log = structlog.get_logger()

# Of the tokens that stand in for a row where only sizes and types are asked for.
MADE_UP_LENGTH = 8
_LABEL = "label"
_ASSISTANT = "assistant"

Messages = list[dict[str, Any]]


def made_up_length(column: str, reading: ReadOptions) -> int:
    """An answer for a decoder has a length of its own, which no trial may take for the input's."""
    return MADE_UP_LENGTH - 3 * (column == TARGET and reading.task == "seq2seq")


class TextRows:
    """Without a tokenizer it checks every row, and makes up tokens that tell nothing of them."""

    kind: ClassVar[str] = "rows of text"
    foreign_keys: ClassVar[tuple[str, ...]] = (
        *("sample_weight", "features", "shape", "divide_by", "decimal", "mean"),
    )

    def __init__(self, path: Path, tokenizer: Tokenizer | None) -> None:
        self._path, self._tokenizer = path, tokenizer

    def files(self) -> list[Path]:
        return [self._path]

    def inspect(self, reading: ReadOptions) -> Layout:
        self._fields(reading)
        if reading.task != "classification":
            return Layout()
        labels, complain = self._labels(reading)
        return Layout(classes=classes_in([labels], reading.classes, complain))

    def read(self, reading: ReadOptions, layout: Layout, scratch: Path) -> Table:
        table = self._table(reading, scratch)
        if reading.task != "classification":
            return table
        labels, complain = self._labels(reading)
        if layout.classes is not None:
            y = Classes(layout.classes, complain).indices(labels)
        else:
            for row in (row for row, label in enumerate(labels) if not label.isdecimal()):
                raise complain(
                    row, "its label is no class: neither a whole number nor in `classes`"
                )
            y = np.array(labels, np.int64)
        return _as_dicts(table.source, table.columns | {TARGET: y})

    def read_inputs(self, reading: ReadOptions, layout: Layout, scratch: Path) -> Table:
        if reading.task != "classification":
            raise InvalidInput(f'{self._path}: predictions on text need task = "classification"')
        return self._table(reading, scratch)

    def _fields(self, reading: ReadOptions) -> TextFields:
        if not (fields := reading.text):
            raise InvalidInput(
                f"{self._path}: say which fields hold the text, "
                'such as text = { prompt = "instruction", completion = "output" }'
            )
        needed = {"seq2seq": "prompt", "classification": "column"}.get(reading.task or "")
        if needed and not getattr(fields, needed):
            raise InvalidInput(f"{self._path}: the task {reading.task} needs text.{needed}")
        if reading.task != "classification" and (reading.label or reading.classes):
            raise InvalidInput(f'{self._path}: `label` and `classes` need task = "classification"')
        return fields

    def _labels(self, reading: ReadOptions) -> tuple[list[str], Complain]:
        labels, lines = [], []
        for row in rows_of(self._path, reading.encoding):
            label = row.get(field := reading.only_label or _LABEL)
            if isinstance(label, float) and label.is_integer():  # As pandas may write them.
                label = int(label)
            labels.append(
                str(label) if isinstance(label, int | float) else row.text(label, repr(field))
            )
            lines.append(row.line)
        return labels, lambda place, cause: Row(self._path, lines[place], {}).complaint(cause)

    def _table(self, reading: ReadOptions, scratch: Path) -> Table:
        columns = padded_columns(self._examples(reading), scratch)
        return _as_dicts(str(self._path), columns or {TOKENS: np.empty((0, 1), np.int32)})

    def _examples(self, reading: ReadOptions) -> Iterator[Columns]:
        fields, cut, untaught, rows = self._fields(reading), 0, [], 0
        encoder = _Encoder(self._tokenizer.loaded, fields, reading) if self._tokenizer else None
        made_up = [[0] * made_up_length(column, reading) for column in (TOKENS, TARGET)]
        for row in rows_of(self._path, reading.encoding):
            content, rows = _content(row, fields), rows + 1
            tokens, labels = encoder.encode(row, content) if encoder else made_up
            cut += max(len(tokens), len(labels)) > fields.max_length
            example = Columns({TOKENS: _first(tokens, fields.max_length)})
            example[TOKEN_MASK] = np.ones(len(example[TOKENS]), np.uint8)
            if reading.task != "classification":
                example[TARGET] = _first(labels, fields.max_length)
                if (example[TARGET] == IGNORED_LABEL).all():
                    untaught.append(row)
            yield example
        if untaught and len(untaught) == rows:
            raise untaught[0].complaint("as in every row, its prompt alone fills text.max_length")
        if cut:
            log.warning(
                "rows are cut at text.max_length",
                file=str(self._path),
                rows=cut,
                with_nothing_left_to_learn=len(untaught),
            )


def _as_dicts(source: str, columns: dict[str, Array]) -> Table:
    names = {"input_ids": TOKENS, "attention_mask": TOKEN_MASK, "labels": TARGET}
    return Table(source, columns, structure={k: v for k, v in names.items() if v in columns})


def _first(tokens: list[int], count: int) -> Array:
    return np.array(tokens[:count], np.int32)


def _content(row: Row, fields: TextFields) -> Any:
    """A conversation, or a list of one or two texts."""
    if not fields.messages:
        named = [fields.column] if fields.column else [fields.prompt, fields.completion]
        texts = [row.text(row.get(field), repr(field)) for field in named if field]
        if not any(text.strip() for text in texts):
            raise row.complaint("its text is empty")
        return texts
    messages, called = row.get(fields.messages), repr(fields.messages)
    if not isinstance(messages, list) or not all(isinstance(each, dict) for each in messages):
        raise row.complaint(f"{called} is not a list of objects with a role and content")
    for number, message in enumerate(messages, 1):
        for key in ("role", "content"):
            row.text(message.get(key), f"the {key} of message {number} in {called}")
    if not any(each["role"] == _ASSISTANT for each in messages[1:]):
        raise row.complaint(f"{called} has no answer with the role {_ASSISTANT} to learn from")
    return messages


class _Encoder:
    """Gives a row's tokens, and its labels if it has any. The caller cuts both."""

    def __init__(self, tokenizer: Any, fields: TextFields, reading: ReadOptions) -> None:
        self._tokenizer, self._fields, self._task = tokenizer, fields, reading.task
        if fields.messages and not tokenizer.chat_template:
            raise InvalidInput(
                "text.messages needs a tokenizer with a chat template; this has none"
            )

    def encode(self, row: Row, content: Any) -> tuple[list[int], list[int]]:
        if self._fields.messages:
            return self._conversation(row, content)
        if self._task in ("seq2seq", "classification"):
            tokens, *labels = map(self._with_its_ending, content)
            return tokens, labels[0] if labels else []
        end = self._tokenizer.eos_token_id
        first = self._tokenizer(content[0], verbose=False).input_ids
        first = first[:-1] if first[-1:] == [end] else first
        rest = self._plain(content[1]).input_ids if self._fields.prompt else []
        rest += [end] if end is not None and rest[-1:] != [end] else []
        return first + rest, ([IGNORED_LABEL] * len(first) if self._fields.prompt else first) + rest

    def _with_its_ending(self, text: str) -> list[int]:
        """Whatever is too long comes last, so that a cut keeps the special token that ends it."""
        whole: list[int] = self._tokenizer(text, verbose=False).input_ids
        if len(whole) <= (most := self._fields.max_length):
            return whole
        return [*self._tokenizer(text, truncation=True, max_length=most).input_ids, *whole[most:]]

    def _plain(self, text: str, **more: bool) -> Any:
        return self._tokenizer(text, add_special_tokens=False, verbose=False, **more)

    def _conversation(self, row: Row, messages: Messages) -> tuple[list[int], list[int]]:
        """Only the assistant's turns are learnt."""
        whole, answers = self._rendered(row, messages), []
        for place, message in enumerate(messages):
            if place and message["role"] == _ASSISTANT:
                before = self._rendered(row, messages[:place], add_generation_prompt=True)
                after = self._rendered(row, messages[: place + 1])
                if not (after.startswith(before) and whole.startswith(after)):
                    raise row.complaint(
                        "the chat template rewrites earlier turns, so its answers cannot be found"
                    )
                answers.append(range(len(before), len(after)))
        encoded = self._plain(whole, return_offsets_mapping=True)
        labels = [
            token if any(end - 1 in answer for answer in answers) else IGNORED_LABEL
            for token, (_, end) in zip(encoded.input_ids, encoded.offset_mapping, strict=True)
        ]
        return encoded.input_ids, labels

    def _rendered(self, row: Row, messages: Messages, **more: bool) -> str:
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **more))
        except Exception as error:  # A template chooses its error's words, and could quote the row.
            raise noted(row.complaint("the chat template refuses it"), one_line(error)) from None

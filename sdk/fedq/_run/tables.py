"""Tables for a terminal, whose cells may hold users' text."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

_WIDE_ENOUGH = 400


def print_table(names: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=None, pad_edge=False)
    for name in names:
        table.add_column(_as_text(name), overflow="fold")
    for row in rows:
        table.add_row(*map(_as_text, row))
    console = Console()
    (console if console.is_terminal else Console(width=_WIDE_ENOUGH)).print(table)


def _as_text(cell: str) -> Text:
    return Text("".join(each if each.isprintable() or each == "\n" else "?" for each in cell))

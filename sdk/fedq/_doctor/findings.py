"""What a check has found."""

from textwrap import indent
from typing import Literal, NamedTuple

_MARGIN = 22


class Finding(NamedTuple):
    verdict: Literal["ok", "warning", "problem"]
    subject: str
    found: str
    fix: str | None = None

    def __str__(self) -> str:
        text = self.found + (f"\nfix: {self.fix}" if self.fix else "")
        return f"{self.verdict:8} {self.subject:12} {indent(text, ' ' * _MARGIN).lstrip()}"


def ok(subject: str, found: str) -> Finding:
    return Finding("ok", subject, found)


def warning(subject: str, found: str, fix: str) -> Finding:
    return Finding("warning", subject, found, fix)


def problem(subject: str, found: str, fix: str) -> Finding:
    return Finding("problem", subject, found, fix)

"""Every option of every command can also come from a FEDQ_* variable, or else from a file."""

import argparse
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args, get_type_hints

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from fedq._cli.base import exit_statuses
from fedq_common.errors import InvalidInput
from fedq_common.startup import VARIABLE_PREFIX

_GIVEN = "fedq.given"
_FOLDER_OR_URL = {"blob_store"}
# FEDQ_OUT names a run's folder, which is no place for another run's report.
_ONLY_FLAGS = {("report", "out")}
# Between the values of a repeatable option. Those of --set may hold commas.
_SEPARATORS = {"set": ";"}


class _Given(NamedTuple):
    value: object
    origin: str


class CommandsWithSettings(TyperGroup):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        for _, command in _commands_of(self):
            command.params.append(_settings_option())

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, _with_brokers_joined(args))

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except typer.BadParameter as error:
            name = error.param.name if error.param else ""
            given = ctx.meta.get(_GIVEN, {}).get(name)
            source = error.ctx and error.ctx.get_parameter_source(name)
            if given and source and source.name == "DEFAULT_MAP":
                error.param_hint = given.origin
            raise


def variables_of(root: Any) -> set[str]:
    """Those that any command reads."""
    return {_variable(key) for _, command in _commands_of(root) for key in _options_of(command)}


def note_unused_broker(context: typer.Context, file: Path) -> None:
    """For a file with credentials of its own, which a forgotten variable may overrule."""
    source = context.get_parameter_source("broker")
    if source and source.name == "DEFAULT_MAP":
        _note_unused(file, context.meta[_GIVEN]["broker"])


def _note_unused(file: Path, winner: _Given) -> None:
    print(f"Note: {winner.origin} overrules `broker` in {file}", file=sys.stderr)


def _with_brokers_joined(args: list[str]) -> list[str]:
    """A repeated --broker names several nodes, where the parser would keep only the last."""
    if sum(word.partition("=")[0] == "--broker" for word in args) < 2:
        return args
    parser = argparse.ArgumentParser("fedq", add_help=False, allow_abbrev=False)
    parser.add_argument("--broker", action="append")
    found, others = parser.parse_known_args(args)
    return [*others, f"--broker={','.join(found.broker)}"]


def _settings_option() -> Any:
    option = typer.Option(
        metavar="FILE",
        envvar=_variable("settings"),
        is_eager=True,
        expose_value=False,
        callback=_adopt,
        help="A TOML file of options. Each can also be a variable, like FEDQ_LOG_LEVEL.",
    )

    def carrier(settings: Annotated[Path | None, option] = None) -> None: ...

    (app := typer.Typer(add_completion=False)).command()(carrier)
    return typer.main.get_command(app).params[0]


def _adopt(context: typer.Context, file: Path | None) -> None:
    options = _options_of(context.command)
    with exit_statuses():
        from_file = dict(_in_file(file, context)) if file else {}
    given = from_file | dict(_in_environment(options))
    context.meta[_GIVEN] = {options[key].name: each for key, each in given.items()}
    context.default_map = {options[key].name: each.value for key, each in given.items()}
    if file and "broker" in from_file and given["broker"].value != from_file["broker"].value:
        _note_unused(file, given["broker"])
    for key in given:
        options[key].show_default = False  # Or --help would print a password.


def _in_environment(options: dict[str, TyperOption]) -> Iterator[tuple[str, _Given]]:
    for key, option in options.items():
        if text := os.environ.get(_variable(key)):
            values = [each.strip() for each in text.split(_SEPARATORS.get(key, ","))]
            yield key, _Given(values if option.multiple else text, _variable(key))


def _in_file(file: Path, context: typer.Context) -> Iterator[tuple[str, _Given]]:
    from fedq._settings_file import SettingsFile

    commands = list(_commands_of(context.find_root().command))
    known: dict[str, set[str]] = {}
    for table, command in commands:
        known.setdefault(table, set()).update(_options_of(command).keys() - {"settings"})
    settings = SettingsFile(file, known)
    table = next(table for table, command in commands if command is context.command)
    hints = get_type_hints(context.command.callback)
    for key, option in _options_of(context.command).items():
        if (words := settings.words(table, key)) is None:
            continue
        if _mentions_path(hints[option.name]) or key in _FOLDER_OR_URL:
            words = [settings.beside(word) for word in words]
        if len(words) != 1 and not option.multiple:
            raise InvalidInput(f"{file}: `{key}` takes one value, not a list of {len(words)}")
        yield key, _Given(words if option.multiple else words[0], f"`{key}` in {file}")


def _commands_of(group: Any, table: str | None = None) -> Iterator[tuple[str, TyperCommand]]:
    """Each with its table's name in a file, which for `site add` is `site`."""
    for name, command in group.commands.items():
        if isinstance(command, TyperGroup):
            yield from _commands_of(command, table or name)
        else:
            yield table or name, command


def _options_of(command: Any) -> dict[str, TyperOption]:
    options = (each for each in command.params if isinstance(each, TyperOption) and not each.hidden)
    by_key = {each.opts[0].removeprefix("--").replace("-", "_"): each for each in options}
    return {key: each for key, each in by_key.items() if (command.name, key) not in _ONLY_FLAGS}


def _variable(key: str) -> str:
    return VARIABLE_PREFIX + key.upper()


def _mentions_path(hint: object) -> bool:
    return hint is Path or any(map(_mentions_path, get_args(hint)))

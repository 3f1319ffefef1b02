"""What the commands share: options, signals and exit statuses."""

import asyncio
import re
import signal
import sys
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import Annotated, Any

import typer

from fedq._signals import CLEAN_STOP_SECONDS, forced_exit
from fedq_common.errors import FedqError, InvalidInput, with_notes

# A chunk is copied several times on its way, and eight may be on their way at once.
_MESSAGE_BYTES = 2**24

Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a job key, as in train.epochs=2."),
]

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

BlobStorePlace = Annotated[
    str | None,
    typer.Option(
        "--blob-store",
        metavar="DIR|s3://...",
        help="Shared with the pool, so that large files need not cross the broker.",
    ),
]

MlflowUri = Annotated[
    str | None,
    typer.Option(metavar="URI", help="Log settings, metrics and the final model to this MLflow."),
]


DEVICE_HELP = (
    "auto, cpu, cuda or cuda:N. auto takes a GPU if one works. "
    "all, or a list like cuda:0,cuda:2, starts a worker on each."
)


def which_weights(option: str) -> Any:
    """--model is a name or a round."""
    return int(option) if option.isdecimal() else option


def check_device(device: str) -> str:
    if not re.fullmatch(r"auto(:\d+)?|all|cuda|(cpu|cuda:\d+)(,(cpu|cuda:\d+))*", device):
        raise typer.BadParameter("choose auto, cpu, cuda, cuda:N, all or a list like cuda:0,cuda:2")
    return device


class Capture(StrEnum):
    auto = "auto"
    off = "off"


CaptureChoice = Annotated[
    Capture, typer.Option(help="off: on a GPU, take eager steps and replay no CUDA graph.")
]


class Level(StrEnum):
    debug = "debug"
    info = "info"
    warning = "warning"
    error = "error"


@contextmanager
def exit_statuses() -> Iterator[None]:
    try:
        yield
    except FedqError as error:
        print(f"Error: {with_notes(error)}", file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, InvalidInput) else 1) from None


def execute(command: Coroutine[Any, Any, None], level: Level) -> None:
    from fedq_common.logs import configure_logs
    from fedq_common.startup import keep_freed_memory

    configure_logs(level.value)
    keep_freed_memory(_MESSAGE_BYTES)
    received: list[signal.Signals] = []

    async def until_signalled() -> None:
        def cancel(number: signal.Signals) -> None:
            received.append(number)
            exit_after(
                CLEAN_STOP_SECONDS, 128 + number
            )  # A thread may be stuck in the user's code.
            task.cancel()

        task = asyncio.ensure_future(command)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, cancel, number)
        await task

    try:
        with exit_statuses(), forced_exit() as exit_after:
            asyncio.run(until_signalled())
    except asyncio.CancelledError:
        raise typer.Exit(128 + received[0]) from None

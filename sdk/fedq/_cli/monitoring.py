"""The options for watching a command, and `fedq report`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedq._cli.base import exit_statuses
from fedq_common.monitoring.address import parse_address

if TYPE_CHECKING:
    from fedq_coordinator.monitoring.serving import MonitorSettings

commands = typer.Typer()

SERVICE_PAGE_PORT = 8470

Metrics = Annotated[
    str | None,
    typer.Option(
        metavar="[HOST:]PORT",
        help="Serve /metrics, /healthz and /readyz. A bare PORT is on loopback. Default: off.",
    ),
]
RunPage = Annotated[
    str | None, typer.Option(metavar="[HOST:]PORT|off", help="Serve a status page. Default: off.")
]
ServicePage = Annotated[
    str | None,
    typer.Option(
        metavar="[HOST:]PORT|off",
        help=f"Where the status page is. It has no login. Default: 127.0.0.1:{SERVICE_PAGE_PORT}.",
    ),
]
TensorBoard = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Write the curves for TensorBoard, a subfolder for each run."),
]


def monitor_settings(
    metrics: str | None, page: str | None, tensorboard: Path | None, page_port: int | None = None
) -> "MonitorSettings":
    from fedq_coordinator.monitoring.serving import MonitorSettings

    return MonitorSettings(
        parse_address("--metrics", metrics),
        parse_address("--status-page", page, page_port),
        tensorboard and tensorboard.absolute(),
    )


@commands.command()
def report(
    folders: Annotated[
        list[Path],
        typer.Argument(metavar="DIR...", help="Each the --out of `fedq run` or `fedq export`."),
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Default: report.html in DIR, or for several runs in the current folder. "
            "No variable or settings file sets this.",
        ),
    ] = None,
    tensorboard: TensorBoard = None,
) -> None:
    """Show a run, or compare several, in one HTML file that needs nothing else."""
    from fedq_coordinator.status.report import write_report

    with exit_statuses():
        print(write_report(folders, out, tensorboard))

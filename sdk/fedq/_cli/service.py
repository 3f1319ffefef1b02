"""The commands that run the service or call it. Only `coordinator`, `submit` and
`export --format` import torch.
"""

import asyncio
import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedq._cli.base import (
    BlobStorePlace,
    Json,
    Level,
    MlflowUri,
    Overrides,
    execute,
    exit_statuses,
    which_weights,
)
from fedq._cli.monitoring import (
    SERVICE_PAGE_PORT,
    Metrics,
    ServicePage,
    TensorBoard,
    monitor_settings,
)
from fedq_common.errors import InvalidInput
from fedq_common.startup import import_aside, quick_imports

if TYPE_CHECKING:
    from fedq._api.run import Run
    from fedq._api.service_client import ServiceClient

commands = typer.Typer()

Broker = Annotated[str, typer.Option(metavar="URL", help="A RabbitMQ URL.")]
Timeout = Annotated[float, typer.Option(help="Seconds to wait for a service that is silent.")]
Watch = Annotated[bool, typer.Option("--watch", help="Follow the run to its end.")]
RunId = Annotated[str, typer.Argument(metavar="RUN", help="As `fedq runs` lists it.")]

_TIMEOUT = 30


@commands.command()
def coordinator(
    broker: Broker,
    state: Annotated[Path, typer.Option(metavar="DIR", help="Where it keeps everything.")],
    admins: Annotated[
        list[str] | None,
        typer.Option("--admin", metavar="USER", help="A broker user with everybody's rights."),
    ] = None,
    sites: Annotated[
        list[str] | None,
        typer.Option(
            "--site",
            metavar="NAME",
            help="A private site, besides those that `fedq site add` has told this service of.",
        ),
    ] = None,
    blob_store: BlobStorePlace = None,
    metrics: Metrics = None,
    status_page: ServicePage = None,
    tensorboard: TensorBoard = None,
    mlflow: MlflowUri = None,
    log_level: Level = Level.info,
) -> None:
    """Serve many users' runs until stopped. Unfinished runs go on at the next start."""
    from fedq._api.service_client import made
    from fedq_common.blob_store import open_blob_store
    from fedq_common.transport.rabbit import RabbitTransport
    from fedq_coordinator.monitoring.serving import monitored
    from fedq_coordinator.tracking.tracker import tracking
    from fedq_protos.job import DataSettings
    from fedq_protos.names import POOL

    async def start() -> None:
        transport = RabbitTransport(broker, await open_blob_store(blob_store))
        private = made(DataSettings, dataset="any", sites=sorted(set(sites or []))).sites
        watching = monitor_settings(metrics, status_page, tensorboard, SERVICE_PAGE_PORT)
        async with (
            monitored(watching, [POOL, *private]) as monitor,
            tracking(mlflow) as monitor.tracker,
        ):
            await import_aside("fedq_coordinator.service.service")
            import torch

            from fedq_coordinator.service.service import ServiceSettings, serve

            torch.set_num_threads(1)  # Sums round differently on more.
            settings = ServiceSettings(state.absolute(), frozenset(admins or []), tuple(private))
            with suppress(asyncio.CancelledError):  # A signal is the ordinary way to stop.
                await serve(transport, settings, monitor)

    execute(start(), log_level)


@commands.command()
def submit(
    job: Annotated[Path, typer.Argument(metavar="JOB.toml", help="The job file.")],
    broker: Broker,
    name: Annotated[
        str | None, typer.Option(help="Default: the file's, or for job.toml its folder's.")
    ] = None,
    overrides: Overrides = None,
    watch: Watch = False,
    as_json: Json = False,
    timeout: Timeout = _TIMEOUT,
) -> None:
    """Send a job to the service, and print the id of its run."""
    from fedq._api.run import Run
    from fedq._run.job_file import load_job

    with _calling(broker, timeout) as service:
        settings = load_job(job, overrides or [])  # Before the seconds that torch takes to import.

        with quick_imports():
            from fedq._api.submit import submit_job

        run = Run(service, submit_job(service, settings, job, name, progress=sys.stderr.isatty()))
        if not as_json:
            print(run.identifier, flush=True)
        if watch or as_json:
            _show(service, run, watch=watch, as_json=as_json)


@commands.command()
def runs(broker: Broker, as_json: Json = False, timeout: Timeout = _TIMEOUT) -> None:
    """List your runs on the service, or as an administrator everybody's."""
    from fedq._api import tables
    from fedq._api.run import list_all

    with _calling(broker, timeout) as service:
        found = list_all(service, "runs")
    if as_json:
        print(json.dumps([tables.run_as_json(info) for info in found]))
    else:
        tables.print_runs(found)


@commands.command()
def status(
    run: RunId,
    broker: Broker,
    watch: Watch = False,
    as_json: Json = False,
    timeout: Timeout = _TIMEOUT,
) -> None:
    """Show where a run stands. With --watch, the exit status is 0 only if it finishes."""
    with _calling(broker, timeout) as service:
        _show(service, _attach(service, run), watch=watch, as_json=as_json)


@commands.command()
def stop(run: RunId, broker: Broker, as_json: Json = False, timeout: Timeout = _TIMEOUT) -> None:
    """Stop a run. Its last round is kept."""
    with _calling(broker, timeout) as service:
        (handle := _attach(service, run)).stop()
        _show(service, handle, watch=False, as_json=as_json)


@commands.command()
def resume(
    run: RunId,
    broker: Broker,
    deadline: Annotated[
        float | None, typer.Option(help="A new round.deadline, or 0 for none.")
    ] = None,
    min_clients: Annotated[
        int | None, typer.Option(help="A new round.min_clients, or 0 for all.")
    ] = None,
    stall_timeout: Annotated[float | None, typer.Option(help="A new round.stall_timeout.")] = None,
    watch: Watch = False,
    as_json: Json = False,
    timeout: Timeout = _TIMEOUT,
) -> None:
    """Let a stopped or failed run go on."""
    with _calling(broker, timeout) as service:
        handle = _attach(service, run)
        handle.resume(deadline=deadline, min_clients=min_clients, stall_timeout=stall_timeout)
        _show(service, handle, watch=watch, as_json=as_json)


@commands.command()
def export(
    run: Annotated[
        str,
        typer.Argument(metavar="RUN", help="As `fedq runs` lists it, or with --format a folder."),
    ],
    broker: Annotated[str | None, typer.Option(metavar="URL", help="A RabbitMQ URL.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where the files go. Default: runs/RUN.")
    ] = None,
    format: Annotated[
        str | None, typer.Option(metavar="peft|hf|onnx", help="Write the model for that library.")
    ] = None,
    model: Annotated[
        str, typer.Option(metavar="last|best|ROUND", help="With --format, which weights.")
    ] = "last",
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace files that are there.")
    ] = False,
    as_json: Json = False,
    timeout: Timeout = _TIMEOUT,
) -> None:
    """Fetch a run's model, history and checkpoints, or write its model for another library."""
    is_folder = os.path.isdir(Path(run, "state"))  # noqa: PTH112 (Path's raises for a long name)
    with exit_statuses(), ExitStack() as stack:
        if not format and (model != "last" or (is_folder and not broker)):
            raise InvalidInput("give --format peft, hf or onnx")
        if not (broker or is_folder):
            raise InvalidInput(
                f"{run} is not the --out of `fedq run`; for a service's run, give --broker"
            )
        source: Run | str = run
        if broker and not (is_folder and format):
            source = _attach(stack.enter_context(_calling(broker, timeout)), run)
        if format:
            from fedq._api.model_formats import export_model

            out = out or Path(run if is_folder else f"runs/{run}", format)
            files = export_model(source, format, out, which_weights(model), overwrite=overwrite)
        else:
            assert not isinstance(source, str)
            files = source.export(
                out or Path("runs", run), overwrite=overwrite, progress=sys.stderr.isatty()
            )
    print(json.dumps(list(map(str, files))) if as_json else "\n".join(map(str, files)))


@commands.command()
def delete(run: RunId, broker: Broker, timeout: Timeout = _TIMEOUT) -> None:
    """Remove an ended run from the service, with the data that was submitted for it."""
    with _calling(broker, timeout) as service:
        _attach(service, run).delete()


@commands.command()
def workers(broker: Broker, as_json: Json = False, timeout: Timeout = _TIMEOUT) -> None:
    """List the live workers of the pool and of each private site."""
    from fedq._api import tables
    from fedq_protos.service import ListWorkers, WorkerList

    with _calling(broker, timeout) as service:
        sites = service.call(ListWorkers(), WorkerList).sites
    if as_json:
        print(json.dumps([tables.site_as_json(site) for site in sites]))
    else:
        tables.print_workers(sites)


@commands.command()
def budget(
    path: Annotated[
        Path | None,
        typer.Argument(metavar="[DIR|SITE.toml]", help="Default: the service's datasets."),
    ] = None,
    refund: Annotated[
        str | None, typer.Option(metavar="RUN", help="Free what a run has reserved at the site.")
    ] = None,
    broker: Annotated[str | None, typer.Option(metavar="URL", help="A RabbitMQ URL.")] = None,
    timeout: Timeout = _TIMEOUT,
) -> None:
    """Show the privacy spent and left: of a run's folder, a site, or the service's datasets."""
    from fedq_common.errors import InvalidInput

    with exit_statuses():
        if path:
            from fedq._budget import budget

            return print(budget(path, refund))
        if refund or not broker:
            raise InvalidInput("give a site's file" if refund else "give a path, or --broker URL")
    from fedq._api.run import list_all
    from fedq_protos.privacy import Balance
    from fedq_protos.service import AskBudget

    with _calling(broker, timeout) as service:
        if not (datasets := [each for each in list_all(service, "datasets") if not each.whole]):
            print("The service has no datasets.")
        for info in datasets:
            balance = service.call(AskBudget(dataset=info.identifier), Balance)
            print(f"{info.name!r} ({info.identifier}): {balance}")
    return None


@contextmanager
def _calling(url: str, timeout: float) -> Iterator["ServiceClient"]:
    from fedq._api.service_client import ServiceClient

    with exit_statuses(), closing(ServiceClient.to_broker(url, timeout)) as service:
        yield service


@contextmanager
def run_or_folder(run: str, broker: str | None) -> Iterator["Run | str"]:
    if not broker or os.path.isdir(Path(run, "state")):  # noqa: PTH112 (Path's raises for a long name)
        yield run
    else:
        with _calling(broker, _TIMEOUT) as service:
            yield _attach(service, run)


def _attach(service: "ServiceClient", run: str) -> "Run":
    from fedq._api.references import stored
    from fedq._api.run import Run, get_status

    return Run(service, get_status(service, stored(run, "run")).run)


def _show(service: "ServiceClient", run: "Run", *, watch: bool, as_json: bool) -> None:
    from fedq._api import tables
    from fedq._api.run import get_status, raise_if_unfinished
    from fedq_common.errors import RunFailed

    if watch:
        is_terminal = sys.stderr.isatty()
        with suppress(RunFailed):
            lines = [] if is_terminal else [tables.print_round]
            run.wait(None, progress=is_terminal, callbacks=lines)
    status = get_status(service, run.identifier)
    if as_json:
        print(json.dumps(tables.status_as_json(status)))
    else:
        tables.print_status(status)
    if watch:
        raise_if_unfinished(status.run)

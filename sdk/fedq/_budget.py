"""`fedq budget`: the privacy that a run has spent, or that a site's datasets have left."""

from pathlib import Path

from obstore.exceptions import BaseError

from fedq._worker import load_site
from fedq_common.errors import InvalidInput
from fedq_common.privacy.accounting import require_opacus
from fedq_common.privacy.ledger import Ledger
from fedq_coordinator.state import privacy_cost
from fedq_coordinator.state.store import DATABASE, open_store
from fedq_protos.settings import unknown
from fedq_worker.site.ledgers import ledger_of
from fedq_worker.site.store import connect
from fedq_worker.trainer_protocol import StoreAddress


def budget(path: Path, refund: str | None = None) -> str:
    """`refund` names a run that will not go on, whose unused reservation a site takes back."""
    require_opacus()
    if not path.is_dir():
        try:
            return _of_site(path, refund)
        except (BaseError, OSError) as error:
            cause = str(error).partition("\n")[0]
            raise InvalidInput(f"cannot use the site's state store: {cause}") from error
    if refund:
        raise InvalidInput("--refund is for a site's file; a run's folder holds no reservation")
    return _of_run(path)


def _of_run(out: Path) -> str:
    if not (out / "state" / DATABASE).is_file():
        raise InvalidInput(f"{out} is not the --out of `fedq run`")
    with open_store(out / "state") as store:
        run = store.find_run()
    if run is None or run.plan.privacy is None:
        raise InvalidInput(f"{out} holds no run with [privacy], so nothing bounds what it reveals")
    plan, job, delta = run.plan, run.plan.job, run.plan.privacy.delta
    spent, most = (
        privacy_cost.epsilon_of(plan, c)
        for c in (privacy_cost.cost_so_far(run), privacy_cost.cost_of(plan))
    )
    return (
        f"run {run.id}: epsilon {spent:.3g} spent in {run.head.round} of {job.rounds} rounds, "
        f"and at most {most:.3g} in all (delta {delta:.3g}, for each {job.protects})"
    )


def _of_site(file: Path, refund: str | None) -> str:
    site = load_site(file)
    if not site.datasets:
        raise InvalidInput(f"{file} has no datasets")
    store = connect(StoreAddress.of(site))
    # The default delta depends on the data, and is read from the ledger's entries.
    ledgers = {name: ledger_of(store, name, each, None) for name, each in site.datasets.items()}
    if refund:
        _refund(refund, list(ledgers.values()))
    lines = []
    for name, ledger in ledgers.items():
        balance = ledger.balance()
        lines += [f"{name}: {balance}", *(f"  reserved by run {run}" for run in balance.open_runs)]
    return "\n".join(lines)


def _refund(run: str, ledgers: list[Ledger]) -> None:
    open_runs = {each for ledger in ledgers for each in ledger.balance().open_runs}
    if run not in open_runs:
        raise InvalidInput(f"--refund: {unknown('reservation of the run', run, open_runs)}")
    for ledger in ledgers:
        ledger.refund(run)

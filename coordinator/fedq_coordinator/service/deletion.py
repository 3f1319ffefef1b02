"""Deleting a thing, together with every copy of what it holds."""

from fedq_common.concurrency import in_thread
from fedq_common.errors import InUse
from fedq_coordinator.service.callers import Caller, label
from fedq_coordinator.service.catalog import Catalog, DataEntry, ModelEntry, RunEntry, TensorEntry
from fedq_coordinator.service.folders import Folders
from fedq_coordinator.service.runs import RunSupervisor
from fedq_protos.service import Delete, Done


class Deletion:
    """The catalog forgets a thing first. Files that a crash leaves go at the next start."""

    def __init__(self, catalog: Catalog, folders: Folders, runs: RunSupervisor) -> None:
        self._catalog, self._folders, self._runs = catalog, folders, runs

    async def delete(self, caller: Caller, call: Delete) -> Done:
        """Deleting what is not there succeeds."""
        catalog = self._catalog
        async with catalog.changing:
            if call.identifier not in catalog:
                return Done()
            doomed = self._doomed(caller, call)
            orphaned = [
                model.model_copy(update={"info": model.info.model_copy(update={"run": None})})
                for model in catalog.all(ModelEntry)
                if model.info.run in doomed and model.info.identifier not in doomed
            ]
            await catalog.record(caller, Done(), put=orphaned, drop=list(doomed))
            for identifier in doomed:
                async with self._runs.at_rest(identifier):
                    await in_thread(self._folders.remove, identifier)
        return Done()

    def _doomed(self, caller: Caller, call: Delete) -> set[str]:
        catalog, doomed = self._catalog, {call.identifier}
        runs = [run.info for run in catalog.all(RunEntry)]
        target: DataEntry | ModelEntry | RunEntry
        if call.kind == "data":
            target = catalog.get(DataEntry, call.identifier)
            doomed = self._with_relatives(target)
            users = [run for run in runs if doomed.intersection(run.datasets.values())]
            # A model's outputs can be as good as the data.
            doomed |= {run.identifier for run in users if run.kind == "predict"}
        elif call.kind == "model":
            target = catalog.get(ModelEntry, call.identifier)
            users = [run for run in runs if run.model == call.identifier]
            doomed |= {run.identifier for run in users}
        else:
            target = catalog.get(RunEntry, call.identifier)
            users = [target.info]
        caller.must_own(target.info, "delete")
        for run in (run for run in users if run.state == "running"):
            raise InUse(
                f"cannot delete {label(target.info)} while {run.owner}'s run {run.identifier} "
                "goes on; stop it or let it end"
            )
        return doomed

    def _with_relatives(self, target: DataEntry) -> set[str]:
        """All that was made from it, and its owner's tensors that served only to make it."""
        everything, doomed = self._catalog.all(DataEntry), {target.info.identifier}
        while made := {
            each.info.identifier for each in everything if doomed.intersection(each.parents)
        }.difference(doomed):
            doomed |= made
        if isinstance(target, TensorEntry):
            return doomed
        tensors = {
            each.info.identifier
            for each in everything
            if isinstance(each, TensorEntry) and each.info.owner == target.info.owner
        }

        def parents(of_the_doomed: bool) -> set[str]:
            chosen = (e for e in everything if (e.info.identifier in doomed) == of_the_doomed)
            return {parent for each in chosen for parent in each.parents}

        while spent := (parents(True) & tensors) - parents(False) - doomed:
            doomed |= spent
        return doomed

"""Which workers serve each site. The broker only counts them; a claim tells who one is."""

from collections import defaultdict

from fedq_protos.reports import Environment


class Roster:
    def __init__(self) -> None:
        self.counts: dict[str, int] = {}
        # Those that were heard from last come last.
        self._heard: defaultdict[str, dict[str, Environment]] = defaultdict(dict)

    def hear(self, site: str, worker: str, environment: Environment) -> None:
        self._heard[site].pop(worker, None)
        self._heard[site][worker] = environment

    def count(self, site: str, workers: int) -> None:
        """If some have left, they are taken to be those that have been silent longest."""
        self.counts[site], heard = workers, self._heard[site]
        while len(heard) > workers:
            del heard[next(iter(heard))]

    def workers(self, site: str) -> dict[str, Environment]:
        return dict(self._heard[site])

"""Whether a round goes on, closes or fails, given what its clients have done. No I/O."""

from fedq_coordinator.aggregation.left_out import LeftOut


class Quorum:
    """The first word on each client stands, and nothing changes once the round is decided."""

    def __init__(self, clients: list[str], minimum: int | None) -> None:
        self.sampled = clients
        self.pending = set(clients)
        self.examples: dict[str, int] = {}
        self.left_out: dict[str, LeftOut] = {}
        self._minimum = minimum or len(clients)

    @property
    def is_decided(self) -> bool:
        return not self.pending or len(self.examples) + len(self.pending) < self._minimum

    def accept(self, examples: dict[str, int]) -> bool:
        """Count these clients, all or none, as they share one upload."""
        if self.is_decided or not examples.keys() <= self.pending:
            return False
        self.pending -= examples.keys()
        self.examples |= examples
        return True

    def reject(self, client: str, why: LeftOut) -> None:
        if not self.is_decided and client in self.pending:
            self.pending.remove(client)
            self.left_out[client] = why

    def expire(self, deadline: float) -> None:
        if not self.is_decided:
            late = LeftOut(f"no result within the deadline of {deadline:g} s", cause="late")
            self.left_out |= {client: late for client in self.sampled if client in self.pending}
            self.pending.clear()

    def failure(self, *, may_be_empty: bool = False) -> str | None:
        """Why a decided round cannot be committed, if it cannot."""
        if len(self.examples) < self._minimum:
            shown = list(self.left_out.items())[:10]
            lines = [
                f"it needs {self._minimum} of its {len(self.sampled)} clients "
                f"(round.min_clients), and {len(self.left_out)} cannot be counted",
                *(f"  client {client}: {why.reason}" for client, why in shown),
                *[f"\n{why.traceback.rstrip()}" for _, why in shown if why.traceback][:1],
            ]
            return "\n".join(lines)
        if not (may_be_empty or any(self.examples.values())):
            return "every client reported 0 examples, so there is nothing to average"
        return None

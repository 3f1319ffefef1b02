"""What each client is to do next, which follows from the last commit alone."""

from fedq_coordinator.state.store import StoredRun
from fedq_protos.tasks import Assignment


def assign(run: StoredRun, clients: list[str]) -> list[Assignment]:
    plan = run.plan

    def steps(client: str) -> int:
        wanted = plan.steps_per_round(client)
        if (limit := plan.epoch_limit) is None:
            return wanted
        return max(0, min(wanted, limit * plan.steps_per_epoch(client) - run.clients[client].steps))

    return [
        Assignment(
            client=client,
            position=position,
            shard=plan.clients[client],
            batch_size=plan.batch_size(client),
            first_step=run.clients[client].steps,
            steps=steps(client),
            state=run.clients[client].state,
        )
        for position, client in enumerate(clients)
    ]

"""What each client is to do next, which follows from the last commit alone."""

from fedq_coordinator.state.store import StoredRun
from fedq_protos.model_spec import LIGHTNING
from fedq_protos.tasks import Assignment


def assign(run: StoredRun, clients: list[str]) -> list[Assignment]:
    plan = run.plan

    def steps(client: str) -> int:
        wanted = plan.steps_per_round(client)
        if (limit := plan.epoch_limit) is None:
            return wanted
        return max(0, min(wanted, limit * plan.steps_per_epoch(client) - run.clients[client].steps))

    def place_in_schedule(client: str) -> dict[str, int]:
        train = plan.job.train
        if train.schedule.unit != "step" and train.step != LIGHTNING:
            return {}
        done = plan.optimizer_steps(client, run.clients[client].steps)
        if not (train.schedule.spans_the_run or train.step == LIGHTNING):
            return {"optimizer_steps_done": done}
        last = plan.job.rounds * plan.steps_per_round(client)
        if plan.epoch_limit is not None:
            last = min(last, plan.epoch_limit * plan.steps_per_epoch(client))
        return {
            "optimizer_steps_done": done,
            "optimizer_steps_in_all": plan.optimizer_steps(client, last),
        }

    return [
        Assignment(
            client=client,
            position=position,
            shard=plan.clients[client],
            batch_size=plan.batch_size(client),
            first_step=run.clients[client].steps,
            steps=steps(client),
            state=run.clients[client].state,
            **place_in_schedule(client),
        )
        for position, client in enumerate(clients)
    ]

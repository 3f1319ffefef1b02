"""The child process that talks to MLflow. Each line of its input calls a method of MlflowStore."""

import json
import os
import queue
import sys
import threading
from typing import Any

from fedq_common.errors import one_line

_RUN_TAG, _ROUNDS_TAG = "fedq.run", "fedq.rounds_logged"


class MlflowStore:
    """Every call can be repeated, also one whose outcome was never heard of."""

    def __init__(self) -> None:
        from mlflow import MlflowClient

        self._client = MlflowClient()

    def open(self, run: str, name: str, owner: str, settings: dict[str, str]) -> dict[str, Any]:
        from mlflow.entities import Param, RunTag

        client, title = self._client, os.environ.get("MLFLOW_EXPERIMENT_NAME") or "fedq"
        known = client.get_experiment_by_name(title)
        experiment = known.experiment_id if known else client.create_experiment(title)
        earlier = client.search_runs([experiment], f"tags.`{_RUN_TAG}` = '{run}'")
        tags = {_RUN_TAG: run} | ({"mlflow.user": owner} if owner else {})
        found = earlier[0] if earlier else client.create_run(experiment, None, tags, name or run)
        first, copy = found.data.params, found.info.run_id
        # MLflow lets no parameter change, and a resumed run may have more rounds.
        changes = [
            RunTag(f"changed.{key}", value)
            for key, value in (dict.fromkeys(first, "") | settings).items()
            if value != first.get(key, value) or f"changed.{key}" in found.data.tags
        ]
        new = [Param(key, value) for key, value in settings.items() if key not in first]
        client.log_batch(copy, params=new, tags=changes)
        client.update_run(copy, "RUNNING")
        rounds = int(found.data.tags.get(_ROUNDS_TAG, 0))
        return {"identifier": copy, "started": found.info.start_time, "rounds": rounds}

    def log(self, copy: str, points: list[tuple[str, float, int, int]], rounds: int) -> None:
        """A point has the same time whenever it is sent, so MLflow's database keeps it once."""
        from mlflow.entities import Metric

        self._client.log_batch(copy, metrics=[Metric(*point) for point in points])
        self._client.set_tag(copy, _ROUNDS_TAG, rounds)

    def upload(self, copy: str, file: str) -> None:
        self._client.log_artifact(copy, file)

    def end(self, copy: str, status: str) -> None:
        self._client.set_terminated(copy, status)


def _serve() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # MLflow prints links.
    calls = queue.SimpleQueue[str]()

    def listen() -> None:
        for line in sys.stdin:
            calls.put(line)
        os._exit(0)  # The coordinator is gone, and a call may be hanging.

    threading.Thread(target=listen, daemon=True).start()
    import mlflow  # noqa: F401 (now, while the coordinator starts)

    store = None
    while True:
        method, arguments = json.loads(calls.get())
        try:
            store = store or MlflowStore()
            answer = {"result": getattr(store, method)(*arguments)}
        except Exception as error:
            answer = {"error": one_line(error)[:5000]}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    _serve()

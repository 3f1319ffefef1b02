"""The coordinator's side of the process that talks to MLflow."""

import asyncio
import json
import re
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from fedq_common.errors import InvalidInput
from fedq_common.startup import environment_for_children
from fedq_coordinator.tracking import mlflow_store

_VARIABLES = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # MLflow would try again for minutes before it told of a server that is down.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_ENABLE_ASYNC_LOGGING": "false",
}


class NotLogged(Exception):
    """The call may or may not have taken effect."""


class StoreProcess:
    def __init__(self, uri: str) -> None:
        if not re.match(r"[a-z][\w+-]*://.|databricks$", uri):
            raise InvalidInput(
                "MLflow's address must be like http://localhost:5000 or sqlite:///mlflow.db"
            )
        if find_spec("mlflow") is None:
            raise InvalidInput("MLflow is not installed: pip install 'fedq[mlflow]'")
        self._environment = environment_for_children() | _VARIABLES | {"MLFLOW_TRACKING_URI": uri}
        self._process: Process | None = None

    async def started(self) -> Process:
        self._process = self._process or await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", mlflow_store.__name__),
            stdin=PIPE,
            stdout=PIPE,
            stderr=DEVNULL,
            env=self._environment,
            start_new_session=True,  # After Ctrl-C it still has the end of the run to tell.
        )
        return self._process

    async def call(self, method: str, *arguments: object) -> Any:
        """One at a time."""
        process = await self.started()
        assert process.stdin and process.stdout  # noqa: PT018
        process.stdin.write(json.dumps([method, arguments]).encode() + b"\n")
        if not (line := await process.stdout.readline()):
            await self.stop()
            raise NotLogged("MLflow's client has crashed; see whether `import mlflow` works")
        if "error" in (answer := json.loads(line)):
            raise NotLogged(answer["error"])
        return answer["result"]

    async def stop(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(ProcessLookupError):
                process.kill()
            await process.communicate()

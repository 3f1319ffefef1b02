"""Runs a job once for each write that its coordinator makes, failing it at that write.

    python -m support.saboteur kill|disk-full JOB.toml FOLDER

Attempt N leaves FOLDER/N, failed and then resumed. Forking spares each the import of torch.
"""

import asyncio
import errno
import gc
import itertools
import json
import os
import signal
import sqlite3
import sys
import traceback
from pathlib import Path

import torch

from fedq._run.command import run_job
from fedq._run.job_file import load_job
from fedq._run.local_cluster import ClusterSettings
from fedq_common.errors import RunFailed
from fedq_common.logs import configure_logs

CLEAR_ERROR, NO_SUCH_WRITE = 10, 11


class Saboteur:
    def __init__(self, fault, out, at):
        self.fault, self.out, self.at = fault, str(out), at
        self.writes = itertools.count()
        self.has_struck = False

    def is_due(self):
        if next(self.writes) != self.at:
            return False
        if self.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        self.has_struck = True
        return True

    def on_audit(self, event, args):
        writes = event in ("os.rename", "os.remove") or (event == "open" and args[2] & os.O_CREAT)
        if writes and str(args[0]).startswith(self.out) and self.is_due():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def install(self):
        connect = sqlite3.connect

        def traced(*args, **kwargs):
            database = connect(*args, **kwargs)
            database.set_trace_callback(self.on_statement)
            return database

        sys.addaudithook(self.on_audit)
        if self.fault == "kill":
            sqlite3.connect = traced

    def on_statement(self, statement):
        if statement.startswith(("INSERT", "UPDATE", "COMMIT")):
            self.is_due()


def attempt(job_file, out, saboteur=None):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    status = 1
    try:
        sys.stdout = sys.stderr
        if saboteur:
            saboteur.install()
        cluster = ClusterSettings(None, None, "cpu", "error")
        asyncio.run(run_job(load_job(job_file, []), job_file, out, cluster))
        status = NO_SUCH_WRITE if saboteur and not saboteur.has_struck else 0
    except RunFailed as error:
        status = CLEAR_ERROR if "No space left on device" in str(error) else 1
    except BaseException:
        traceback.print_exc()
    os._exit(status)


def main(fault, job_file, folder):
    configure_logs("error")
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.optim.SGD([torch.zeros(1, requires_grad=True)]).zero_grad()
    gc.freeze()  # A collection would copy every page of the parent.
    for at in itertools.count():
        out = Path(folder, str(at))
        broken = attempt(Path(job_file), out, Saboteur(fault, out, at))
        if broken == NO_SUCH_WRITE:
            return
        resumed = attempt(Path(job_file), out)
        print(json.dumps({"out": str(out), "broken": broken, "resumed": resumed}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

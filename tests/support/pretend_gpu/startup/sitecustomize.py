"""On PYTHONPATH, this gives a new process the pretend GPU as soon as it has imported torch."""

import atexit
import json
import os
import sys


def _on_import(event, arguments):
    torch = sys.modules.get("torch")
    is_due = event == "import" and arguments[0].startswith("fedq") and torch is not None
    if is_due and not _kept and not torch.__spec__._initializing:
        _kept.append(None)
        from support.pretend_gpu import VARIABLE, api

        _kept.append(api.installed(json.loads(os.environ[VARIABLE]), may_abort=True))
        _kept[-1].__enter__()
        atexit.register(_kept[-1].__exit__, None, None, None)


_kept = []
sys.addaudithook(_on_import)

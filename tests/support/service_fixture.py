"""Makes a state folder of the service, with one of each thing and a run that has not ended.

PYTHONPATH=tests python -m support.service_fixture tests/fixtures/service-VERSION
"""

import shutil
import sys
from pathlib import Path

import torch

import fedq
from support import zoo
from support.learning import QUIET, records

EPOCHS = 12
SETTINGS = QUIET | {"optimizer": fedq.Adam(0.01), "train": {"keep_optimizer_state": True}}


def make(folder):
    folder.mkdir()
    torch.manual_seed(0)
    with fedq.connect(state=folder, device="cpu") as fed:
        x, y = map(fed.RemoteTensor, records().tensors)
        data = fed.RemoteDataset(inputs=[x], labels=y, name="stored")
        learner = fed.RemoteLearner(zoo.mlp(), data.federate(2), form="graph", **SETTINGS)
        learner.fit(2)
        learner.test(metric="accuracy")
        learner.fit(EPOCHS - 2, resume=True, wait=False)
    history = folder / "runs" / learner.run.identifier / "history.jsonl"
    assert len(history.read_text().splitlines()) < EPOCHS, "the run ended too soon; try again"
    for name in ("transfers", "errands"):
        shutil.rmtree(folder / name)
    for lock in folder.rglob("lock"):
        lock.unlink()


if __name__ == "__main__":
    make(Path(sys.argv[1]))

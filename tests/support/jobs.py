"""Job files with their data, in a test's own folder."""

import json
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.torch import load_file

from fedq._run.command import run_job
from fedq._run.job_file import load_job
from fedq._run.local_cluster import ClusterSettings
from fedq._run.run_folder import RunFolder
from fedq_worker.worker import WorkerSettings
from support import zoo


def examples(rows, seed=0):
    """Three classes that a small model can learn."""
    x = np.random.default_rng(seed).normal(size=(rows, 6)).astype(np.float32)
    return x, x[:, 3:].argmax(1)


def as_toml(value):
    if isinstance(value, dict):
        return (
            "{"
            + ", ".join(f"{json.dumps(key)} = {as_toml(each)}" for key, each in value.items())
            + "}"
        )
    if isinstance(value, list):
        return "[" + ", ".join(map(as_toml, value)) + "]"
    return json.dumps(str(value) if isinstance(value, Path) else value)


def trusting(device):
    """Settings for a worker inside the test's own process."""
    return WorkerSettings(device, trusts=lambda run: True, in_process=True)


class Job:
    """One file for each client, unless `data` says otherwise."""

    def __init__(self, folder, sizes=(20, 33, 12), factory="mlp", args=None, **tables):
        folder.mkdir(exist_ok=True)
        self.folder, self.file, self.out = folder, folder / "job.toml", folder / "out"
        self.clients = [examples(rows, seed) for seed, rows in enumerate(sizes)]
        for number, (x, y) in enumerate(self.clients):
            x[:, 0], x[:, 1] = number, np.arange(len(x)) / 64
            self.save(f"{number}.npz", x, y)
        self.save("test.npz", *examples(50, seed=99))
        self.tables = {
            "rounds": 2,
            "model": {"factory": f"support.zoo:{factory}", "args": args or {}},
            "data": {"train": [f"{number}.npz" for number in range(len(sizes))]},
            "train": {"batch_size": 8, "optimizer": {"name": "sgd", "lr": 0.1}},
        }
        self.change(**tables)

    def save(self, name, x, y):
        np.savez(self.folder / name, x=x, y=y)

    def change(self, **tables):
        for name, value in tables.items():
            merge = isinstance(value, dict) and name != "strategy"
            self.tables[name] = self.tables.get(name, {}) | value if merge else value
        self.file.write_text("".join(f"{k} = {as_toml(v)}\n" for k, v in self.tables.items()))
        return self

    async def run(
        self, *overrides, broker=None, workers=None, device="auto", sites=(), capture=True
    ):
        """`fedq run`, in this process."""
        if broker is None and device == "auto":
            device = "cpu"
        cluster = ClusterSettings(broker, workers, device, "warning", tuple(sites), capture=capture)
        await run_job(load_job(self.file, list(overrides)), self.file, self.out, cluster)
        return self

    async def stored_run(self, resources):
        """As `fedq run` has it before the engine starts, where no site must be asked."""
        return await RunFolder(load_job(self.file, []), self.out, resources).admitted_run(ask=None)

    @property
    def history(self):
        path = self.out / "history.jsonl"
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        return [json.loads(line) for line in lines if line.endswith("\n")]

    @property
    def weights(self):
        return {k: v.clone() for k, v in load_file(self.out / "model.safetensors").items()}

    @property
    def bits(self):
        """All of the result that may not depend on timing."""
        stable = [
            {key: value for key, value in record.items() if not key.startswith(("bytes", "sec"))}
            for record in self.history
        ]
        return (self.out / "model.safetensors").read_bytes(), stable


class PuppetJob(Job):
    def __init__(self, folder, sizes=(20, 33, 12), **tables):
        self.stage = folder / "stage"
        self.stage.mkdir(parents=True)
        tables["round"] = {"clients_per_task": 1} | tables.get("round", {})
        super().__init__(folder, sizes, "Puppet", {"stage": self.stage}, **tables)
        self.change(model={"form": "recipe"})  # No other form could read the stage.

    def tell(self, client, order, *, once=False):
        (self.stage / f"{client}{'.once' * once}").write_text(order)

    def release(self):
        (self.stage / "go").touch()

    def steps(self, client):
        """For each step that the client began: the worker's pid, and the rows of the batch."""
        path = self.stage / "steps"
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        fields = [line.split() for line in lines if line.endswith("\n")]
        return [
            (int(pid), [round(float(row) * 64) for row in rows])
            for who, pid, *rows in fields
            if who == str(client)
        ]

    async def unbroken(self):
        """The bits of the same job when nothing goes wrong."""
        twin = PuppetJob(self.folder / "twin", [len(x) for x, _ in self.clients])
        twin.change(**{name: table for name, table in self.tables.items() if name != "model"})
        return (await twin.run()).bits


class BallastJob(Job):
    """Each round lowers every weight by exactly 2: the mean of client 0's 1 and client 1's 3."""

    def __init__(self, folder, megabytes, pieces=1, **tables):
        train = {"loss": "support.zoo:output_as_loss", "optimizer": {"name": "sgd", "lr": 1}}
        args = {"megabytes": megabytes, "pieces": pieces}
        super().__init__(folder, [1, 1], "Ballast", args, train=train)
        self.change(**({"rounds": 1, "round": {"clients_per_task": 1}} | tables))
        for client, pull in enumerate([1.0, 3.0]):
            self.save(f"{client}.npz", np.array([[pull]]), np.array([0]))

    def is_exact(self):
        shift = 2 * self.tables["rounds"]
        with safe_open(self.out / "model.safetensors", "pt") as saved:
            pieces = (saved.get_tensor(f"pieces.{i}") for i in range(len(saved.keys())))
            return all(
                piece.equal(zoo.ballast_piece(len(piece), index) - shift)
                for index, piece in enumerate(pieces)
            )


class PulledJob(Job):
    """Each step of plain SGD at rate 1 moves client k's weights by exactly `pulls[k]`."""

    def __init__(self, folder, pulls, sizes=None, shapes=None, **tables):
        sizes = sizes or [1] * len(pulls)
        train = {"loss": "support.zoo:output_as_loss", "optimizer": {"name": "sgd", "lr": 1}}
        args = {"shapes": shapes or [[len(pulls[0])]]}
        super().__init__(folder, sizes, "Pulled", args, train=train)
        self.change(**({"rounds": 1} | tables))
        for client, (pull, size) in enumerate(zip(pulls, sizes, strict=True)):
            self.save(f"{client}.npz", np.tile(np.float32(pull), (size, 1)), np.zeros(size))

    @property
    def values(self):
        return self.weights["weights.0"].tolist()

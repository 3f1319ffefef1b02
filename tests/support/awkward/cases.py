"""One seed's choice of model, loss, form, strategy, privacy and workers."""

import random
import re
from typing import NamedTuple

import torch

from support.awkward.models import TASKS, Stack
from support.awkward.registry import ALWAYS, LAYERS
from support.jobs import Job, examples

ROUNDS = 2
# Adam's usual eps would turn a gradient that is zero but for rounding into a whole step.
OPTIMIZERS = [
    {"name": "sgd", "lr": 0.1},
    {"name": "sgd", "lr": 0.05, "momentum": 0.9},
    {"name": "adamw", "lr": 0.01, "eps": 0.01, "weight_decay": 0.1},
]
STRATEGIES = {
    "fed_avg_w": {},
    "fed_avg_u": {},
    "fed_avg_g": {},
    "fed_prox": {"mu": 0.5},
    "fed_avg_m": {"momentum": 0.7},
    "scaffold": {},
    "median": {},
}
NO_CLIPPING = 1000.0
_REFUSALS = {
    ALWAYS: "resizes layers...bank",
    "graph": "- as a graph: ",
    "code": "- as code: ",
    "privacy": "cannot be made private",
    "fed_avg_g": "fed_avg_g sends only gradients",
}


class Case(NamedTuple):
    layers: list[str]
    task: str
    form: str
    strategy: str
    optimizer: dict
    keeps_state: bool
    sizes: list[int]
    # Of DP-SGD, which gets whole batches and no noise.
    max_grad_norm: float | None
    workers: int

    @classmethod
    def drawn(cls, seed):
        """Consecutive seeds go through all of the layers."""
        draw, names = random.Random(seed), sorted(LAYERS)
        others = [name for name in names if ALWAYS not in LAYERS[name][1]]
        layers = [names[seed % len(names)], *draw.sample(others, draw.randrange(3))]
        strategy = draw.choice(list(STRATEGIES))
        return cls(
            layers=draw.sample(layers, len(layers)),
            task=draw.choice(list(TASKS)),
            form=draw.choice(["recipe", "recipe", "graph", "code"]),
            strategy=strategy,
            optimizer=draw.choice(OPTIMIZERS),
            keeps_state=draw.random() < 0.5 and strategy != "fed_avg_g",
            sizes=[draw.choice([1, 3, 4, 6, 9]) for _ in range(3)],
            max_grad_norm=draw.choice([None, None, None, NO_CLIPPING, 0.3]),
            workers=draw.choice([1, 1, 2, 3]),
        )

    @property
    def batch_size(self):
        return 16 if self.max_grad_norm else 4

    @property
    def epochs(self):
        return 2 if self.max_grad_norm == NO_CLIPPING else 1

    def may_be_refused_with(self, message):
        reasons = set(TASKS[self.task].refusals).union(*(LAYERS[name][1] for name in self.layers))
        reasons &= {ALWAYS, self.form, self.strategy, self.max_grad_norm and "privacy"}
        return any(re.search(_REFUSALS[reason], message) for reason in reasons)

    def model(self):
        torch.manual_seed(0)
        return Stack(self.layers, self.task)

    def examples(self, rows, seed):
        x, _ = examples(rows, seed)
        return x, TASKS[self.task].labels(x)

    @property
    def clients(self):
        return [self.examples(rows, seed) for seed, rows in enumerate(self.sizes)]

    @property
    def test_data(self):
        return self.examples(4, seed=99)

    def job(self, folder):
        job = Job(folder, self.sizes, rounds=ROUNDS, data={"test": "test.npz"})
        for name, (x, y) in [*enumerate(self.clients), ("test", self.test_data)]:
            job.save(f"{name}.npz", x, y)
        args = {"layers": self.layers, "task": self.task}
        train = {
            "loss": TASKS[self.task].loss,
            "optimizer": self.optimizer,
            "batch_size": self.batch_size,
            "epochs": self.epochs,
        }
        if self.strategy != "fed_avg_g":
            train["keep_optimizer_state"] = self.keeps_state
        if self.max_grad_norm:
            quiet = {"noise_multiplier": 1e-6, "accountant": "rdp"}
            job.change(privacy=quiet | {"max_grad_norm": self.max_grad_norm})
        return job.change(
            model={"factory": f"{Stack.__module__}:Stack", "args": args, "form": self.form},
            strategy={"name": self.strategy} | STRATEGIES[self.strategy],
            train=train,
        )

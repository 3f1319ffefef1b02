"""DP-SGD on the tanh CNN of Tramèr and Boneh (ICLR 2021): speed against Opacus, and accuracy.

    python benchmarks/privacy.py speed [--device cuda]
    python benchmarks/privacy.py accuracy [--data /usr/share/datasets/fashion-mnist]

`speed` times whole steps on batches of 2,048, on one thread, with the contenders taking turns.
`accuracy` trains through `fedq run` as the paper did: it reports 86.0% on Fashion-MNIST.
Each exits with status 1 if it misses its target.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

BATCH, LR, MOMENTUM, CLIP, NOISE = 2048, 4.0, 0.9, 0.1, 2.15
EPOCHS, STEPS_PER_EPOCH, PUBLISHED = 40, 29, 0.86
WARM_UP_STEPS, TIMED_STEPS = 2, 7

Step = Callable[[Tensor, Tensor], None]


def tanh_cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 8, stride=2, padding=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
        *(nn.Conv2d(16, 32, 4, stride=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)),
    )


class OwnClass(nn.Module):
    """The same network in a class that fedq cannot see through, so that it takes vmap."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = tanh_cnn()

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)


def fedq_step(model: nn.Module, device: torch.device) -> Step:
    from fedq_common.strategies import strategy_named
    from fedq_common.training.losses import objective
    from fedq_protos.privacy import StepNoise
    from fedq_protos.tasks import Named
    from fedq_worker.trainer.pytorch.dp_sgd.client import DpSgdStepper
    from fedq_worker.trainer.pytorch.dp_sgd.gradients import piece_size
    from fedq_worker.trainer.pytorch.replica import Replica
    from fedq_worker.trainer.pytorch.stepper import StepRule

    sgd = Named(name="sgd", args={"momentum": MOMENTUM})
    rule = StepRule(sgd, strategy_named(Named(name="fed_avg_w")))
    replica = Replica(model, objective("cross_entropy"), device)
    stepper = DpSgdStepper(replica, rule, lambda: None, tolerant=False)
    stepper.begin(LR, {}, {})

    def step(x: Tensor, y: Tensor) -> None:
        pieces = zip(x.split(piece_size(device)), y.split(piece_size(device)), strict=True)
        batch = ({"x": inputs, "y": labels} for inputs, labels in pieces)
        stepper.noised_step(batch, BATCH, StepNoise(noise=NOISE, max_grad_norm=CLIP))

    return step


def opacus_step(mode: str, device: torch.device, at_once: int = BATCH) -> Step:
    """`at_once` splits the batch as Opacus's BatchMemoryManager does."""
    from opacus import PrivacyEngine

    model, loss = tanh_cnn().to(device), nn.CrossEntropyLoss()
    model, optimizer, *rest = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=LR, momentum=MOMENTUM),
        criterion=loss,
        data_loader=DataLoader(TensorDataset(torch.zeros(30 * BATCH)), BATCH),
        noise_multiplier=NOISE,
        max_grad_norm=CLIP,
        grad_sample_mode=mode,
    )
    loss = rest[0] if mode == "ghost" else loss

    def step(x: Tensor, y: Tensor) -> None:
        for start in range(0, BATCH, at_once):
            optimizer.signal_skip_step(start + at_once < BATCH)
            loss(model(x[start : start + at_once]), y[start : start + at_once]).backward()
            optimizer.step()
            optimizer.zero_grad()

    return step


def speed(device: torch.device) -> bool:
    warnings.simplefilter("ignore", UserWarning)
    torch.set_num_threads(1)
    ours = {"fedq": fedq_step(tanh_cnn(), device), "fedq, own class": fedq_step(OwnClass(), device)}
    theirs = {
        "Opacus, hooks": opacus_step("hooks", device),
        "Opacus, hooks, 128 at once": opacus_step("hooks", device, 128),
        "Opacus, ghost clipping": opacus_step("ghost", device),
    }
    x, y = torch.rand(BATCH, 1, 28, 28, device=device), torch.randint(10, [BATCH], device=device)
    # Processor time is not disturbed by other programs, but cannot see a GPU's work.
    clock = time.process_time if device.type == "cpu" else time.perf_counter
    seconds: dict[str, list[float]] = {name: [] for name in ours | theirs}
    for _ in range(WARM_UP_STEPS + TIMED_STEPS):
        for name, step in (ours | theirs).items():
            started = clock()
            step(x, y)
            if device.type == "cuda":
                torch.cuda.synchronize()
            seconds[name].append(clock() - started)
    medians = {name: statistics.median(each[WARM_UP_STEPS:]) for name, each in seconds.items()}
    for name, median in medians.items():
        print(f"{name:28}{1000 * median:7.1f} ms a step")
    return medians["fedq"] <= min(medians[name] for name in theirs)


def accuracy(data: Path, device: str) -> bool:
    path = json.dumps(str(data))
    job = f"""
        rounds = {EPOCHS}
        model = {{ factory = "{Path(__file__).stem}:tanh_cnn" }}
        data = {{ train = {path}, test = {path}, shape = [1, 28, 28] }}
        privacy = {{ noise_multiplier = {NOISE}, max_grad_norm = {CLIP}, delta = 1e-5 }}
        [train]
        steps = {STEPS_PER_EPOCH}
        batch_size = {BATCH}
        optimizer = {{ name = "sgd", lr = {LR}, momentum = {MOMENTUM} }}
        threads = 1
    """
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "job.toml")).write_text(job)
        command = [sys.executable, "-m", "fedq", "run", file, "--out", Path(folder, "out")]
        subprocess.run([*command, "--device", device], cwd=Path(__file__).parent, check=True)
        last = json.loads(Path(folder, "out", "history.jsonl").read_text().splitlines()[-1])
    print(
        f"{last['test_accuracy']:.2%} at epsilon {last['epsilon']:.2f}; published {PUBLISHED:.1%}"
    )
    return abs(last["test_accuracy"] - PUBLISHED) <= 0.01


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "accuracy"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    options = parser.parse_args()
    if options.what == "speed":
        sys.exit(not speed(torch.device(options.device)))
    sys.exit(not accuracy(options.data.absolute(), options.device))


if __name__ == "__main__":
    main()

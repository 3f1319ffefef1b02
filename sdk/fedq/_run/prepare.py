"""Turning a job into a plan: reading its data, building its model and checking both."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from torch import Tensor, nn

from fedq._run import fit
from fedq._run.job_file import explain
from fedq._run.personal import personal_names
from fedq_common import code
from fedq_common.data.partitions import partition
from fedq_common.data.readers import files_of, read_examples
from fedq_common.errors import FedqError, InvalidInput, users_line
from fedq_common.files import blob_of
from fedq_common.models import Parts, build_model, parts_of
from fedq_common.objectives import cast, objective
from fedq_common.strategies import objection, strategy_named
from fedq_common.tensors import Spec, load_tensors, mismatches
from fedq_coordinator.plan import Head, Plan
from fedq_coordinator.store import Store, StoredRun
from fedq_protos.job import LOSSES, Iid, Job
from fedq_protos.names import Code
from fedq_protos.tasks import Casting, Recipe, Shard


class _Data(NamedTuple):
    source: str
    x: Tensor
    y: Tensor
    divide_by: float


@contextmanager
def _users_code(what: str) -> Iterator[None]:
    try:
        yield
    except FedqError:
        raise
    except SystemExit as error:
        raise InvalidInput(
            f"{what}: it tried to exit, as sys.exit and argparse do ({users_line(error)}); "
            'put script code under `if __name__ == "__main__":`'
        ) from None
    except Exception as error:
        raise fit.user_error(what, error) from error


def _identify(name: str) -> Code:
    with _users_code(f"cannot import {name}"):
        return code.identify(name)


def _loss(job: Job) -> Code | str:
    return job.train.loss if job.train.loss in LOSSES else _identify(job.train.loss)


def check_strategy(job: Job) -> None:
    try:
        strategy = strategy_named(job.strategy)
    except ValidationError as error:
        raise InvalidInput(explain(error, job.strategy.args, within=("strategy",))) from error
    if reason := objection(strategy, job):
        raise InvalidInput(f"the strategy {job.strategy.name} does not suit this job: {reason}")


def sources(job: Job) -> dict[str, str]:
    """A hash of all that the job names outside itself. A file that only moved keeps its hash."""
    splits = {"train": job.data.train} | {split: [p] for split, p in job.data.held_out.items()}
    files = {
        f"data.{split}": [file for path in paths for file in files_of(Path(path), split)]
        for split, paths in splits.items()
    }
    if job.model.weights:
        files["model.weights"] = [Path(job.model.weights)]
    try:
        hashes = {key: " ".join(blob_of(f).sha256 for f in each) for key, each in files.items()}
    except OSError as error:
        raise InvalidInput(f"cannot read {error.filename}: {error.strerror}") from error
    imported = {"model.factory": _identify(job.model.factory), "train.loss": _loss(job)}
    return hashes | {k: c.digest for k, c in imported.items() if isinstance(c, Code) and c.digest}


@dataclass
class Prepared:
    """Checked and in memory. Nothing is written until `store_in`."""

    job: Job
    parts: Parts
    personal: set[str]
    casting: Casting
    clients: dict[str, tuple[_Data, Tensor | slice]]
    held_out: dict[str, _Data]

    def store_in(self, store: Store, hashes: dict[str, str]) -> StoredRun:
        def shard(data: _Data, rows: Tensor | slice = slice(None)) -> Shard:
            x, y = data.x[rows], data.y[rows]
            return Shard(blob=store.blobs.save({"x": x, "y": y}), rows=len(x))

        job, parts = self.job, self.parts
        shared = parts.parameters | parts.buffers
        personal = {name: shared.pop(name) for name in self.personal}
        recipe = Recipe(
            factory=_identify(job.model.factory),
            args=job.model.args,
            frozen=store.blobs.save(parts.frozen) if parts.frozen else None,
            personal=store.blobs.save(personal) if personal else None,
            loss=_loss(job),
            casting=self.casting,
        )
        plan = Plan(
            job=job,
            sources=hashes,
            recipe=recipe,
            parameters=[name for name in parts.parameters if name in shared],
            aliases=parts.aliases,
            clients={client: shard(*share) for client, share in self.clients.items()},
            held_out={split: shard(data) for split, data in self.held_out.items()},
        )
        weights = store.blobs.save(shared)
        head = Head(round=0, weights=weights, clients_per_task=job.round.clients_per_task or 1)
        return store.create_run(plan, head)


def prepare(job: Job) -> Prepared:
    with _users_code(f"{job.model.factory} failed"):
        model = build_model(_identify(job.model.factory), job.model.args, job.seed)
    train = [_read(job, path, "train") for path in job.data.train]
    held_out = {split: _read(job, path, split) for split, path in job.data.held_out.items()}
    if not any(len(data.x) for data in train):
        raise InvalidInput("data.train holds 0 examples, so there is nothing to train on")
    for data in held_out.values():
        if not len(data.x):
            raise InvalidInput(f"{data.source} holds 0 examples")
    casting = _check_fit(job, model, [data for data in (*train, *held_out.values()) if len(data.x)])

    parts = parts_of(model)
    if not parts.parameters:
        raise InvalidInput(f"{job.model.factory} returned a model with nothing to train")
    if job.model.weights:
        _load_weights(parts, job.model.weights)
    for name, value in (parts.parameters | parts.frozen).items():
        if not value.isfinite().all():
            raise InvalidInput(f"the initial tensor {name!r} holds NaN or infinity")
    personal = personal_names(job.personal, model, parts) if job.personal else set()
    return Prepared(job, parts, personal, casting, _split(job, train), held_out)


def _read(job: Job, path: str, split: str) -> _Data:
    examples = read_examples(Path(path), split)
    x = fit.reshape(torch.from_numpy(examples.x), job.data.shape, path)
    y = fit.as_labels(torch.from_numpy(examples.y), job.train.loss, path)
    return _Data(path, x, y, job.data.divide_by or examples.divide_by)


def _check_fit(job: Job, model: nn.Module, everything: list[_Data]) -> Casting:
    loss, first = _loss(job), everything[0]
    # Files may differ in type, and a float among them must not be cut to a whole number.
    x_type = next((d.x.dtype for d in everything if d.x.is_floating_point()), first.x.dtype)
    y_type = next((d.y.dtype for d in everything if d.y.is_floating_point()), first.y.dtype)
    for data in everything:
        if data.divide_by != first.divide_by:
            raise InvalidInput(
                f"only one of {first.source} and {data.source} holds IDX pixels, which are divided "
                "by 255; set data.divide_by to scale both alike"
            )
        if loss == "cross_entropy" and data.y.is_floating_point() != first.y.is_floating_point():
            raise InvalidInput(
                f"only one of {first.source} and {data.source} gives its labels as probabilities"
            )
    for data in everything:
        rows = fit.telling_rows(data.x)
        x, y = data.x[rows].to(x_type), data.y[rows].to(y_type)
        casting, output = fit.choose_casting(model, x, y, loss, data.divide_by, data.source)
        fit.check_labels(data.y, output, loss, data.source)
        with _users_code(f"cannot make the loss {job.train.loss}"):
            scoring = objective(loss)
        has_accuracy = fit.check_loss(scoring, output, cast(x, y, casting)[1], data.source)
    if job.best_metric == "validation_accuracy" and not has_accuracy:
        raise InvalidInput(f"checkpoints.best: the loss {job.train.loss} has no accuracy")
    return casting


def _load_weights(parts: Parts, path: str) -> None:
    try:
        given = load_tensors(Path(path))
    except SafetensorError as error:
        raise InvalidInput(f"{path} is not a safetensors file ({error})") from error
    # A tied tensor may have been saved under any of its names.
    given = {parts.aliases.get(name, name): value for name, value in given.items()}
    wanted = parts.parameters | parts.buffers | parts.frozen
    expected = {name: Spec.of(value) for name, value in wanted.items()}
    found = {name: Spec(wanted.get(name, t).dtype, tuple(t.shape)) for name, t in given.items()}
    if problems := list(mismatches(expected, found).values()):
        raise InvalidInput(f"{path} does not fit the model: {'; '.join(problems[:5])}")
    with torch.no_grad():
        for name, value in wanted.items():
            value.copy_(given[name])


def _split(job: Job, train: list[_Data]) -> dict[str, tuple[_Data, Tensor | slice]]:
    if len(train) > 1 or job.data.clients is None:
        return {str(index): (data, slice(None)) for index, data in enumerate(train)}
    shares = partition(train[0].y.numpy(), job.data.clients, job.data.partition or Iid(), job.seed)
    return {str(index): (train[0], torch.from_numpy(rows)) for index, rows in enumerate(shares)}

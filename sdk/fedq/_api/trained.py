"""A run's model as a module again, from the run's folder or from the service."""

import os
import sqlite3
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from torch import nn

from fedq._api import models
from fedq._api.predicting import Predictor
from fedq._api.run import Run
from fedq._api.transfer import transferring
from fedq._models.borrowing import keeping_random_state
from fedq._planning.model_files import model_of
from fedq._planning.pretrained import name_classes, pretrained_model
from fedq_common import code
from fedq_common.data.tokenizers import Tokenizer
from fedq_common.errors import InvalidInput, NotFound, users_code
from fedq_common.files import scratch_folder
from fedq_common.forms.loading import load_model
from fedq_common.tensors import Tensors, load_tensors
from fedq_coordinator.state import outputs
from fedq_coordinator.state.plan import Plan
from fedq_coordinator.state.store import DATABASE, StoredRun, open_store
from fedq_protos.forms import GraphForm, RecipeForm
from fedq_protos.names import Blob
from fedq_protos.service import PLAN

Which = Literal["last", "best"] | int
RunOrFolder = Run | str | os.PathLike[str]


@dataclass(frozen=True)
class TrainedModel:
    plan: Plan
    weights: Tensors
    path_of: Callable[[Blob], Path]

    @property
    def tokenizer(self) -> Tokenizer | None:
        blob = self.plan.blueprint.tokenizer
        return Tokenizer.read(self.path_of(blob)) if blob else None

    def module(self) -> nn.Module:
        """In eval mode."""
        if self.plan.blueprint.is_flower:
            ordered = (self.weights[str(place)] for place in range(len(self.weights)))
            return nn.ParameterList(nn.Parameter(each, False) for each in ordered).eval()
        with (
            keeping_random_state(),
            _importing_from(self.plan.origin.folder),
            users_code("cannot build the model"),
        ):
            module = self._built()
        models.load_into(module, self.weights)
        return module.eval()

    def predictor(self) -> Predictor:
        if self.plan.blueprint.is_flower:
            raise InvalidInput("a Flower client has no way to predict")
        return Predictor(self.module(), self.plan, self.tokenizer)

    def from_its_base(self) -> nn.Module:
        """As model.pretrained gives it, before any training."""
        job, shape = self.plan.job, self.plan.blueprint.casting.output_shape
        classes = shape[0] if shape and job.model.task == "classification" else None
        name_classes(
            model := pretrained_model(job, self.tokenizer, classes), self.plan.layout.classes
        )
        return model

    def _built(self) -> nn.Module:
        """The user's own class where it can be had, since a graph has no method but forward."""
        job, form = self.plan.job, self.plan.blueprint.form
        if isinstance(form, GraphForm) and job.model.pretrained:
            return self.from_its_base()
        if isinstance(form, GraphForm) and job.model.factory and _is_importable(job.model.factory):
            return model_of(job)[0]
        if (
            isinstance(form, RecipeForm) and form.factory.digest
        ):  # Its file may have been edited since.
            if (now := code.identify(form.factory.name)) != form.factory:
                warnings.warn(f"the source of {now.name} has changed since the run", stacklevel=4)
            form = form.model_copy(update={"factory": now})
        return load_model(form, self.path_of, job.seed)


def load(run: RunOrFolder, model: Which = "last") -> nn.Module:
    """A run's module with its weights: the last, the best, or those of a checkpoint's round.

    `run` is the --out folder of `fedq run`, or a Run. Building the module runs its job's code.
    Unless it has a `predict` of its own, it gains one for files and rows as they were trained on.
    """
    with trained_model(run, model) as trained:
        module = trained.module()
        if not (hasattr(module, "predict") or trained.plan.blueprint.is_flower):
            vars(module)["predict"] = Predictor(module, trained.plan, trained.tokenizer)
        return module


@contextmanager
def trained_model(run: RunOrFolder, which: Which) -> Iterator[TrainedModel]:
    if which not in ("last", "best") and not (isinstance(which, int) and which > 0):
        raise InvalidInput(
            f'the model is "last", "best" or a checkpoint\'s round, not {which!r:.80}'
        )
    with scratch_folder("fedq-model-") as scratch:
        if isinstance(run, Run):
            with transferring(run._service) as moving:
                moving.download(moving.export("plan", run.identifier).blobs, scratch)
            plan = Plan.model_validate_json((scratch / PLAN).read_bytes())
            weights = models.fetch_weights(run._service, None, run.identifier, which, False)
            yield TrainedModel(plan, weights, lambda blob: scratch / blob.sha256)
            return
        with _stored_run(folder := Path(run)) as stored:
            path = scratch / outputs.MODEL
            if which == "last":  # After a kill, the file in the folder may be rounds behind.
                outputs.Outputs(scratch, stored, drafts=scratch).write_model()
            elif not (
                path := folder
                / (outputs.BEST if which == "best" else outputs.checkpoint_name(which))
            ).exists():
                lacked = outputs.NO_BEST if which == "best" else f"checkpoint of round {which}"
                raise NotFound(f"{folder} has no {lacked}")
            yield TrainedModel(stored.plan, load_tensors(path), stored.blobs.path)


@contextmanager
def _stored_run(folder: Path) -> Iterator[StoredRun]:
    if not os.path.isfile(folder / "state" / DATABASE):  # noqa: PTH113 (Path's raises for a long name)
        raise NotFound(f"{folder} is not the --out of `fedq run`: it has no state/{DATABASE}")
    with ExitStack() as stack:
        try:
            run = stack.enter_context(open_store(folder / "state")).find_run()
        except (OSError, sqlite3.OperationalError) as error:
            raise InvalidInput(f"cannot open {folder / 'state'}: {error}") from error
        if not (run and run.head.round):
            raise NotFound(f"{folder} holds no round that was trained")
        run.verify()
        yield run


@contextmanager
def _importing_from(folder: str | None) -> Iterator[None]:
    """The job's own modules, and not those of the same names that another job has brought."""

    def is_shadowing(name: str) -> bool:
        place, file = (
            Path(folder or "", name.partition(".")[0]),
            getattr(sys.modules[name], "__file__", None),
        )
        is_there = place.with_suffix(".py").is_file() or (place / "__init__.py").is_file()
        return bool(folder and file and is_there and not Path(file).is_relative_to(folder))

    path = list(sys.path)
    others = {name: sys.modules.pop(name) for name in list(filter(is_shadowing, list(sys.modules)))}
    sys.path[:0] = [*filter(None, [folder]), str(Path.cwd())]
    try:
        yield
    except code.Unavailable as error:
        raise InvalidInput(
            f"{error}; it is looked for in {folder or 'sys.path'} and here"
        ) from error
    finally:
        sys.path[:] = path
        sys.modules.update(others)


def _is_importable(name: str) -> bool:
    try:
        code.identify(name)
    except InvalidInput:
        return False
    return True

"""From a live model and what is known of the data to a plan and its blobs."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import nn

from fedq._models.arithmetic import check_arithmetic
from fedq._models.choice import PackedModel, choose_form
from fedq._planning.data import DataSummary
from fedq._planning.personal_layers import personal_names
from fedq._planning.signature import ModelSignature
from fedq_common import code
from fedq_common.data.splits import ShardData
from fedq_common.data.table import Table
from fedq_common.errors import InvalidInput
from fedq_common.models import Parts, parts_of
from fedq_common.privacy.objections import form_objection, model_objection
from fedq_coordinator.state.blobs import BlobFolder
from fedq_coordinator.state.plan import Head, Plan
from fedq_coordinator.state.privacy_cost import calibrated
from fedq_protos.forms import PolicyReport, RecipeForm
from fedq_protos.job import LOSSES, Job
from fedq_protos.names import POOL, Code
from fedq_protos.shards import FromFactory, Shard, Uploaded
from fedq_protos.tasks import InputSpec, ModelSpec
from fedq_worker.site.policy import unlisted


def loss_of(job: Job) -> Code | str:
    return job.train.loss if job.train.loss in LOSSES else code.identify(job.train.loss)


@dataclass
class Prepared:
    """Checked and in memory. Nothing is written until `save`."""

    job: Job
    summary: DataSummary
    parts: Parts
    personal: set[str]
    casting: InputSpec
    packed: PackedModel
    has_accuracy: bool

    def save(self, blobs: BlobFolder, sources: dict[str, str]) -> tuple[Plan, Head]:
        job, parts, summary = self.job, self.parts, self.summary
        shared = parts.parameters | parts.buffers
        personal = {name: shared.pop(name) for name in self.personal}
        for content in self.packed.contents.values():
            blobs.add(partial(Path.write_bytes, data=content))
        blueprint = ModelSpec(
            form=self.packed.form,
            frozen=blobs.save(parts.frozen) if parts.frozen else None,
            personal=blobs.save(personal) if personal else None,
            loss=loss_of(job),
            output=job.model.output,
            casting=self.casting,
            arithmetic=job.train.arithmetic,
        )
        plan = Plan(
            job=job,
            sources=sources,
            blueprint=blueprint,
            layout=summary.layout,
            parameters=[name for name in parts.parameters if name in shared],
            aliases=parts.aliases,
            has_accuracy=self.has_accuracy,
            clients={id: self._shard(each, "train", blobs) for id, each in summary.clients.items()},
            held_out={
                split: [self._shard(each, split, blobs) for each in its]
                for split, its in summary.held_out.items()
            },
        )
        plan = calibrated(plan)
        size = job.round.clients_per_task or 1
        return plan, Head(round=0, weights=blobs.save(shared), clients_per_task=size)

    def _shard(self, shard_data: ShardData | Shard, split: str, blobs: BlobFolder) -> Shard:
        if isinstance(shard_data, Shard):
            return shard_data
        if isinstance(shard_data.whole, Table):
            blob = blobs.add(partial(shard_data.whole.write, rows=shard_data.picks))
            return Shard(source=Uploaded(blob=blob), rows=shard_data.rows)
        data, picks = self.job.data, shard_data.picks
        assert data.factory
        source = FromFactory(
            factory=code.identify(data.factory),
            args=data.args,
            split=split,
            part=shard_data.part,
            picks=None if picks is None else blobs.save({"rows": torch.from_numpy(picks)}),
            loader_workers=data.loader_workers,
        )
        return Shard(source=source, rows=shard_data.rows)


def check_model(
    job: Job, model: nn.Module, summary: DataSummary, signature: ModelSignature
) -> tuple[Parts, set[str]]:
    """Its tensors, and the names of those that stay with each client."""
    if (job.early_stopping or job.checkpoints.best) and "validation" not in summary.held_out:
        raise InvalidInput("early stopping and the best model need data.validation")
    if job.checkpoints.best == "validation_accuracy" and not signature.has_accuracy:
        raise InvalidInput(f"checkpoints.best: the loss {job.train.loss} has no accuracy")
    if job.privacy and summary.layout.classes and not (job.data.classes or job.data.sites):
        raise InvalidInput(
            "the classes found in the data could reveal a record; "
            "with [privacy], list every possible class as data.classes"
        )
    if job.privacy and (reason := model_objection(model)):
        raise InvalidInput(reason)
    parts = parts_of(model)
    if not parts.parameters:
        raise InvalidInput(
            f"{job.model.factory or 'the model'} has nothing to train: "
            "no parameter requires a gradient"
        )
    for name, value in (parts.parameters | parts.frozen).items():
        if not value.isfinite().all():
            raise InvalidInput(f"the initial tensor {name!r} holds NaN or infinity")
    check_arithmetic(model, signature.example, job.train.arithmetic)
    return parts, personal_names(job.personal, model, parts) if job.personal else set()


def prepare(
    job: Job,
    model: nn.Module,
    factory: RecipeForm | None,
    summary: DataSummary,
    signature: ModelSignature,
    terms: Mapping[str, PolicyReport],
) -> Prepared:
    """`terms` has those of each site whose workers do not simply trust the job."""
    parts, personal = check_model(job, model, summary, signature)
    for site, its in terms.items():
        # The pool's workers may differ, so there a task looks for one that allows it.
        is_checked = site != POOL and job.train.loss not in LOSSES
        if is_checked and (reason := unlisted(job.train.loss, its.allow)):
            raise InvalidInput(f"site {site} refuses the job: {reason}")
    packed = choose_form(
        model,
        signature.example,
        factory=factory,
        sites=terms,
        seed=job.seed,
        only=job.model.form,
        arithmetic=job.train.arithmetic,
    )
    if job.privacy and (reason := form_objection(packed.form)):
        raise InvalidInput(reason)
    return Prepared(
        job, summary, parts, personal, signature.casting, packed, signature.has_accuracy
    )

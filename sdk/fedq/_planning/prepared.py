"""A plan that is still in memory, and writing its blobs."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from fedq._models.choice import PackedModel
from fedq._planning.rehearsal.rehearsal import Findings, Rehearsal
from fedq_common import code
from fedq_common.data.splits import ShardData
from fedq_common.data.table import Table
from fedq_common.models import parts_of
from fedq_coordinator.state.blobs import BlobFolder
from fedq_coordinator.state.plan import Head, Plan
from fedq_protos.job import LOSSES, Job
from fedq_protos.names import Code
from fedq_protos.shards import FromFactory, Shard, Uploaded
from fedq_protos.tasks import ModelSpec


def loss_of(job: Job) -> Code | str:
    return job.train.loss if job.train.loss in LOSSES else code.identify(job.train.loss)


@dataclass
class PreparedPlan:
    """Checked and in memory. Nothing is written until `save`, and admission adds the noise."""

    job: Job
    packed: PackedModel
    rehearsal: Rehearsal
    findings: Findings

    def save(self, blobs: BlobFolder, sources: dict[str, str]) -> tuple[Plan, Head]:
        job, summary, signature = self.job, self.rehearsal.summary, self.rehearsal.signature
        parts = parts_of(self.rehearsal.original).with_changing(self.findings.changing_frozen)
        shared = parts.parameters | parts.buffers
        personal = {name: shared.pop(name) for name in self.rehearsal.personal}
        for content in self.packed.contents.values():
            blobs.add(partial(Path.write_bytes, data=content))
        blueprint = ModelSpec(
            form=self.packed.form,
            frozen=blobs.save(parts.frozen) if parts.frozen else None,
            personal=blobs.save(personal) if personal else None,
            loss=loss_of(job),
            output=job.model.output,
            casting=signature.casting,
            arithmetic=job.train.arithmetic,
        ).model_copy(update=self.findings.blueprint_fields())
        plan = Plan(
            job=job,
            sources=sources,
            blueprint=blueprint,
            layout=summary.layout,
            parameters=[name for name in parts.parameters if name in shared],
            aliases=parts.aliases,
            has_accuracy=signature.has_accuracy,
            clients={id: self._shard(each, "train", blobs) for id, each in summary.clients.items()},
            held_out={
                split: [self._shard(each, split, blobs) for each in its]
                for split, its in summary.held_out.items()
            },
        )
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

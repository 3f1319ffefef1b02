"""A plan that is still in memory, and writing its blobs."""

from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch

from fedq._models.choice import PackedModel
from fedq._planning.pretrained import base_model_of
from fedq._planning.rehearsal.rehearsal import Findings, Rehearsal
from fedq_common import code
from fedq_common.data.shard_data import ShardData
from fedq_common.data.table import Table
from fedq_common.data.tokenizers import Tokenizer
from fedq_common.models import parts_of
from fedq_coordinator.state.blobs import BlobFolder
from fedq_coordinator.state.plan import Head, LateSites, Origin, Plan, SecurePlan
from fedq_protos.job import Job
from fedq_protos.shards import FromFactory, Shard, Uploaded


@dataclass
class PreparedPlan:
    """Checked and in memory. Nothing is written until `save`, and admission adds the noise."""

    job: Job
    packed: PackedModel
    rehearsal: Rehearsal
    findings: Findings
    tokenizer: Tokenizer | None
    late: LateSites | None = None
    secure: SecurePlan | None = None

    def save(
        self, blobs: BlobFolder, sources: dict[str, str], folder: Path | None = None
    ) -> tuple[Plan, Head]:
        job, summary, signature = self.job, self.rehearsal.summary, self.rehearsal.signature
        model, draft = self.rehearsal.original, self.rehearsal.blueprint
        parts = parts_of(model).with_fixed(draft.frozen_buffers)
        parts = parts.with_changing(self.findings.changing_frozen)
        shared = parts.parameters | parts.buffers
        personal = {name: shared.pop(name) for name in self.rehearsal.personal & shared.keys()}
        for content in self.packed.contents.values():
            blobs.add(partial(Path.write_bytes, data=content))
        stored = {
            "form": self.packed.form,
            "frozen": blobs.save(parts.frozen) if parts.frozen else None,
            "personal": blobs.save(personal) if personal else None,
            "tokenizer": blobs.add(self.tokenizer.write) if self.tokenizer else None,
        }
        blueprint = draft.model_copy(update=stored | self.findings.blueprint_fields())
        plan = Plan(
            job=job,
            sources=sources,
            blueprint=blueprint,
            layout=summary.layout,
            origin=Origin(
                folder=folder and str(folder),
                base_model=base_model_of(model),
                input_shapes={
                    k: [*summary.samples[0].columns[k].shape[1:]] for k in draft.casting.inputs
                },
            ),
            parameters=[name for name in parts.parameters if name in shared],
            aliases=parts.aliases,
            late=self.late,
            secure=self.secure,
            has_accuracy=signature.has_accuracy,
            clients={id: self._shard(each, "train", blobs) for id, each in summary.clients.items()},
            held_out={
                split: [self._shard(each, split, blobs) for each in its]
                for split, its in summary.held_out.items()
            },
        )
        size = job.round.clients_per_task or 1
        return plan, Head(round=0, weights=blobs.save(shared), clients_per_task=size)

    @cached_property
    def _clients(self) -> list[str]:
        return list(self.rehearsal.summary.clients)

    def _shard(self, shard_data: ShardData | Shard, split: str, blobs: BlobFolder) -> Shard:
        if isinstance(shard_data, Shard):
            return shard_data
        if isinstance(shard_data.whole, Table):
            blob = blobs.add(partial(shard_data.whole.write, rows=shard_data.picks))
            owner = None if shard_data.owner is None else self._clients[shard_data.owner]
            return Shard(source=Uploaded(blob=blob), rows=shard_data.rows, owner=owner)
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

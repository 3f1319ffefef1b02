"""Finding the examples that a shard names, and opening each source once."""

import shutil
import tempfile
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from cachetools import LRUCache
from torch.utils.data import Dataset

from fedq_common.code import Unavailable
from fedq_common.data import datasets, readers
from fedq_common.data.layout import require_dropped
from fedq_common.data.shard_data import ShardData
from fedq_common.data.splits import DatasetSplits, open_splits, with_gaps_allowed
from fedq_common.data.table import open_table
from fedq_common.data.tokenizers import Tokenizer
from fedq_common.errors import InvalidInput
from fedq_common.files import blob_of
from fedq_common.forms.policy import unlisted
from fedq_common.tensors import load_tensors
from fedq_protos.data import PAD, PREDICT, Layout, ReadOptions
from fedq_protos.names import Blob
from fedq_protos.settings import unknown
from fedq_protos.shards import AtSite, FlowerData, FromFactory, Shard, Uploaded
from fedq_protos.site import SiteDataset
from fedq_protos.tasks import Task
from fedq_worker.trainer.privacy.redaction import Refused
from fedq_worker.trainer.site_code import logging_errors_of, redacting
from fedq_worker.trainer.site_reading import reading_for
from fedq_worker.trainer_protocol import Setup

_OPEN_SOURCES = 4


class DatasetCache:
    """Keeps the few sources that were last opened. A new trainer just opens them again."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._open: LRUCache[tuple[Hashable, ...], Any] = LRUCache(_OPEN_SOURCES)

    def close_site_data(self, run: str) -> None:
        for key in [key for key in self._open if key[0] == run]:
            del self._open[key]

    def shard_data(self, task: Task, shard: Shard) -> ShardData:
        match source := shard.source:
            case Uploaded():
                shard_data = ShardData("the examples", open_table(self._setup.path(source.blob)))
            case FromFactory():
                shard_data = self._from_factory(source, task.seed)
            case AtSite():
                shard_data = self._at_site(source, task)
            case FlowerData():
                raise InvalidInput("only a Flower client can read its own data")
        if collate := task.blueprint.collate:  # The very version that the job has.
            shard_data = replace(shard_data, collate=datasets.collate_of(collate))
        if shard_data.rows != shard.rows:
            raise InvalidInput(
                f"{shard_data.name} has {shard_data.rows} examples, "
                f"but had {shard.rows} when the run began"
            )
        return shard_data

    def open_dataset(
        self,
        name: str,
        asked: ReadOptions,
        seed: int,
        layout: Layout | None,
        *,
        predicting: bool,
        describing: bool = False,
        tokenizer: Blob | None = None,
    ) -> DatasetSplits:
        """One of the site's own, as its files are now."""
        if name not in self._setup.datasets:
            raise InvalidInput(unknown("dataset", name, self._setup.datasets))
        dataset = self._setup.datasets[name]
        if not predicting:
            dataset = dataset.model_copy(update={"predict": None})
        reading = reading_for(name, dataset, asked, layout)
        reading = with_gaps_allowed(dataset, reading) if describing else reading
        is_the_jobs_code = asked.collate not in (None, PAD, dataset.collate)
        if is_the_jobs_code and (reason := unlisted(asked.collate or "", self._setup.policy.allow)):
            raise Unavailable(reason)
        scratch = Path(tempfile.mkdtemp(prefix="data-", dir=self._setup.scratch))
        try:
            tokens = (
                self._tokenizer(name, dataset, tokenizer) if tokenizer and reading.text else None
            )
            seed = dataset.seed_for(seed)
            secret = _holdout_secret(dataset, reading)
            opened = partial(open_splits, dataset, reading, seed, scratch, layout, tokens, secret)
            if dataset.factory:
                with logging_errors_of(f"the data of {dataset.factory}"):
                    splits = redacting(opened())
            else:
                splits = opened()
            if layout is None:
                require_dropped(splits.layout, dataset)
        except BaseException:
            shutil.rmtree(scratch)
            raise
        # Tables that outlive it keep their mapped files.
        weakref.finalize(splits, shutil.rmtree, scratch, ignore_errors=True)
        return splits

    def _tokenizer(self, name: str, dataset: SiteDataset, sent: Blob) -> Tokenizer:
        jobs = Tokenizer.read(self._setup.path(sent))
        if not dataset.tokenizer:
            return jobs
        if (
            own := Tokenizer.named(dataset.tokenizer)
        ).loaded.get_vocab() != jobs.loaded.get_vocab():
            raise Refused(f"datasets.{name}.tokenizer has another vocabulary than the job's")
        return own

    def splits(self, task: Task, source: AtSite) -> DatasetSplits:
        predicting, tokenizer = source.split == PREDICT, task.blueprint.tokenizer
        splits: DatasetSplits = self._once(
            (
                task.run,
                predicting,
                tokenizer,
                source.model_dump_json(include={"dataset", "reading", "layout"}),
            ),
            lambda: self.open_dataset(
                source.dataset,
                source.reading,
                task.seed,
                source.layout,
                predicting=predicting,
                tokenizer=tokenizer,
            ),
        )
        if splits.reading.text and not tokenizer:
            raise Refused(f"the dataset {source.dataset} holds text, but the job has no tokenizer")
        return splits

    def ids(self, task: Task, source: AtSite) -> tuple[str, Iterator[str]] | None:
        """The column that names the rows of its file, and the cells in it."""
        reading, file = self.splits(task, source).reading, self._at_site(source, task).name
        cells = readers.ids_in(file, source.split, reading, source.layout)
        return (reading.id, cells) if reading.id and cells else None

    def _at_site(self, source: AtSite, task: Task) -> ShardData:
        splits = self.splits(task, source)
        parts = splits.by_name.get(source.split, [])
        if source.holdout_mark not in (None, splits.holdout_mark):
            raise InvalidInput(
                f"the files of {source.dataset} have changed since the run began, so other rows "
                "would be held out; restore them, or start a new run"
            )
        if source.part >= len(parts):
            raise InvalidInput(f"the dataset {source.dataset} has lost its {source.split} data")
        return parts[source.part]

    def _from_factory(self, source: FromFactory, seed: int) -> ShardData:
        splits: dict[str, list[Dataset[Any]]] = self._once(
            (seed, source.model_dump_json(include={"factory", "args"})),
            lambda: datasets.load_splits(source.factory, source.args, seed),
        )
        picks = (
            load_tensors(self._setup.path(source.picks))["rows"].numpy() if source.picks else None
        )
        name = f"the {source.split} data of {source.factory.name}"
        whole = splits[source.split][source.part]
        return ShardData(name, whole, source.part, picks, source.loader_workers)

    def _once(self, key: tuple[Hashable, ...], make: Callable[[], Any]) -> Any:
        if key not in self._open:
            self._open[key] = make()
        return self._open[key]


def _holdout_secret(dataset: SiteDataset, reading: ReadOptions) -> str:
    """A job that knew which rows each seed holds out could solve their sums for every value."""
    paths = dataset.train if reading.holdout and reading.holdout.shares else []
    return "".join(
        blob_of(file).sha256 for path in paths for file in readers.files_of(path, "train")
    )

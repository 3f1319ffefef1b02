"""A site's own factory and Datasets, whose errors can quote a record and so stay in its log."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import structlog

from fedq_common.code import Unavailable
from fedq_common.data.shard_data import BatchPlan, ShardData
from fedq_common.data.splits import DatasetSplits
from fedq_common.data.structure import Structure
from fedq_common.errors import FedqError, InvalidInput, users_traceback
from fedq_common.tensors import Tensors

log = structlog.get_logger()


@contextmanager
def logging_errors_of(what: str) -> Iterator[None]:
    try:
        yield
    except Unavailable:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, FedqError) and error.__cause__ is None:
            raise  # fedq's own words, which quote no record.
        log.warning("the site's own code failed", error=users_traceback(error))
        # After an OSError, another of the site's workers is tried.
        kind = OSError if isinstance(error, OSError) else InvalidInput
        raise kind(f"cannot read {what}; the worker's log says why") from None


class _RedactingShardData(ShardData):
    def structure(self) -> Structure:
        with logging_errors_of(self.name):
            return super().structure()

    def batches(self, plan: BatchPlan) -> Iterator[Tensors]:
        with logging_errors_of(self.name):
            yield from super().batches(plan)


def redacting(splits: DatasetSplits) -> DatasetSplits:
    by_name: dict[str, list[ShardData]] = {
        split: [_RedactingShardData(**vars(each)) for each in parts]
        for split, parts in splits.by_name.items()
    }
    return replace(splits, by_name=by_name)

import asyncio
import hashlib

import pytest

from fedq_protos.forms import RecipeForm
from fedq_protos.model_spec import InputSpec, ModelSpec
from fedq_protos.names import Blob, Code
from fedq_protos.shards import Shard, Uploaded
from fedq_protos.tasks import Evaluate, Task
from fedq_worker.blob_cache import BlobCache
from fedq_worker.trainer_protocol import Setup


class Disk:
    """A worker's blobs, all of one size and known here by a letter."""

    def __init__(self, folder, limit, size=100):
        self.size, self.most_at_once = size, 0
        setup = Setup(device="cpu", cache_bytes=limit, scratch=str(folder), log_level="info")
        self.folder, self.blob_cache, self.messages = setup.blobs, BlobCache(setup, None), {}

    def blob(self, message):
        blob = Blob(sha256=hashlib.sha256(message.encode()).hexdigest(), size=self.size)
        self.messages[blob.sha256] = message
        return blob

    async def fetched_for(self, weights, data):
        fetched, under_way = [], set()

        async def fetch(blob, path):
            fetched.append(self.messages[blob.sha256])
            under_way.add(path)
            await asyncio.sleep(0)
            self.most_at_once = max(self.most_at_once, len(under_way))
            under_way.remove(path)
            path.touch()

        casting = InputSpec(inputs={"x": "float32"}, floats="float32")
        form = RecipeForm(factory=Code(name="a:b"), args={})
        blueprint = ModelSpec(form=form, frozen=None, loss="l2", casting=casting)
        work = Evaluate(shard=Shard(source=Uploaded(blob=self.blob(data)), rows=1), batch_size=1)
        plain = {"id": "t", "inbox": "i", "run": "r", "round": 1, "seed": 0, "threads": 1}
        task = Task(
            **plain, stall_timeout=1, blueprint=blueprint, weights=self.blob(weights), work=work
        )
        await self.blob_cache.gather(task, fetch)
        return "".join(fetched)

    @property
    def held(self):
        return "".join(sorted(self.messages[path.name] for path in self.folder.iterdir()))


async def test_the_least_recently_used_data_makes_room(tmp_path):
    disk = Disk(tmp_path, limit=300)

    fetched = [await disk.fetched_for("W", data) for data in "abacb"]

    assert fetched == ["Wa", "b", "", "c", "b"]
    assert disk.held == "Wbc"


async def test_new_weights_replace_the_old_however_much_room_there_is(tmp_path):
    disk = Disk(tmp_path, limit=10**6)

    assert [await disk.fetched_for(weights, "a") for weights in "VW"] == ["Va", "W"]
    assert disk.held == "Wa"


async def test_a_blob_that_was_cleaned_away_is_fetched_again(tmp_path):
    disk = Disk(tmp_path, limit=10**6)
    await disk.fetched_for("W", "a")

    (disk.folder / disk.blob("a").sha256).unlink()

    assert await disk.fetched_for("W", "a") == "a"


@pytest.mark.parametrize(("size", "at_once"), [(100, 2), (2**20, 1)])
async def test_only_small_blobs_are_fetched_side_by_side(tmp_path, size, at_once):
    disk = Disk(tmp_path, limit=10**7, size=size)

    await disk.fetched_for("W", "a")

    assert (disk.held, disk.most_at_once) == ("Wa", at_once)

import pytest

from fedq_common.files import blob_of
from fedq_protos.tasks import Enclosure
from fedq_worker.shortcuts import Shortcuts


@pytest.fixture
def shard(tmp_path):
    (source := tmp_path / "source").write_bytes(b"examples")
    shortcuts = Shortcuts(None, Enclosure(), lambda blob: source)
    shortcuts._shards = {blob := blob_of(source)}
    return shortcuts, source, blob


async def test_a_shard_of_this_process_is_not_copied(tmp_path, shard):
    shortcuts, source, blob = shard

    assert await shortcuts.bring(blob, tmp_path / "draft")
    assert source.samefile(tmp_path / "draft")


@pytest.mark.parametrize("damage", [lambda f: f.write_bytes(b"exampler"), lambda f: f.unlink()])
async def test_a_damaged_shard_leaves_nothing_for_a_download_to_write_into(tmp_path, shard, damage):
    shortcuts, source, blob = shard
    damage(source)

    assert not await shortcuts.bring(blob, tmp_path / "draft")
    assert not (tmp_path / "draft").exists()

import hashlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save

from fedq_common.blob_files import Assembly, remove, write_pieces
from fedq_common.tensors import TensorFile, memory_of, peak, save_tensors
from fedq_coordinator.state import blobs


def named(content):
    return {"sha256": hashlib.sha256(content).hexdigest(), "size": len(content)}


@given(st.lists(st.tuples(st.integers(0, 3), st.binary(min_size=1, max_size=4)), min_size=1))
def test_an_assembly_names_what_its_file_holds_in_any_order_of_writing(tmp_path_factory, writes):
    file = Assembly(tmp_path_factory.mktemp("assembly") / "file")
    for place, data in writes:
        file.write(4 * place, data)

    assert file.blob().model_dump() == named(file.path.read_bytes())


def test_pieces_behind_an_old_header_make_the_file_that_safetensors_would(tmp_path):
    def tensors(value):
        kinds = {"z": torch.int64, "é": torch.bfloat16, "a": torch.bool, "m": torch.float32}
        made = {name: torch.full([3, 2], value, dtype=dtype) for name, dtype in kinds.items()}
        return made | {"large": torch.full([2**23], value / 2), "none": torch.ones(0)}

    save_tensors(tensors(0), tmp_path / "old")
    old, new = TensorFile(tmp_path / "old"), tensors(1)
    pieces = [memory_of(part) for name in old.specs for part in new[name].flatten().split(2**17)]

    blob = write_pieces([memoryview(old.header), *pieces], tmp_path / "new")

    assert blob.model_dump() == named((tmp_path / "new").read_bytes()) == named(save(new))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.complex64])
@pytest.mark.parametrize("place", [0, 500, 1000])
@pytest.mark.parametrize("odd", ["-8", "inf", "-inf", "nan"])
def test_one_odd_value_anywhere_is_the_peak(dtype, place, odd):
    values = torch.ones(1001, dtype=dtype)
    values[place] = float(odd)

    assert str(peak(values)) == str(abs(float(odd)))


@pytest.mark.parametrize("size", [1, 2**25])
def test_a_removed_file_loses_its_name_at_once(tmp_path, size):
    with (path := tmp_path / "file").open("wb") as file:
        file.truncate(size)

    remove(path)
    remove(path)

    assert list(tmp_path.iterdir()) == []


def test_every_new_blob_is_on_disk_before_a_commit_can_name_it(tmp_path, monkeypatch):
    synced = set()
    monkeypatch.setattr(blobs, "sync", lambda path: synced.add(path.stat().st_ino))
    folder = blobs.BlobFolder(tmp_path / "blobs")
    (spooled := tmp_path / "spooled").write_bytes(b"state")
    saved = folder.save({"w": torch.ones(2)})
    folder.add_pieces([memoryview(b"weights")])
    folder.adopt(blobs.blob_of(spooled), spooled)

    folder.sync()
    assert synced == {path.stat().st_ino for path in [folder.folder, *folder.folder.iterdir()]}

    # The same bytes again replace a file that is committed, so they cannot wait.
    synced.clear()
    folder.save({"w": torch.ones(2)})
    assert synced == {folder.path(saved).stat().st_ino}

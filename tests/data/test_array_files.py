import gzip
import struct

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from fedq_common.data import arrays
from fedq_common.data.readers import files_of
from support.reading import read, read_together, refusal, values

X, Y = np.arange(24).reshape(4, 2, 3), np.array([1, 0, 2, 1])
IMAGES_FILE = struct.pack(">4B3I", 0, 0, 8, 3, 2, 2, 3) + bytes(range(12))
LABELS_FILE = struct.pack(">4BI", 0, 0, 8, 1, 2) + bytes([7, 1])


@pytest.fixture(autouse=True)
def _small_arrays_take_the_path_of_large_ones(monkeypatch):
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 20)
    monkeypatch.setattr(arrays, "_SMALLEST_MAP", 1)


@pytest.fixture
def npz(tmp_path):
    def write(save=np.savez, **named):
        save(tmp_path / "data.npz", **named)
        return tmp_path / "data.npz"

    return write


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", ">f8", "u1", ">u2", "u8", ">i4", "?"])
def test_an_npz_gives_its_values_however_they_are_stored(npz, save, order, dtype):
    x = X.astype(dtype, order=order)

    table = read(npz(save, x=x, y=Y, unrelated=np.array("note")))

    assert values(table) == {"x": x.tolist(), "y": Y.tolist()}
    assert table.divide_by == 1


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_may_have_no_rows(npz, save):
    table = read(npz(save, x=X[:0], y=np.array([], str)), shape=[6])

    assert (table.rows, table.columns["x"].shape) == (0, (0, 6))


@pytest.mark.parametrize("dtype", ["U", "S"])
def test_text_labels_become_their_sorted_index(npz, dtype):
    y = np.array(["dog", " cat", "emu", "dog "], dtype)

    layout, (table,) = read_together([npz(x=X, y=y)])

    assert (layout.classes, values(table)["y"]) == (["cat", "dog", "emu"], [1, 0, 2, 1])


def test_numbers_may_be_listed_as_classes(npz):
    assert values(read(npz(x=X, y=[7.0, 3, 3, 7]), classes=["7", "3"]))["y"] == [0, 1, 1, 0]


def test_the_label_and_the_weights_are_the_arrays_named(npz):
    path = npz(x=X, y=Y, kind=Y + 1, w=[[1], [2], [0], [4]])

    assert set(read(path).columns) == {"x", "y"}
    table = read(path, label="kind", sample_weight="w", shape=[6], divide_by=2.0)
    assert values(table) == {"x": X.reshape(4, 6).tolist(), "y": [2, 1, 3, 2], "w": [1, 2, 0, 4]}
    assert (table.columns["w"].dtype, table.divide_by) == (np.float64, 2)


def test_safetensors_may_hold_several_inputs_and_bfloat16(tmp_path):
    given = {
        "x.pixels": torch.randn(4, 5).bfloat16(),
        "x.mask": torch.rand(4, 2) > 0.5,
        "y": torch.tensor([9, 8, 7, 6], dtype=torch.uint16),
    }
    save_file(given, tmp_path / "data.safetensors")

    assert values(read(tmp_path / "data.safetensors")) == {k: v.tolist() for k, v in given.items()}


@pytest.mark.parametrize(
    ("named", "keys", "message"),
    [
        ({"x": X, "Y": Y}, {}, "needs an array named y"),
        ({"X": X, "y": Y}, {}, "needs an array named x"),
        ({"x": X, "y": Y}, {"sample_weight": "w"}, "needs an array named w"),
        ({"x": X, "y": Y[:3]}, {}, "x has 4 rows but y has 3"),
        ({"x": X, "y": 1}, {}, "y is a single value"),
        ({"x": X[:, :0], "y": Y}, {}, "its rows are empty"),
        ({"x": X.astype(object), "y": Y}, {}, "x holds Python objects, which are never unpickled"),
        ({"x": X.astype(str), "y": Y}, {}, "x holds text"),
        ({"x": X * 1j, "y": Y}, {}, "x holds complex128"),
        ({"x": np.where(X == 20, np.nan, X), "y": Y}, {}, "x has a NaN or an infinity in row 3"),
        ({"x": X.astype("u8") + 2**63, "y": Y}, {}, "too large for int64 in row 0"),
        ({"x": X, "y": ["a", "b", "a", ""]}, {}, "y, row 3 (counting from 0): no label"),
        ({"x": X, "y": Y.astype(str)}, {}, "y holds numbers written as text"),
        ({"x": X, "y": Y}, {"classes": ["0", "1"]}, "row 2 (counting from 0): a label that"),
        ({"x": X, "y": Y}, {"classes": ["0", "0"]}, "lists the same class twice"),
        ({"x": X, "y": Y, "w": Y - 1}, {"sample_weight": "w"}, "a negative weight in row 1"),
        ({"x": X, "y": Y, "w": X}, {"sample_weight": "w"}, "not one weight for each example"),
        ({"x": X, "x.1": X, "y": Y}, {}, "has the inputs"),
        ({"x.0": X, "x.2": X, "y": Y}, {}, "has the inputs x.0, x.2"),
        ({"x.0": X, "x.1": X, "y": Y}, {"shape": [6]}, "`shape` does not apply"),
        ({"x": X, "y": Y}, {"shape": [5]}, "examples of shape (2, 3) cannot become [5]"),
        ({"x": X, "y": Y}, {"features": ["a"]}, "`features` does not apply to an .npz file"),
    ],
)
def test_an_unsuitable_npz_is_explained(npz, named, keys, message):
    assert message in str(refusal(npz(**named), **keys))


def test_a_changed_bit_in_an_npz_is_noticed(npz, monkeypatch):
    monkeypatch.undo()
    x = np.arange(10_000)
    path = npz(x=x, y=x * 0)
    path.write_bytes(path.read_bytes().replace(x[9000:9002].tobytes(), bytes(16)))

    assert "damaged" in str(refusal(path))


@pytest.mark.parametrize("name", ["a.npz", "a.safetensors", "a.parquet", "a.csv.gz", "a.xlsx"])
def test_a_file_that_is_not_what_its_name_says_is_not_quoted(tmp_path, name):
    (tmp_path / name).write_text("secret,y\nsecret,1\n" * 9)

    message = str(refusal(tmp_path / name, label="y"))

    assert name in message
    assert "secret" not in message
    assert "b'" not in message


@pytest.mark.parametrize(
    ("images", "labels", "pack"),
    [
        ("t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz", gzip.compress),
        ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte", bytes),
        ("t10k-images.idx3-ubyte", "t10k-labels.idx1-ubyte", bytes),
    ],
)
def test_idx_files_are_read_by_name_or_from_their_folder(tmp_path, images, labels, pack):
    (tmp_path / images).write_bytes(pack(IMAGES_FILE))
    (tmp_path / labels).write_bytes(pack(LABELS_FILE))

    for path in (tmp_path / images, tmp_path):
        table = read(path, split="test")
        assert values(table) == {"x": np.arange(12).reshape(2, 1, 2, 3).tolist(), "y": [7, 1]}
        assert table.divide_by == 255
        assert files_of(path, "test") == [tmp_path / images, tmp_path / labels]
        assert "`label` does not apply" in str(refusal(path, split="test", label="y"))


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (IMAGES_FILE[:-1], LABELS_FILE, "has 27 bytes, but its header says 28"),
        (IMAGES_FILE[:9], LABELS_FILE, "ends within its header"),
        (b"<html>Not found</html>", LABELS_FILE, "does not start like an IDX file"),
        (gzip.compress(IMAGES_FILE, mtime=0), LABELS_FILE, "gzipped ones end in .gz"),
        (IMAGES_FILE, struct.pack(">4BIB", 0, 0, 8, 1, 1, 7), "has 2 images but 1 labels"),
        (IMAGES_FILE, None, "which would hold the labels"),
        (None, None, "nor IDX files named like"),
    ],
)
def test_a_damaged_idx_folder_is_explained(tmp_path, images, labels, message):
    for name, content in {"images-idx3": images, "labels-idx1": labels}.items():
        if content:
            (tmp_path / f"train-{name}-ubyte").write_bytes(content)

    assert message in str(refusal(tmp_path))

import numpy as np
import pytest
import torch
from safetensors.numpy import save

from fedq_common.data import arrays
from fedq_common.data.table import Table, open_table

KINDS = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]
COLUMNS = {f"x.é{kind}": np.arange(42).reshape(7, 2, 3).astype(kind) for kind in KINDS}
TABLE = Table("test", COLUMNS | {"y": np.arange(7)}, 1.0)


@pytest.mark.parametrize("rows", [None, np.array([6, 0, 0, 3]), np.array([], int)])
def test_a_table_is_written_in_the_bytes_that_safetensors_writes(tmp_path, monkeypatch, rows):
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 50)
    chosen = {name: each if rows is None else each[rows] for name, each in TABLE.columns.items()}

    TABLE.write(tmp_path / "shard", rows)

    assert (tmp_path / "shard").read_bytes() == save(chosen)
    opened = open_table(tmp_path / "shard")
    assert opened.rows == len(chosen["y"])
    for name, column in chosen.items():
        np.testing.assert_array_equal(opened.columns[name], column, strict=True)


@pytest.mark.parametrize("rows", [slice(2, 4), np.array([2, 3]), torch.tensor([2, 3])])
def test_taken_rows_are_the_takers_own(rows):
    taken = TABLE.take(rows)["y"].add_(10)

    assert taken.tolist() == [12, 13]
    assert TABLE.columns["y"].tolist() == list(range(7))


def test_one_row_named_by_a_tensor_keeps_its_axis():
    assert TABLE.take(torch.tensor([5]))["x.éint8"].shape == (1, 2, 3)


def test_a_late_fraction_widens_what_was_spilled_before(tmp_path):
    parts = [np.arange(200_000), np.array([0.5]), np.array([7])]

    assert np.array_equal(arrays.spilled(parts, tmp_path), np.concatenate(parts))

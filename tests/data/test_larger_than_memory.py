import gzip
import struct
import subprocess
import sys

import duckdb
import numpy as np
import pytest
from PIL import Image

from fedq_common.data.table import open_table

ALLOWANCE = 384 * 2**20
WIDTH = 256

READ_AND_WRITE = """
import json, resource, sys
from pathlib import Path
import numpy as np, psutil
from support.reading import read

limit = psutil.Process().memory_info().data + int(sys.argv[1])
resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
path = Path(sys.argv[2])
table = read(path, **json.loads(sys.argv[3]))
table.write(path.with_name("shard"), np.arange(table.rows)[::-1])
try:
    table.columns["x"].copy()
except MemoryError:
    sys.exit(0)
sys.exit("the data fits in memory")
"""


def row_numbers(rows, dtype):
    return np.broadcast_to((np.arange(rows) % 251).astype(dtype)[:, None], (rows, WIDTH))


def write_source(path, rows):
    name = path.name
    if name.endswith(".npz"):
        save = np.savez if name == "plain.npz" else np.savez_compressed
        save(path, x=row_numbers(rows, ">f8" if "packed" in name else "f8"), y=np.zeros(rows))
    elif "idx" in name:
        with gzip.open(path, "wb", compresslevel=1) as file:
            file.write(struct.pack(">4B2I", 0, 0, 0x0E, 2, rows, WIDTH))
            file.write(row_numbers(rows, ">f8").tobytes())
        labels = struct.pack(">4BI", 0, 0, 8, 1, rows) + bytes(rows)
        path.with_name("train-labels-idx1.gz").write_bytes(gzip.compress(labels))
    elif name == "images":
        (path / "a").mkdir(parents=True)
        for row in range(rows):
            Image.new("L", (2, 2), row % 251).save(path / "a" / f"{row:04}.png")
    else:
        columns = ", ".join(f"(i % 251)::INT AS c{column}" for column in range(WIDTH))
        with duckdb.connect() as connection:
            query = f"SELECT {columns}, 0 AS y FROM range({rows}) AS t(i)"
            connection.execute(f"COPY ({query}) TO '{path}'")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA covers all allocations on Linux")
@pytest.mark.parametrize(
    ("name", "rows", "keys"),
    [
        ("plain.npz", 300_000, "{}"),
        ("packed.npz", 300_000, "{}"),
        ("train-images-idx2.gz", 300_000, "{}"),
        ("table.csv", 300_000, '{"label": "y"}'),
        ("table.parquet", 300_000, '{"label": "y"}'),
        ("images", 780, '{"shape": [3, 512, 512]}'),
    ],
)
def test_data_larger_than_memory_is_read_and_written(tmp_path, request, name, rows, keys):
    write_source(tmp_path / name, rows)

    command = [sys.executable, "-c", READ_AND_WRITE, str(ALLOWANCE), str(tmp_path / name), keys]
    subprocess.run(command, check=True, cwd=request.config.rootpath / "tests")

    x = open_table(tmp_path / "shard").columns["x"].reshape(rows, -1)
    assert x.nbytes > 1.5 * ALLOWANCE
    assert np.array_equal(x[::-1, -1], np.arange(rows) % 251)
    (tmp_path / "shard").unlink()

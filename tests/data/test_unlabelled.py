"""A `predict` source gives the inputs that a labelled one would."""

import numpy as np
import pytest
from PIL import Image

from fedq_common.data.readers import read
from fedq_protos.data import Layout, ReadOptions

PIXELS = np.arange(12, dtype=np.uint8).reshape(3, 1, 2, 2)


def as_npz(folder):
    np.savez(folder / "new.npz", x=PIXELS)
    return folder / "new.npz", ReadOptions(label="diagnosis")


def as_idx(folder):
    header = bytes([0, 0, 8, 3]) + np.array([3, 2, 2], ">u4").tobytes()
    (file := folder / "new-images-idx3-ubyte").write_bytes(header + PIXELS.tobytes())
    return file, ReadOptions()


def as_images(folder):
    for number, image in enumerate(PIXELS):
        Image.fromarray(image[0]).save(folder / f"{number}.png")
    return folder, ReadOptions(shape=[1, 2, 2])


def as_table(folder):
    rows = [f"{d},someone,{c},{b},{a}" for a, b, c, d in PIXELS.reshape(3, 4)]
    (folder / "new.csv").write_text("\n".join(["New arrivals", "d,name,c,b,a", *rows]))
    return folder / "new.csv", ReadOptions(label="diagnosis", sample_weight="w", shape=[1, 2, 2])


@pytest.mark.parametrize("save", [as_npz, as_idx, as_images, as_table])
def test_it_needs_no_labels(tmp_path, save):
    path, reading = save(tmp_path)
    layout = Layout(features=list("abcd") if save is as_table else None, classes=["no", "yes"])

    table = read(path, "predict", reading, layout, tmp_path)

    assert list(table.columns) == ["x"]
    assert table.columns["x"].tolist() == PIXELS.tolist()

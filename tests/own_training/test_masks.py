"""Folders of images and masks."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from fedq_common.data import readers
from fedq_common.data.casting import cast_inputs
from fedq_common.errors import InvalidInput
from fedq_protos.data import Layout, ReadOptions
from fedq_protos.model_spec import InputSpec
from fedq_protos.sources import ImagesAndMasks

CLASSES = np.arange(64, dtype=np.uint8).reshape(8, 8) // 24
WHITE = (CLASSES > 0).astype(np.uint8) * 255


def pair(folder, mask, name="a.png", **keys):
    for each in ("images", "masks"):
        (folder / each).mkdir(exist_ok=True)
    Image.fromarray(np.arange(64, dtype=np.uint16).reshape(8, 8) + 1).save(folder / "images/a.tif")
    mask.save(folder / "masks" / name)
    return ImagesAndMasks(images=str(folder / "images"), masks=str(folder / "masks"), **keys)


def read(place, scratch, **reading):
    return readers.read(place, "train", ReadOptions(**reading), Layout(), scratch).columns


def with_palette(indices, colours):
    image = Image.frombytes("P", (8, 8), indices.tobytes())
    image.putpalette(colours)
    return image


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (Image.fromarray(CLASSES), CLASSES),
        (Image.fromarray(CLASSES).convert("RGB"), CLASSES),
        (Image.fromarray(CLASSES.astype(np.uint16) * 300), CLASSES.astype(int) * 300),
        (with_palette(CLASSES, [0, 0, 0, 128, 0, 0, 0, 128, 0]), CLASSES),
        (with_palette(CLASSES, [0, 0, 0, 255, 255, 255, 255, 0, 0]), CLASSES),
        (Image.fromarray(WHITE), WHITE // 255),
        (Image.fromarray(WHITE).convert("1"), WHITE // 255),
        (Image.fromarray(WHITE).convert("RGBA"), WHITE // 255),
        (with_palette(1 - WHITE // 255, [255, 255, 255, 0, 0, 0]), WHITE // 255),
        (
            Image.fromarray(np.where(CLASSES == 2, 255, CLASSES)),
            np.where(CLASSES == 2, 255, CLASSES),
        ),
    ],
    ids=[
        "grey",
        "rgb",
        "16 bits",
        "palette",
        "white class",
        "white",
        "1 bit",
        "rgba",
        "white first",
        "ignored",
    ],
)
def test_a_mask_as_programs_save_it(tmp_path, mask, expected):
    assert read(pair(tmp_path, mask), tmp_path)["y"].tolist() == [expected.tolist()]


def test_resizing_makes_up_no_class_and_binary_undoes_jpeg(tmp_path):
    resized = read(pair(tmp_path, Image.fromarray(CLASSES * 4)), tmp_path, shape=[1, 13, 5])["y"]
    (tmp_path / "masks/a.png").unlink()

    assert (resized.shape, set(resized.ravel())) == ((1, 13, 5), {0, 4, 8})
    jpeg = pair(tmp_path, Image.fromarray(WHITE), "a.jpg", binary=True)
    assert read(jpeg, tmp_path)["y"].tolist() == [(WHITE // 255).tolist()]


def test_binary_does_not_blank_a_mask_of_several_classes(tmp_path):
    with pytest.raises(InvalidInput, match="remove binary = true"):
        read(pair(tmp_path, Image.fromarray(CLASSES), binary=True), tmp_path)


def test_all_16_bits_reach_the_model_normalised(tmp_path):
    x = torch.tensor(read(pair(tmp_path, Image.fromarray(CLASSES)), tmp_path)["x"])
    by = ReadOptions(mean=[0.0, 0.5, 0.0], std=[1.0, 2.0, 0.001]).normalisation
    casting = InputSpec(inputs={"x": "float32"}, floats="float32", divide_by=255, normalisation=by)

    grey = (torch.arange(64).view(8, 8) + 1) / 65535
    expected = torch.stack([grey, (grey - 0.5) / 2, grey * 1000])[None]
    assert_close(cast_inputs({"x": x}, casting)["x"], expected, atol=0, rtol=1e-5)


@pytest.mark.parametrize(
    ("mask", "name", "message"),
    [
        (Image.fromarray(CLASSES), "b.png", "1 of its 1 files have no mask"),
        (Image.fromarray(CLASSES[:4]), "a.png", "differs in size from its image"),
        (Image.fromarray(WHITE), "a.jpg", "set binary = true"),
        (Image.new("RGB", (8, 8), "red"), "a.png", "is in colour"),
    ],
    ids=["unpaired", "size", "jpeg", "colour"],
)
def test_a_mask_that_could_mislead_is_refused(tmp_path, mask, name, message):
    with pytest.raises(InvalidInput, match=message):
        read(pair(tmp_path, mask, name), tmp_path)

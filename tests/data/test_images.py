import numpy as np
import pytest
import torch
from PIL import Image

from fedq_common.data.readers import files_of
from support.reading import read, read_together, refusal, values


def save(path, pixels, mode=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).convert(mode).save(path, **options)


def noise(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_folder_gives_what_torchvision_gives(tmp_path, channels):
    vision = pytest.importorskip("torchvision")
    names = ["dog/b.PNG", "dog/a.png", "dog/more/c.tiff", "cat/d.JPG", "cat/e.bmp"]
    for size, (name, mode) in enumerate(zip(names, ["RGBA", "P", "CMYK", "L", "1"], strict=True)):
        save(tmp_path / name, noise(size + 5, 9, 3), mode)
    steps = [vision.transforms.Grayscale()] if channels == 1 else []
    steps += [vision.transforms.Resize((4, 6)), vision.transforms.ToTensor()]
    oracle = vision.datasets.ImageFolder(tmp_path, vision.transforms.Compose(steps))
    for clutter in ["dog/Thumbs.db", "dog/._a.png", ".DS_Store", "cat/notes.txt", "__MACOSX/a.png"]:
        (tmp_path / clutter).parent.mkdir(exist_ok=True)
        (tmp_path / clutter).write_text("clutter")

    layout, (table,) = read_together([tmp_path], shape=[channels, 4, 6])

    assert layout.classes == oracle.classes
    assert [str(file) for file in files_of(tmp_path, "train")] == [f for f, _ in oracle.samples]
    assert values(table)["y"] == oracle.targets
    x = table.take(slice(None))["x"] / table.divide_by
    assert torch.equal(x, torch.stack([image for image, _ in oracle]))


def test_photos_are_turned_upright_and_16_bits_are_scaled(tmp_path):
    upright, exif = noise(2, 3), Image.Exif()
    exif[0x0112] = 6  # To be turned clockwise.
    save(tmp_path / "a/turned.png", np.rot90(upright), exif=exif)
    save(tmp_path / "b/deep.png", upright.astype(np.uint16) * 257)

    assert values(read(tmp_path))["x"] == [[upright.tolist()] * 3] * 2


def test_a_site_that_lacks_a_class_keeps_the_others_indices(tmp_path):
    for name in ("north/cat", "north/dog", "south/dog"):
        save(tmp_path / name / "a.png", noise(2, 2))

    _, tables = read_together([tmp_path / "north", tmp_path / "south"])

    assert [values(table)["y"] for table in tables] == [[0, 1], [1]]


@pytest.mark.parametrize(
    ("name", "content", "keys", "message"),
    [
        ("a/secret.png", noise(3, 2), {}, "file 2 by name differs in size"),
        ("a/secret.png", b"\x89PNG\r\n\x1a\n", {}, "file 2 by name is unreadable, damaged"),
        ("a/secret.heic", b"photo", {}, "none of BMP, GIF, JPEG"),
        ("a/secret.tiff", np.ones((2, 2), np.float32), {}, "has 32-bit pixels"),
        ("secret.png", noise(2, 2), {}, "holds images outside its sub-folders"),
        ("train/a/secret.png", noise(2, 2), {}, "holds splits, not classes"),
        ("secret/b.png", noise(2, 2), {"classes": ["a"]}, "sub-folder 2 by name: a label that"),
        ("a/secret.png", noise(2, 2), {"shape": [12]}, "`shape` is [channels, height, width]"),
        ("a/secret.png", noise(2, 2), {"label": "y"}, "`label` does not apply to a folder"),
    ],
)
def test_a_faulty_folder_is_explained_without_naming_images(tmp_path, name, content, keys, message):
    save(tmp_path / "a/first.png", noise(2, 2))
    if isinstance(content, bytes):
        (tmp_path / name).write_bytes(content)
    else:
        save(tmp_path / name, content)

    error = refusal(tmp_path, **keys)

    assert message in str(error)
    assert "secret" not in str(error)
    if " by name" in message:
        assert "secret" in error.__notes__[0]

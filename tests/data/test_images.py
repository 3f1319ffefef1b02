import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from structlog.testing import capture_logs
from torch.nn import functional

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


def words(*shape, below=2**16):
    return np.random.default_rng(shape).integers(0, below, shape, np.uint16)


def deep_png(pixels):
    """Pillow cannot write 16-bit colour."""
    height, width, bands = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[bands], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (b"IHDR" + header, b"IDAT" + rows, b"IEND")
    )


def deep_tiff(pixels, order="<", packed=False):
    height, width, bands = pixels.shape
    data = pixels.astype(f"{order}u2").tobytes()
    data = zlib.compress(data) if packed else data
    tags = {256: width, 257: height, 258: 16, 259: 8 if packed else 1, 262: 1 if bands == 1 else 2}
    tags |= {273: 8, 277: bands, 278: height, 279: len(data)} | ({338: 2} if bands == 4 else {})
    entries = (struct.pack(f"{order}HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(data))
    return start + data + struct.pack(f"{order}H", len(tags)) + b"".join(entries) + bytes(4)


def write(folder, content):
    (folder / "a").mkdir()
    (folder / "a/scan").write_bytes(content)


def seen(folder, **keys):
    table = read(folder, **keys)
    return table.take(slice(None))["x"] / table.divide_by


@pytest.mark.parametrize("divide_by", [None, 4095])
@pytest.mark.parametrize("bands", [1, 3, 4])
@pytest.mark.parametrize(
    "encode",
    [deep_png, deep_tiff, lambda p: deep_tiff(p, ">"), lambda p: deep_tiff(p, ">", packed=True)],
    ids=["png", "tiff", "big-endian tiff", "deflated tiff"],
)
def test_all_16_bits_reach_the_model(tmp_path, encode, bands, divide_by):
    write(tmp_path, encode(pixels := words(3, 5, bands)))

    (x,) = seen(tmp_path, shape=[bands, 3, 5], divide_by=divide_by)

    expected = pixels.transpose(2, 0, 1) / (divide_by or 65535)
    np.testing.assert_allclose(x, expected, rtol=3e-7)


def test_16_bit_grey_with_alpha_is_read_whole(tmp_path):
    write(tmp_path, deep_png(pixels := words(3, 5, 2)))

    (x,) = seen(tmp_path, shape=[4, 3, 5], divide_by=1)

    assert x.permute(1, 2, 0).tolist() == pixels[..., [0, 0, 0, 1]].tolist()


def test_16_bit_colour_is_turned_grey_and_resized_without_rounding(tmp_path):
    write(tmp_path, deep_png(pixels := words(6, 9, 3, below=200)))

    grey = torch.tensor(pixels @ [0.299, 0.587, 0.114] / 255)[None, None].float()
    expected = functional.interpolate(grey, (4, 5), mode="bilinear", antialias=True)
    torch.testing.assert_close(seen(tmp_path, shape=[1, 4, 5], divide_by=255), expected)


@pytest.mark.parametrize("divide_by", [None, 255])
def test_an_image_widened_to_16_bits_gives_the_bits_of_its_original(tmp_path, divide_by):
    save(tmp_path / "b/original.png", pixels := noise(6, 9, 3))
    write(tmp_path, deep_png(pixels.astype(np.uint16) * 257))

    assert torch.equal(*seen(tmp_path, shape=[3, 4, 5], divide_by=divide_by))


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_32_bit_pixels_are_read_once_their_range_is_given(tmp_path, dtype):
    save(tmp_path / "a/scan.tiff", np.array([[-1000, 70_000.5]]).astype(dtype))

    expected = [-0.5, 35.00025 if dtype is np.float32 else 35]
    assert seen(tmp_path, shape=[1, 1, 2], divide_by=2000).flatten().tolist() == pytest.approx(
        expected
    )


def test_what_is_left_out_is_said(tmp_path):
    save(tmp_path / "a/opaque.png", noise(2, 2, 3), "RGBA")
    save(tmp_path / "a/.ipynb_checkpoints/copy.png", noise(2, 2))
    with capture_logs() as before:
        read(tmp_path)
    save(tmp_path / "a/glass.png", noise(2, 2, 4))
    save(tmp_path / "a/.hidden.png", noise(2, 2))
    with capture_logs() as after:
        assert read(tmp_path).rows == 2

    assert not before
    assert [line["event"].split()[0] for line in after] == ["transparency", "images"]


def test_drawings_in_the_alpha_channel_do_not_become_blank(tmp_path):
    save(tmp_path / "a/ink.png", ink := noise(2, 2, 4) * np.array([0, 0, 0, 1], np.uint8))

    assert "`shape` = [4, height, width]" in str(refusal(tmp_path))
    assert values(read(tmp_path, shape=[4, 2, 2]))["x"] == [ink.transpose(2, 0, 1).tolist()]


def test_a_class_may_be_called_license(tmp_path):
    for name in ("invoice", "license", "passport"):
        save(tmp_path / name / "a.png", noise(2, 2))
    (tmp_path / "invoice/LICENSE").write_text("terms")

    layout, (table,) = read_together([tmp_path])

    assert (layout.classes, values(table)["y"]) == (["invoice", "license", "passport"], [0, 1, 2])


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
        ("a/secret.tiff", np.full((2, 2), np.nan, np.float32), {"divide_by": 9}, "has a NaN"),
        ("a/secret.png", words(2, 2), {"divide_by": 255}, "16-bit, with values above"),
        ("a/secret.png", words(2, 2), {"divide_by": 4095}, "16-bit, unlike those before it"),
        ("a/secret.ppm", b"P6 2 2 4095 " + bytes(24), {}, "is a 16-bit PPM"),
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

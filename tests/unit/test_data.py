import gzip
import struct

import numpy as np
import pytest

from fedq_common.data.partitions import partition
from fedq_common.data.readers import read_examples
from fedq_common.errors import InvalidInput
from fedq_protos.job import Dirichlet, Iid, KLabels

LABELS = np.random.default_rng(0).permutation(np.arange(60_000) % 10)
IMAGES_FILE = struct.pack(">4B3I", 0, 0, 8, 3, 2, 2, 3) + bytes(range(12))
LABELS_FILE = struct.pack(">4BI", 0, 0, 8, 1, 2) + bytes([7, 1])


def is_exact_cover(parts):
    return np.array_equal(np.sort(np.concatenate(parts)), np.arange(len(LABELS)))


def largest_class_share(parts):
    return np.mean([np.bincount(LABELS[part]).max() / len(part) for part in parts if len(part)])


def test_iid_parts_are_even_in_size_and_in_classes():
    parts = partition(LABELS, 7, Iid(), seed=0)

    assert is_exact_cover(parts)
    assert {len(part) for part in parts} == {8571, 8572}
    assert largest_class_share(parts) < 0.11


def test_a_lower_alpha_gives_more_lopsided_clients():
    splits = [partition(LABELS, 100, Dirichlet(alpha=alpha), seed=0) for alpha in (100, 0.5, 0.1)]

    assert all(map(is_exact_cover, splits))
    assert all(len(part) for parts in splits for part in parts)
    even, middling, harsh = map(largest_class_share, splits)
    assert even < 0.15 < middling < 0.5 < harsh


def test_a_split_too_harsh_for_the_minimum_size_says_so_instead_of_looping():
    with pytest.raises(InvalidInput, match="minimum client size of 1 cannot be met"):
        partition(LABELS, 100, Dirichlet(alpha=0.01), seed=0)

    assert is_exact_cover(partition(LABELS, 100, Dirichlet(alpha=0.01, min_size=0), seed=0))


@pytest.mark.parametrize(("clients", "k"), [(10, 1), (4, 3), (37, 2), (1, 10)])
def test_each_client_holds_exactly_k_labels(clients, k):
    parts = partition(LABELS, clients, KLabels(k=k), seed=0)

    assert is_exact_cover(parts)
    assert [len(set(LABELS[part])) for part in parts] == [k] * clients


@pytest.mark.parametrize("k", [2, 11])
def test_a_k_that_cannot_cover_the_classes_is_refused(k):
    with pytest.raises(InvalidInput, match="k must be between 3 and 10"):
        partition(LABELS, 4, KLabels(k=k), seed=0)


def test_continuous_targets_cannot_be_split_by_label():
    with pytest.raises(InvalidInput, match="needs one class label"):
        partition(LABELS + 0.5, 4, Dirichlet(), seed=0)


@pytest.mark.parametrize("how", [Iid(), Dirichlet(), KLabels()], ids=lambda how: how.name)
def test_the_seed_alone_decides_the_split(how):
    first, again, other = (partition(LABELS, 10, how, seed)[0].tolist() for seed in (1, 1, 2))

    assert first == again != other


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
        x, y, divide_by = read_examples(path, "test")
        assert x.tolist() == [[[[0, 1, 2], [3, 4, 5]]], [[[6, 7, 8], [9, 10, 11]]]]
        assert (y.tolist(), divide_by) == ([7, 1], 255)


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (IMAGES_FILE[:-1], LABELS_FILE, "has 27 bytes, but its header says 28"),
        (IMAGES_FILE[:9], LABELS_FILE, "cannot read"),
        (b"<html>Not found</html>", LABELS_FILE, "does not start like an IDX file"),
        (gzip.compress(IMAGES_FILE, mtime=0), LABELS_FILE, "gzipped ones end in .gz"),
        (IMAGES_FILE, None, "which would hold the labels"),
        (None, None, "must hold exactly one IDX file"),
    ],
)
def test_a_damaged_idx_folder_is_explained(tmp_path, images, labels, message):
    for name, content in {
        "train-images-idx3-ubyte": images,
        "train-labels-idx1-ubyte": labels,
    }.items():
        if content:
            (tmp_path / name).write_bytes(content)

    with pytest.raises(InvalidInput, match=message):
        read_examples(tmp_path, "train")

import multiprocessing
import random
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset, Subset, TensorDataset

from fedq_common import code
from fedq_common.data.datasets import labels_of, load_batches, load_splits, spill
from fedq_common.errors import InvalidInput
from support.reading import values

PLAN = [(10, [0, 1, 2]), (11, [0, 1, 2]), (10, [0, 1, 2]), (12, [5])]
ONES = torch.ones(2)

FACTORIES = """
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, random_split

class Stream(IterableDataset):
    def __iter__(self):
        return (({"a": torch.full((2,), row)}, row % 2, 0.5) for row in range(5))

def make(form):
    data = TensorDataset(torch.rand(6, 2), torch.arange(6))
    return {
        "one": data,
        "clients": random_split(data, [4, 2]),
        "splits": {"train": [data, data], "test": data},
        "stream": Stream(),
        "pair": (data, data),
        "loader": DataLoader(data),
        "misnamed": {"train": data, "valid": data},
        "untrained": {"test": data},
        "two tests": {"train": data, "test": [data, data]},
    }[form]
"""


class Noisy(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, row):
        return torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()]), row


class Unreadable(Exception):
    def __init__(self, row, cause):
        super().__init__(f"{row}: {cause}")


class Faulty(Noisy):
    def __getitem__(self, row):
        if row == 5:
            raise Unreadable(row, "scratched")
        return super().__getitem__(row)


@pytest.fixture
def splits(tmp_path):
    (tmp_path / "dataset_factories.py").write_text(FACTORIES)
    sys.path.insert(0, str(tmp_path))
    factory = code.identify("dataset_factories:make")
    return lambda form, seed=0: load_splits(factory, {"form": form}, seed)


def listed(batches):
    return [{name: column.tolist() for name, column in batch.items()} for batch in batches]


@pytest.mark.parametrize(
    ("form", "sizes"),
    [
        ("one", {"train": [6]}),
        ("clients", {"train": [4, 2]}),
        ("splits", {"train": [6, 6], "test": [6]}),
    ],
)
def test_a_factory_gives_clients_and_splits(splits, form, sizes):
    assert {split: list(map(len, each)) for split, each in splits(form).items()} == sizes


def test_the_seed_decides_what_a_factory_draws(splits):
    first, again, other = (labels_of(splits("clients", s)["train"][0]).tolist() for s in (1, 1, 2))

    assert first == again != other


def test_an_iterable_dataset_can_be_read_in_any_order(splits):
    (stream,) = splits("stream")["train"]

    assert listed(load_batches(stream, [(0, [4, 1])], 0)) == [
        {"x.a": [[4, 4], [1, 1]], "y": [0, 1], "w": [0.5, 0.5]}
    ]


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ("pair", "returned a tuple in place of a Dataset"),
        ("loader", "returned a DataLoader in place of a Dataset"),
        ("misnamed", "did you mean 'validation'"),
        ("untrained", 'without "train"'),
        ("two tests", "2 datasets for 'test'"),
    ],
)
def test_other_results_of_a_factory_are_refused(splits, form, message):
    with pytest.raises(InvalidInput, match=message):
        splits(form)


@pytest.mark.processes
def test_random_transforms_follow_each_batchs_seed_with_any_number_of_subprocesses():
    alone, with_one, with_two = (listed(load_batches(Noisy(), PLAN, n)) for n in (0, 1, 2))

    assert alone == with_one == with_two
    assert alone[0] == alone[2] != alone[1]
    assert [batch["y"] for batch in alone] == [rows for _, rows in PLAN]


@pytest.mark.processes
def test_subprocesses_do_the_loading():
    class Whereabouts(Noisy):
        def __getitem__(self, row):
            return multiprocessing.current_process().pid, row

    loaders = {batch["x"][0].item() for batch in load_batches(Whereabouts(), PLAN, 2)}

    assert len(loaders - {multiprocessing.current_process().pid}) == 2


@pytest.mark.processes
@pytest.mark.parametrize("workers", [0, 1])
def test_loading_leaves_the_callers_randomness_alone(workers):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()

    assert all(states() == before for _ in load_batches(Noisy(), PLAN, workers))


@pytest.mark.processes
def test_no_subprocess_outlives_an_iterator_that_is_closed_early():
    others = set(multiprocessing.active_children())
    batches = load_batches(Noisy(), PLAN * 9, 2)
    next(batches)
    assert len(set(multiprocessing.active_children()) - others) == 2

    batches.close()

    assert set(multiprocessing.active_children()) <= others


@pytest.mark.processes
@pytest.mark.parametrize("workers", [0, 1])
def test_the_users_own_exception_passes_through(workers):
    others = set(multiprocessing.active_children())

    with pytest.raises(Unreadable, match=r"^5: scratched$"):
        list(load_batches(Faulty(), PLAN, workers))

    assert set(multiprocessing.active_children()) <= others


@pytest.mark.parametrize(
    ("item", "columns"),
    [
        ((ONES, 3), {"x": [1, 1], "y": 3}),
        ([np.ones(2, ">f4"), np.uint16(3), 2], {"x": [1, 1], "y": 3, "w": 2}),
        ((0.1, ONES.bfloat16()), {"x": 0.1, "y": [1, 1]}),
        (([ONES], 3), {"x": [1, 1], "y": 3}),
        (((ONES, torch.tensor(7)), 3), {"x.0": [1, 1], "x.1": 7, "y": 3}),
        (({"a": ONES}, 3), {"x.a": [1, 1], "y": 3}),
        ({"input_ids": [4, 5], "labels": [5, 6]}, {"x.input_ids": [4, 5], "y": [5, 6]}),
        ({"a": ONES, "label": True}, {"x.a": [1, 1], "y": True}),
    ],
)
def test_items_of_every_form_become_columns(tmp_path, item, columns):
    expected = {name: [value, value] for name, value in columns.items()}

    assert listed(load_batches([item], [(0, [0, 0])], 0)) == [expected]
    assert values(spill([item, item], "test", tmp_path)) == expected


@pytest.mark.parametrize("mode", ["RGB", "L", "1", "F"])
def test_images_become_what_to_tensor_makes_of_them(mode):
    vision = pytest.importorskip("torchvision")
    image = Image.fromarray(np.arange(0, 252, 14, np.uint8).reshape(2, 3, 3)).convert(mode)

    (batch,) = load_batches([(image, 0)], [(0, [0])], 0)

    torch.testing.assert_close(batch["x"][0], vision.transforms.ToTensor()(image), rtol=0, atol=0)


def test_a_palettes_indices_are_classes_in_a_mask_and_never_brightness(tmp_path):
    mask = Image.fromarray(np.array([[0, 1], [2, 255]], np.uint8))
    mask.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])

    assert values(spill([(ONES, mask)], "test", tmp_path))["y"] == [[[0, 1], [2, 255]]]
    with pytest.raises(InvalidInput, match=r"x in item 0 .* with a palette"):
        spill([(mask, 0)], "test", tmp_path)


def test_images_of_several_depths_or_frames_are_refused(tmp_path):
    shallow, deep = (Image.fromarray(np.ones((2, 2), kind)) for kind in (np.uint8, np.uint16))
    shallow.save(tmp_path / "stack.tiff", save_all=True, append_images=[shallow])

    with pytest.raises(InvalidInput, match="16-bit or 32-bit image in some items"):
        spill([(shallow, 0), (deep, 0)], "test", tmp_path)
    with Image.open(tmp_path / "stack.tiff") as stack, pytest.raises(InvalidInput, match="frames"):
        spill([(stack, 0)], "test", tmp_path)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (ONES, "item 1 of the dataset has x, but others have x, y"),
        ({"x": ONES, "y": 0}, "has x.x, x.y, but others have x, y"),
        ((ONES, 2**63), "y in item 1 of the dataset has a number too large for int64"),
        ((ONES, "cat"), "y in item 1 of the dataset holds text"),
        ((ONES / 0, 0), "x in item 1 of the dataset has a NaN or an infinity"),
        ((torch.ones(3), 0), r"x has shape \(3,\) in item 1 .* resize or pad"),
        ((ONES, 0, 1), "item 1 of the dataset has x, y, w, but others have x, y"),
    ],
)
def test_an_unsuitable_item_is_explained(item, message):
    with pytest.raises(InvalidInput, match=message):
        list(load_batches([(ONES, 0), item], [(0, [0, 1])], 0))


def test_an_empty_dataset_spills_to_a_table_without_rows(tmp_path):
    assert spill([], "test", tmp_path).rows == 0


def test_labels_come_from_the_items_when_targets_may_mislead():
    dataset = TensorDataset(torch.zeros(3), torch.tensor([4, 5, 6]))
    dataset.targets = [0, 0, 0]

    assert labels_of(Subset(dataset, [2, 0])).tolist() == [6, 4]


def test_torchvisions_labels_are_known_without_loading_unless_transformed(tmp_path):
    vision = pytest.importorskip("torchvision")
    for name in "abc":
        (tmp_path / name).mkdir()
        (tmp_path / name / "image.png").touch()
    loaded = []
    folder = vision.datasets.ImageFolder(tmp_path, loader=lambda path: loaded.append(path) or ONES)

    assert (labels_of(Subset(folder, [2, 0])).tolist(), loaded) == ([2, 0], [])
    folder.target_transform = lambda label: label % 2
    assert labels_of(folder).tolist() == [0, 1, 0]

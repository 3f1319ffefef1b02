"""Torch datasets that give one class different numbers."""

from types import SimpleNamespace

import pytest
from torch.utils.data import ConcatDataset, Subset

from fedq_common.data.numbering import common_numbering, numbering_of
from fedq_common.data.splits import open_splits
from fedq_common.errors import InvalidInput
from fedq_protos.data import ReadOptions
from fedq_protos.sources import Source
from support.pets import folder_of

ALL = {"ant": 0, "bee": 1, "cow": 2}


def opened(folder, **args):
    source = Source(factory="support.pets:splits", args={"root": str(folder), **args})
    return open_splits(source, ReadOptions(), 0, folder)


def together(*datasets):
    return common_numbering({str(i): numbering_of(each, str(i)) for i, each in enumerate(datasets)})


@pytest.mark.parametrize(
    ("train", "test", "cause"),
    [
        (["ant bee cow", "ant cow"], None, "one class is 2 in client 0 .* but 1 in client 1"),
        (["ant bee", "cow dog"], None, "0 stands for one class in client 0 .* another in client 1"),
        (["ant bee cow"], "bee cow", "one class is 1 in the train data .* but 0 in the test data"),
    ],
)
def test_a_factorys_datasets_must_agree(tmp_path, train, test, cause):
    with pytest.raises(InvalidInput, match=cause) as caught:
        opened(tmp_path, train=train, test=test)

    assert not any(name in str(caught.value) for name in ALL)


def test_a_dataset_may_lack_the_last_classes_or_spell_them_otherwise(tmp_path):
    assert opened(tmp_path, train=["ant", "ant bee cow"], test="Ant Bee").numbering == ALL
    mnist = SimpleNamespace(classes=["0 - zero", "1 - one"])
    assert together(mnist, folder_of(tmp_path, "0 1")) == {"0": 0, "1": 1}


def test_wrappers_and_other_ways_to_name_classes_hide_nothing(tmp_path):
    whole, lacking = folder_of(tmp_path, "ant bee cow"), folder_of(tmp_path, "ant cow")
    hugging_face = SimpleNamespace(features={"label": SimpleNamespace(names=["ant", "cow"])})
    one_hot = folder_of(tmp_path, "ant cow", target_transform=lambda y: [y == 0, y == 1, y == 2])

    for datasets in (
        [whole, Subset(ConcatDataset([lacking]), [1])],
        [ConcatDataset([whole, Subset(lacking, [1])])],
        [whole, hugging_face],
        [whole, one_hot],
        [whole, SimpleNamespace(class_to_idx={"cow": 0})],
    ):
        with pytest.raises(InvalidInput, match="number their classes differently"):
            together(*datasets)


def test_a_dataset_that_its_user_renumbered_is_taken_as_it_now_is(tmp_path):
    mapped = folder_of(tmp_path, "ant cow", target_transform=[0, 2].__getitem__)
    edited = folder_of(tmp_path, "bee cow")
    edited.samples = [(path, label + 1) for path, label in edited.samples]

    assert together(folder_of(tmp_path, "ant bee cow"), mapped, edited) == ALL
    german = folder_of(tmp_path, "Ameise Biene")
    german.class_to_idx = {}
    assert together(mapped, german) == {"ant": 0, "cow": 2}

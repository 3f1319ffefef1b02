import pytest

from fedq_common.data.layout import agree
from fedq_common.errors import InvalidInput
from fedq_protos.data import Layout, ReadOptions
from support.reading import read_together, values

NORTH = Layout(features=["age", "dose"], classes=["ill", "well"])


def test_sites_that_order_columns_differently_or_lack_a_class_give_the_same_examples(tmp_path):
    north, south, empty = (tmp_path / f"{name}.csv" for name in ("north", "south", "empty"))
    north.write_text("age,dose,state\n30,2,well\n40,3,ill\n")
    south.write_text("state;dose;age\nwell;2;30\ncured;5;60\n")
    empty.write_text("dose,age,state\n")

    layout, tables = read_together([north, south, empty], label="state")

    assert layout == Layout(features=["age", "dose"], classes=["cured", "ill", "well"])
    assert values(tables[0]) == {"x": [[30, 2], [40, 3]], "y": [2, 1]}
    assert values(tables[1]) == {"x": [[30, 2], [60, 5]], "y": [2, 0]}
    assert tables[2].columns["x"].shape == (0, 2)


def test_listed_features_and_classes_set_the_order():
    south = Layout(features=["dose", "height", "age"], classes=None)
    reading = ReadOptions(features=["dose", "age"], classes=["well", "ill", "3"])

    assert agree({"north": NORTH, "south": south}, reading) == Layout(
        features=["dose", "age"], classes=["well", "ill", "3"]
    )


@pytest.mark.parametrize(
    ("south", "keys", "message"),
    [
        ({"features": ["age"]}, {}, "south lacks the column 'dose', which north has"),
        ({"features": ["age", "dose", "id"]}, {}, "south has the column 'id', which north lacks"),
        ({}, {"features": ["sex"]}, "north lacks the column 'sex', which `features` lists"),
        ({"classes": None}, {}, "text in north but numbers in south"),
        ({"classes": ["Ill"]}, {}, "'ill' in north and 'Ill' in south look like one class"),
        ({"classes": ["ill."]}, {}, "look like one class"),
        ({}, {"classes": ["ill"]}, "north has the class 'well', which `classes` lacks"),
    ],
)
def test_sources_that_disagree_are_named(south, keys, message):
    with pytest.raises(InvalidInput, match=message):
        agree({"north": NORTH, "south": NORTH.model_copy(update=south)}, ReadOptions(**keys))

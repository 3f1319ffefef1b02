"""From raw cells to examples, against scikit-learn and hand arithmetic."""

import gzip
import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from structlog.testing import capture_logs
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from fedq._planning.data import from_splits
from fedq_common.data.splits import open_splits
from fedq_common.errors import InvalidInput, with_notes
from fedq_protos.job import DataSettings
from support import zoo
from support.jobs import Job
from support.patients import COLUMNS, KEYS, LINEAR, WARDS, by_hand, patients, save, table_job
from support.privacy import NOISY

ROWS = patients(30)


def planned(*paths, seed=0, **keys):
    data = DataSettings.model_validate({"train": [*map(str, paths)]} | keys)
    return from_splits(open_splits(data, data.reading, seed, paths[0].parent), paths[0].parent)


def examples(shard):
    batch = shard.take(range(shard.rows))
    return batch["x"].numpy(), batch["y"].numpy()


def of_text(folder, text, **keys):
    (path := folder / "rows.csv").write_bytes(text.encode())
    x, y = examples(planned(path, **{"label": "y"} | keys).clients["0"])
    return x.tolist(), y.tolist()


@pytest.mark.parametrize(
    ("name", "saved", "keys"),
    [
        ("a.csv", {}, {}),
        ("a.csv", {"gap": "NA", "encoding": "cp1252"}, {"encoding": "cp1252"}),
        ("a.csv", {"gap": " ?", "encoding": "utf-16"}, {"encoding": "utf-16"}),
        ("a.data", {"header": False, "gap": "?"}, {"format": "csv", "columns": COLUMNS}),
        ("a.csv", {}, {"columns": COLUMNS}),
        ("a.jsonl", {}, {}),
        ("a.jsonl", {"encoding": "utf-8-sig"}, {}),
        ("a.xlsx", {}, {}),
        ("a.xlsx", {"header": False}, {"columns": COLUMNS}),
    ],
)
def test_every_way_to_save_a_table_gives_scikit_learns_rows(tmp_path, name, saved, keys):
    summary = planned(save(tmp_path / name, ROWS, **saved), **KEYS | keys)

    assert_close(examples(summary.clients["0"]), by_hand(ROWS, ROWS), check_dtype=False)
    assert summary.layout.classes == ["well", "ill"]


async def test_a_run_on_raw_tables_equals_one_on_prepared_arrays_and_resumes(tmp_path):
    north, south, test = patients(30), patients(20, 1), patients(12, 3)
    raw = table_job(tmp_path / "raw", [north, south], rounds=1, data={"test": "test.xlsx"})
    save(raw.folder / "test.xlsx", [{k.upper(): row[k] for k in reversed(row)} for row in test])
    plain = Job(tmp_path / "plain", [1, 1], model=LINEAR, data={"test": "test.npz"})
    for name, rows in {"0": north, "1": south, "test": test}.items():
        plain.save(f"{name}.npz", *by_hand(rows, north + south))

    await raw.run()

    assert (await raw.run("rounds=2")).bits == (await plain.run()).bits
    layout = json.loads((raw.out / "layout.json").read_text())
    assert layout["levels"] == {"ward": ["east", "süd", "west"]}
    assert layout["scales"]["age"]["std"] == pytest.approx(
        np.std([r["age"] for r in north + south])
    )


def test_dropped_rows_are_counted_and_are_in_no_statistic(tmp_path):
    rows = [dict(row) for row in ROWS]
    rows[0]["stage"], rows[1]["ward"] = None, "?"
    kept = [row for row in rows[2:] if row["dose"] is not None]

    with capture_logs() as logs:
        summary = planned(save(tmp_path / "a.csv", rows), **KEYS | {"missing": "drop"})

    assert_close(examples(summary.clients["0"]), by_hand(kept, kept), check_dtype=False)
    assert [(line["rows"], line["left"]) for line in logs] == [(6, 24)]


def test_a_missing_category_is_a_level_and_a_number_has_one_spelling(tmp_path):
    x, _ = of_text(tmp_path, "k,y\n1,0\n1.0,0\n?,0\n,1\n2.50,1\n2.5,1\n", categorical="k")

    assert np.argmax(x, 1).tolist() == [1, 1, 0, 0, 2, 2]


def test_a_level_that_is_not_listed_is_zeros_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="2 rows have a level of 'k' that the model does not know"):
        x, _ = of_text(tmp_path, "k,y\nb,0\nc,0\n,0\n1.0,1\n", categorical={"k": [1, "b"]})

    assert x == [[0, 1], [0, 0], [0, 0], [1, 0]]


def test_listed_levels_are_matched_as_they_are_written(tmp_path):
    levels = ["NA", "250.1", "250.10", "3.0"]
    text = "k,y\n250.10,0\nNA,0\n,0\n250.1,0\n3,0\n"

    x, _ = of_text(tmp_path, text, categorical={"k": levels}, missing="drop")

    assert np.argmax(x, 1).tolist() == [2, 0, 1, 3]


def test_a_list_is_no_level(tmp_path):
    path = save(tmp_path / "a.jsonl", [{"k": ["a"], "y": 0}])

    with pytest.raises(InvalidInput, match="a list, where `categorical` needs one value"):
        planned(path, label="y", categorical="k")


def test_a_constant_column_becomes_zeros_and_several_labels_keep_their_order(tmp_path):
    text = "T,a,E\n" + "5.5,0.1,1\n" * 7

    assert of_text(tmp_path, text, label=["E", "T"], normalize="standard") == (
        [[0]] * 7,
        [[1, 5.5]] * 7,
    )


@pytest.mark.parametrize(
    "text",
    [
        "a,y\n1200.5,0\r\n3,1\r",
        '"a\n(kg)",y\r\n1200.5,0\r\n3,1\r\n',
        "A,Y\n1200.5,0\n3,1\n",
        "a;y\n1\u00a0200,5;0\n3;1\n",
        "a;y\n1\u202f200,5;0\n3;1\n",
    ],
    ids=["mixed line ends", "wrapped header", "upper case", "no-break space", "narrow space"],
)
def test_a_csv_as_people_save_it(tmp_path, text):
    assert of_text(tmp_path, text) == ([[1200.5], [3]], [0, 1])


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        ("a,b,c,y\n1,x,2,0\n2,y,z,1\n", {}, 'set categorical = ["b", "c"]'),
        ("a,y\n?,0\n", {}, 'a mark for a missing value; set missing = "mean"'),
        ("a,y\n1,\n", {"missing": "mean"}, 'missing = "drop" leaves such rows out'),
        ("a,y\n1,+\n2,-\n", {"missing": "drop"}, "if it is a class, list it in `classes`"),
        ("a,y\ninf,0\n", {"missing": "mean"}, "an infinity"),
        ("a,b,y\n,1,0\n", {"missing": "mean"}, "no holder has enough values in the column 'a'"),
        ("a,y\n,0\n", {"missing": "drop"}, "list the emptiest columns in `drop`"),
        ('a,y\n"1,250.5",0\n', {}, "'1,250.5'"),
        ("1,2,0\n3,4,1\n", {}, "name its columns in `columns`"),
        ("1,2,0\n", {"columns": ["a", "y"]}, "the 2 cells that `columns` names"),
        ("age,b,y\n1,2,0\n", {"drop": "agee"}, "did you mean 'age'"),
        ("a,y\n1,0\n", {"id": "patient"}, "has no column 'patient'"),
        ("a,b,y\n1,2,0\n", {"drop": "A", "features": ["a"]}, "is named twice"),
        ("k,y\nMale,0\nmale,1\n", {"categorical": "k"}, "look like one"),
        ("a,y\n1,1\n", {"classes": {"p": [1], "q": ["1.0"]}}, "to two classes"),
        ("a,y\n1,0\n", {"normalize": {"b": {"mean": 0}}}, "unknown column of numbers 'b'"),
        ("a,y\n1,0\n2,1\n", {"holdout": {"test": 0.1}}, "too small a share"),
        ("a,s,y\n1,dev,0\n", {"holdout": {"column": "s"}}, "not train, test or validation"),
        ("a,u,y\n1,../x,0\n", {"partition": {"name": "by_column", "column": "u"}}, "no slash"),
        ("a,u,y\n1,,0\n", {"partition": {"name": "by_column", "column": "u"}}, "needs a client"),
    ],
)
def test_a_refusal_names_the_cause_and_the_key(tmp_path, text, keys, message):
    with pytest.raises(InvalidInput) as refused:
        of_text(tmp_path, text, **keys)

    assert message in with_notes(refused.value)


def test_too_many_levels_are_refused_at_the_first_one_over(tmp_path):
    text = "k,y\n" + "".join(f"v{row},0\n" for row in range(40_000))

    with pytest.raises(
        InvalidInput, match="row 1001 below the header: more than the limit of 1,000"
    ):
        of_text(tmp_path, text, categorical="k")


def test_an_endless_line_is_refused_by_its_limit(tmp_path):
    (path := tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"a,y\n" + b"1" * 2**23))

    with pytest.raises(
        InvalidInput, match="line 2 is longer than the limit of 2,000,000"
    ) as refused:
        planned(path, label="y")
    assert "duckdb" not in with_notes(refused.value).lower()


def test_each_value_of_a_column_is_a_client_which_holds_out_its_own_rows(tmp_path):
    rows = [{"row": n, "user": ["St. Mary's", "10", "9.0"][n % 3], "y": 0} for n in range(60)]
    keys = {"label": "y", "partition": {"name": "by_column", "column": "user"}}
    keys["holdout"] = {"test": 0.2, "validation": 0.1}

    def divided(seed):
        summary = planned(save(tmp_path / "a.csv", rows), seed=seed, **keys)
        assert list(summary.clients) == ["9", "10", "St. Mary's"]
        parts = zip(summary.clients.values(), *summary.held_out.values(), strict=True)
        return [[examples(each)[0].ravel().tolist() for each in its] for its in parts]

    for first, (train, test, validation) in zip((2, 1, 0), divided(0), strict=True):
        assert (len(test), len(validation)) == (4, 2)
        assert sorted(train + test + validation) == list(range(first, 60, 3))
    assert divided(0) == divided(0) != divided(1)


def test_a_column_may_name_each_rows_split(tmp_path):
    marks = ["train", "Test", "train", "validation", "test"]
    rows = [{"row": n, "split": mark, "y": 0} for n, mark in enumerate(marks)]

    summary = planned(save(tmp_path / "a.csv", rows), label="y", holdout={"column": "split"})

    parts = summary.clients["0"], *summary.held_out["test"], *summary.held_out["validation"]
    assert [examples(each)[0].ravel().tolist() for each in parts] == [[0, 2], [1, 4], [3]]


def test_held_out_rows_are_in_no_statistic(tmp_path):
    summary = planned(save(tmp_path / "a.csv", ROWS), **KEYS, holdout={"test": 0.5})

    ages = examples(summary.clients["0"])[0][:, 0]
    assert (len(ages), ages.mean(), ages.std()) == pytest.approx((15, 0, 1))


@pytest.mark.parametrize("is_personal", [False, True])
async def test_each_client_may_have_test_data_of_its_own(tmp_path, is_personal):
    tables = {"personal": {"layers": ["2"]}} if is_personal else {}
    job = Job(tmp_path, rounds=1, data={"test": ["0.npz", "1.npz", "2.npz"]}, **tables)

    last = (await job.run()).history[-1]

    for client, (x, y) in enumerate(job.clients):
        model = zoo.mlp()
        own = job.out / f"model.personal/{client}.safetensors"
        model.load_state_dict(job.weights | (load_file(own) if is_personal else {}))
        loss = cross_entropy(model(torch.tensor(x)), torch.tensor(y)).item()
        assert last["by_client"][str(client)]["test_loss"] == pytest.approx(loss)
    own = last["by_client"].values()
    pooled = sum(each["test_loss"] * each["test_examples"] for each in own) / 65
    assert last["test_loss"] == pytest.approx(pooled)


async def test_unscaled_columns_get_a_warning(tmp_path):
    job = table_job(tmp_path, [patients(9, 5)], {k: v for k, v in KEYS.items() if k != "normalize"})

    with pytest.warns(UserWarning, match="the values of age average 50 or more"):
        await job.run()


async def test_with_privacy_the_job_gives_what_would_be_measured(tmp_path, failure):
    job = table_job(tmp_path, [ROWS], privacy=NOISY, data={"holdout": {"test": 0.2}})

    refusal = await failure(job)

    for key in ("categorical would", "normalize = ", 'missing = "mean"', "`holdout`"):
        assert key in refusal
    del job.tables["data"]["holdout"]
    scales = {"age": {"mean": 40, "std": 10}, "dose": {"mean": 3}}
    await job.change(data={"categorical": {"ward": WARDS}, "normalize": scales}).run()
    assert json.loads((job.out / "layout.json").read_text())["fills"] == {"age": 40, "dose": 3}

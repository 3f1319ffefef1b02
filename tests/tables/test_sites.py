"""Raw tables at private sites: what is learnt of them, and what a job cannot get at."""

import csv
import json

import pytest
from torch.testing import assert_close

import fedq
from fedq._run.local_cluster import ClusterSettings
from fedq._run.predict import predict_at_sites
from fedq._worker import load_site
from fedq_common.errors import InvalidInput
from fedq_worker.trainer import survey
from support.patients import (
    CLASSES,
    COLUMNS,
    KEYS,
    WARDS,
    column,
    hospital,
    patients,
    save,
    site_job,
    table_job,
)
from support.privacy import NOISY

pytestmark = pytest.mark.usefixtures("with_workers")

NORTH, SOUTH = patients(45), patients(33, 1)
OWN = {key: KEYS[key] for key in ("label", "id", "categorical")}
JOBS = {key: value for key, value in KEYS.items() if key not in OWN}


@pytest.fixture
def answers(monkeypatch):
    """All that sites have answered to surveys, as text."""
    said, answer = [], survey.answer

    def noting(*arguments):
        said.append((outcome := answer(*arguments)).model_dump_json())
        return outcome

    monkeypatch.setattr(survey, "answer", noting)
    return said


@pytest.mark.parametrize("own", [OWN, KEYS], ids=["in the job", "in the sites' files"])
async def test_sites_train_as_the_joined_rows_would_be_prepared(tmp_path, own):
    sites = [hospital(tmp_path, "north", NORTH, **own), hospital(tmp_path, "south", SOUTH, **own)]
    job = site_job(tmp_path, sites, data={k: v for k, v in KEYS.items() if k not in own})
    in_one_place = table_job(tmp_path / "pool", [NORTH, SOUTH])
    for each in (job, in_one_place):
        await each.change(train={"shuffle": False}).run()

    assert_close(job.weights, in_one_place.weights)
    ages = json.loads((job.out / "layout.json").read_text())["scales"]["age"]
    known = column(NORTH + SOUTH, "age")
    assert ages == pytest.approx({"mean": known.mean(), "std": known.std()})


async def test_predictions_at_a_site_gain_ids_and_probabilities_as_plain_text(tmp_path):
    classes = {"=1+1": ["0"], "ill": ["1", "2"]}
    site = hospital(
        tmp_path, "north", patients(90), **OWN, predict="new.csv", holdout={"test": 0.2}
    )
    new = [row | {"patient": f"@{row['patient']}"} for row in SOUTH]
    save(site.folder / "new.csv", [{k: row[k] for k in COLUMNS[:-1]} for row in new])
    job = await site_job(
        tmp_path, [site], data=JOBS | {"classes": classes, "missing": "drop"}
    ).run()

    cluster = ClusterSettings(None, None, "cpu", "warning", (site.file,))
    await predict_at_sites(job.out, None, None, [], cluster)

    (file,) = site.state.glob("predictions/*/*/pets-predict.csv")
    header, *lines = csv.reader(file.read_text().splitlines())
    assert header == ["row", "prediction", "output_0", "output_1", "patient", "p_=1+1", "p_ill"]
    kept = {n + 1: row for n, row in enumerate(new) if row["dose"] is not None}
    assert {int(line[0]): line[4] for line in lines} == {
        n: f"'{r['patient']}" for n, r in kept.items()
    }
    assert {line[1] for line in lines} == {"'=1+1", "ill"}
    here = fedq.load(job.out).predict([*kept.values()])
    assert [float(line[6]) for line in lines] == pytest.approx(here["p_ill"], 1e-5)
    assert job.history[-1]["sites"]["north"]["test_examples"] == 15


@pytest.mark.parametrize(
    ("own", "asked", "message"),
    [
        ({"id": None}, {"categorical": ["patient"]}, "the values in column 'patient' stay"),
        ({"id": None, "label": None}, {"label": "patient"}, "the values in column 'patient' stay"),
        ({"id": None}, {"columns": ["ward", "a", "b", "c", "stage"]}, "only the site's file"),
        ({}, {"features": ["PATIENT"], "categorical": {"patient": ["x"]}}, "is named twice"),
        ({"drop": "age", "label": None}, {"label": "age"}, "is named twice"),
        (
            {"features": ["ward"], "label": None},
            {"label": ["ward", "age"]},
            "names a column beyond",
        ),
    ],
)
async def test_a_job_cannot_read_a_column_out_of_a_site(
    tmp_path, failure, answers, own, asked, message
):
    site = hospital(tmp_path, "north", NORTH, **{k: v for k, v in (OWN | own).items() if v})

    said = await failure(site_job(tmp_path, [site], data={"missing": "mean"} | asked))

    assert message in said
    assert "p0-" not in "".join([said, *answers])


@pytest.mark.parametrize(
    ("name", "header", "asked"),
    [("a.xlsx", True, {}), ("a.csv", True, {}), ("a.csv", False, {"columns": ["east", "0"]})],
)
async def test_a_job_cannot_pass_a_record_off_as_the_header(tmp_path, failure, name, header, asked):
    site = hospital(tmp_path, "north", NORTH, train=name)
    rows = [{"who": row["patient"], "ward": row["ward"], "sum": "0"} for row in NORTH]
    save(site.folder / name, rows, header=header)

    said = await failure(
        site_job(tmp_path, [site], data={"label": "east", "classes": WARDS} | asked)
    )

    assert "has no" in said
    assert "p0-" not in said


async def test_a_job_cannot_know_which_rows_a_site_holds_out(tmp_path, failure):
    keys = KEYS | {"holdout": {"test": 0.2}}
    site = hospital(tmp_path, "north", patients(90), **keys)
    job = await site_job(tmp_path, [site], rounds=1).run()
    known = await table_job(tmp_path / "pool", [patients(90)], keys, rounds=1).run()

    layouts = [json.loads((each.out / "layout.json").read_text()) for each in (job, known)]
    assert layouts[0]["scales"] != layouts[1]["scales"]
    save(site.folder / "train.csv", patients(90), gap="NA")
    assert "other rows would be held out" in await failure(job, "rounds=2")


async def test_nothing_leaves_for_fewer_rows_than_the_minimum(tmp_path, answers):
    rare = [row | {"ward": "quarantine"} for row in SOUTH[:9]]
    few = [row | {"age": 4711, "ward": "secret"} for row in patients(9)]
    sites = [
        hospital(tmp_path, "north", NORTH + rare, **OWN),
        hospital(tmp_path, "south", few, **OWN),
    ]

    with pytest.warns(UserWarning) as warned:  # noqa: PT030
        job = await site_job(tmp_path, sites, rounds=1, data=JOBS).run()

    assert not [word for word in ("quarantine", "secret", "4711") if word in "".join(answers)]
    layout = json.loads((job.out / "layout.json").read_text())
    assert layout["levels"] == {"ward": WARDS}
    assert layout["scales"]["age"]["mean"] == pytest.approx(column(NORTH + rare, "age").mean())
    said = " ".join(str(each.message) for each in warned)
    assert "site south has too few rows" in said
    assert "site north has 9 rows whose level of 'ward' is too rare" in said


async def test_a_job_cannot_take_one_row_from_the_sums_by_holding_it_out(tmp_path, failure):
    job = site_job(tmp_path, [hospital(tmp_path, "north", NORTH, **OWN)], data=JOBS)

    assert "enough rows to leave its site" in await failure(job, "data.holdout.test=0.02")


async def test_no_sum_leaves_unless_a_key_needs_it(tmp_path, answers):
    keys = {"classes": CLASSES, "missing": "drop"}

    await site_job(tmp_path, [hospital(tmp_path, "north", NORTH, **OWN)], data=keys).run()

    assert '"süd"' in answers[0]
    assert '"mean"' not in answers[0]


async def test_sites_must_prepare_alike(tmp_path, failure):
    north = hospital(tmp_path, "north", NORTH, **KEYS)
    south = hospital(tmp_path, "south", SOUTH, **OWN, classes=CLASSES, missing="mean")

    assert "differ in `normalize`" in await failure(site_job(tmp_path, [north, south]))


async def test_under_privacy_a_site_measures_nothing(tmp_path, failure, answers):
    site = hospital(tmp_path, "north", NORTH, **KEYS)
    assert "would find its levels in the records" in await failure(
        site_job(tmp_path, [site], privacy=NOISY)
    )
    site.keys["datasets"]["pets"]["privacy_limit"] = 50.0
    with pytest.raises(InvalidInput, match="under a `privacy_limit`, categorical would"):
        load_site(site.change().file)

    own = {"train": "train.csv", "label": "stage", "id": "patient", "classes": CLASSES}
    site.change(datasets={"pets": own | {"privacy_limit": 50.0}})
    given = {"categorical": {"ward": WARDS}, "normalize": {"dose": {"mean": 3}}, "missing": "mean"}
    job = site_job(tmp_path, [site], privacy=NOISY, data=given)

    assert "would count the missing cells" in await failure(job, "data.missing=drop")
    assert "would sum the records" in await failure(job, "data.normalize=standard")
    assert (await job.run()).history[-1]["epsilon"] > 0
    assert not [each for each in answers if "statistics" in each or "unscaled" in each]

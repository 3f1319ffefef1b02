"""fedq stats, fedq predict --input and fedq baselines."""

import csv
import json
from contextlib import ExitStack
from fractions import Fraction

import numpy as np
import pytest
import torch
from structlog.testing import capture_logs
from torch.testing import assert_close
from typer.testing import CliRunner

import fedq
from fedq._cli import app
from support.jobs import Job
from support.patients import (
    COLUMNS,
    KEYS,
    by_hand,
    column,
    hospital,
    patients,
    save,
    site_job,
    table_job,
)
from support.privacy import NOISY

pytestmark = pytest.mark.usefixtures("with_workers")

NORTH, SOUTH, NEW = patients(90), patients(60, 1), patients(8, 2)


@pytest.fixture(autouse=True)
def _logs_stay_as_they_are(monkeypatch):
    monkeypatch.setattr("fedq_common.logs.configure_logs", lambda level: None)
    with capture_logs():
        yield


def command(*arguments, status=0):
    result = CliRunner().invoke(app, [*map(str, arguments)])
    assert result.exit_code == status, (result.output, result.exception)
    if status:
        return result.stderr
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


def at(sites):
    return [f"--site={site.file}" for site in sites]


@pytest.mark.parametrize("is_private", [False, True])
def test_pooled_statistics_are_numpys_also_for_large_values_with_a_small_spread(
    tmp_path, is_private
):
    tables = [[row | {"age": 1e12 + row["age"] / 1000} for row in rows] for rows in (NORTH, SOUTH)]
    keys = {key: KEYS[key] for key in ("label", "classes", "id", "categorical")}
    sites = [hospital(tmp_path, k, v, **keys) for k, v in zip("ab", tables, strict=True)]
    job = site_job(tmp_path, sites) if is_private else table_job(tmp_path / "job", tables, keys)
    del job.tables["model"], job.tables["rounds"]

    found = command("stats", job.change().file, "--json", *at(sites if is_private else []))

    pooled, rows = found["pooled"], tables[0] + tables[1]
    ages, doses = [Fraction(row["age"]) for row in rows], column(rows, "dose")
    mean = sum(ages) / len(ages)
    assert (pooled["rows"], pooled["columns"]["age"]["mean"]) == (150, float(mean))
    variance = sum((each - mean) ** 2 for each in ages) / len(ages)
    assert pooled["columns"]["age"]["std"] == pytest.approx(float(variance) ** 0.5, 1e-12)
    dose = pooled["columns"]["dose"]
    expected = np.nanmean(doses), np.nanstd(doses), np.isnan(doses).mean()
    assert (dose["mean"], dose["std"], dose["missing"]) == pytest.approx(expected)
    assert pooled["columns"]["ward"]["counts"] == {"east": 50, "süd": 50, "west": 50}
    assert pooled["labels"]["stage"]["counts"]["ill"] == (column(rows, "stage") > 0).sum()
    for its, table in zip(found["holders"].values(), tables, strict=True):
        bins, own = its["columns"]["dose"]["histogram"], column(table, "dose")
        within = [
            ((own >= start) & (own < start + bins["width"])).sum() for start in bins["starts"]
        ]
        assert bins["counts"] == within
        assert min(within) >= 10 if is_private else sum(within) == (~np.isnan(own)).sum()


def test_the_page_begins_with_what_differs_most_and_keeps_names_as_text(tmp_path):
    name = "<b>[red]\x1b[2J"
    tables = [[{name: n % 2} | row for n, row in enumerate(rows)] for rows in (NORTH, SOUTH)]
    job = table_job(tmp_path, tables, KEYS | {"missing": "drop"})

    printed = command("stats", job.file)

    page = (tmp_path / "runs/job-stats.html").read_text()
    assert page.index('data-column="stage"') < page.index('"age"') < page.index("&lt;b&gt;[red]")
    assert "<b>[red]?[2J" in printed
    assert "14.4% missing" in printed
    assert ["rows", "77", "51", "128"] in [line.split() for line in printed.splitlines()]


def test_sites_give_no_statistics_under_privacy(tmp_path):
    site = hospital(tmp_path, "north", NORTH, label="stage", features=["age"], privacy_limit=1.0)
    job = site_job(tmp_path, [site])

    assert "they stay at the site" in command("stats", job.file, *at([site]), status=2)
    job.change(privacy=NOISY)
    assert "would not cover them" in command("stats", job.file, *at([site]), status=2)


@pytest.fixture
def trained(tmp_path):
    job = table_job(tmp_path, [NORTH, SOUTH], checkpoints={"every": 1})
    command("run", job.file, "--out", job.out, "--device=cpu")
    return job


def expected_shares(job, rows, which="last"):
    x, _ = by_hand(rows, NORTH + SOUTH)
    return fedq.load(job.out, which)(torch.tensor(x)).softmax(1).detach()


@pytest.mark.parametrize(
    ("name", "saved", "options"),
    [
        ("new.xlsx", {}, []),
        ("new.jsonl", {}, []),
        ("new.csv", {"encoding": "cp1252"}, ["--set=encoding=cp1252"]),
        ("new.txt", {"header": False}, ["--set=format=csv", f"--set=columns={COLUMNS}"]),
    ],
)
def test_new_rows_are_prepared_as_in_training(tmp_path, trained, name, saved, options):
    rows = [NEW[0] | {"patient": "@cmd()", "ward": "new"}, *NEW[1:]]
    source = save(tmp_path / name, [{k: row[k] for k in COLUMNS[:-1]} for row in rows], **saved)
    files = "--input", source, "--output", (output := tmp_path / "p.csv")

    with pytest.warns(UserWarning, match="1 rows have a level of 'ward'"):
        command("predict", trained.out, *files, "--model=1", *options)

    header, *lines = csv.reader(output.read_text().splitlines())
    shares = expected_shares(trained, rows, 1)
    assert header == ["patient", "prediction", "p_well", "p_ill"]
    assert [line[0] for line in lines] == ["'@cmd()", *(row["patient"] for row in NEW[1:])]
    assert [line[1] for line in lines] == [["well", "ill"][each] for each in shares.argmax(1)]
    assert_close(torch.tensor([[*map(float, line[2:])] for line in lines]), shares)


def test_a_loaded_module_predicts_for_rows_in_python(tmp_path, trained):
    model = fedq.load(trained.out)
    by_column = {name: np.array([row[name] for row in NEW]) for name in COLUMNS}

    for given in (NEW, by_column, save(tmp_path / "new.csv", NEW)):
        found = model.predict(given)
        assert_close(torch.tensor(found["p_ill"]), expected_shares(trained, NEW)[:, 1])
        assert found["patient"] == [row["patient"] for row in NEW]
    with pytest.raises(fedq.InvalidInput, match="has no column 'dose'"):
        model.predict([{"age": 1, "ward": "east"}])
    files = "--input", tmp_path / "new.csv", "--output", tmp_path / "new.csv"
    assert "would replace" in command("predict", trained.out, *files, status=2)


async def test_a_row_that_training_would_drop_keeps_its_place_and_gets_no_value(tmp_path):
    keys = {"label": "age", "features": ["dose"], "missing": "drop"}
    job = table_job(tmp_path, [NORTH], keys, train={"loss": "l2"})
    await job.change(model={"args": {"in_features": 1, "out_features": 1}}).run()

    with pytest.warns(UserWarning, match="1 rows have a missing cell"):
        found = fedq.load(job.out).predict([{"dose": None}, {"dose": 2}])

    value = (2 * job.weights["weight"] + job.weights["bias"]).item()
    assert found == {"prediction": [None, pytest.approx(value)]}
    alone = fedq.load(job.out).predict(save(tmp_path / "new.csv", [{"dose": 2}]))
    assert alone == {"prediction": [pytest.approx(value)]}


def test_baselines_are_the_runs_that_one_would_make_by_hand(tmp_path):
    tables = {"data": {"test": "test.npz"}, "train": {"shuffle": False}}
    job = Job(tmp_path / "job", [20, 33], rounds=1, **tables)
    alone, pooled = (Job(tmp_path / name, [1], **tables) for name in ("alone", "pooled"))
    alone.save("0.npz", *job.clients[1])
    pooled.save("0.npz", *map(np.concatenate, zip(*job.clients, strict=True)))
    options = "--out", job.out, "--device=cpu"

    command("baselines", job.file, *options)
    found = command("baselines", job.file, *options, "--set=rounds=2", "--json")

    assert list(found["models"]) == ["federated", "0 alone", "1 alone", "all in one place"]
    for name, by_hand_job in {"1 alone": alone, "all in one place": pooled}.items():
        command("run", by_hand_job.file, "--out", by_hand_job.out, "--device=cpu")
        assert found["models"][name]["test_loss"] == by_hand_job.history[-1]["test_loss"]
    shown = f"{found['models']['1 alone']['test_accuracy']:.2%}"
    assert shown in (job.out / "baselines.html").read_text()


def test_each_site_alone_is_scored_on_every_sites_test_data(tmp_path):
    keys = KEYS | {"holdout": {"test": 0.2}}
    sites = [hospital(tmp_path, "north", NORTH, **keys), hospital(tmp_path, "south", SOUTH, **keys)]
    job = site_job(tmp_path, sites, rounds=1)

    models = command("baselines", job.file, *at(sites), "--device=cpu", "--json")["models"]

    assert {name: its["clients"] for name, its in models.items()} == {
        "federated": ["north", "south"],
        "north alone": ["north"],
        "south alone": ["south"],
    }
    for its in models.values():
        assert [each["test_examples"] for each in its["sites"].values()] == [18, 12]


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({}, "compared on test data"),
        ({"privacy": NOISY}, "would spend privacy again"),
        ({"personal": {"layers": ["2"]}}, "differs by client"),
    ],
)
def test_a_job_without_a_fair_baseline_is_refused(tmp_path, tables, message):
    job = Job(tmp_path, **tables)

    assert message in command("baselines", job.file, "--device=cpu", status=2)


@pytest.fixture
def connection_to(thread_host):
    with ExitStack() as stack:
        yield lambda sites: stack.enter_context(
            fedq.connect(device="cpu", sites=[site.file for site in sites])
        )


def test_from_python_a_private_table_is_described_trained_on_and_tested(tmp_path, connection_to):
    own = {"label": "stage", "id": "patient", "categorical": ["ward"], "test": "train.csv"}
    fed = connection_to(
        [hospital(tmp_path, "a", NORTH, **own), hospital(tmp_path, "b", SOUTH, **own)]
    )
    data = fed.RemoteDataset("pets", reading={k: v for k, v in KEYS.items() if k not in own})
    learner = fed.RemoteLearner(torch.nn.Linear(5, 2), data, "cross_entropy", 8, progress=False)

    learner.fit(1)

    ages = data.describe()["pooled"]["columns"]["age"]
    assert ages["mean"] == pytest.approx(column(NORTH + SOUTH, "age").mean())
    x, y = map(torch.tensor, by_hand(NORTH + SOUTH, NORTH + SOUTH))
    scores = learner.get_model()(x).detach()
    assert learner.test().value == pytest.approx(
        torch.nn.functional.cross_entropy(scores, y).item()
    )
    assert_close(
        torch.tensor(fedq.load(learner.run).predict(NORTH)["p_ill"]), scores.softmax(1)[:90, 1]
    )
    with pytest.raises(fedq.InvalidInput, match="would find its levels"):
        learner.fit(1, eps=3.0)


def test_a_submitted_job_has_the_clients_that_a_column_names(tmp_path, connection_to):
    keys = {k: v for k, v in KEYS.items() if k != "categorical"} | {"holdout": {"test": 0.2}}
    keys["partition"] = {"name": "by_column", "column": "ward"}
    job = table_job(tmp_path, [NORTH], keys).change(
        model={"args": {"in_features": 2, "out_features": 2}}
    )

    run = connection_to([]).submit(job.file)

    run.wait()
    assert (
        run.history[-1]["clients"] == list(run.history[-1]["by_client"]) == ["east", "süd", "west"]
    )

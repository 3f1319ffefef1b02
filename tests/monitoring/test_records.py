"""What `--out` keeps of a run, and what reports make of it."""

import html
import json
import re
import shutil
import tomllib
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from fedq._cli import app
from fedq._run.job_file import load_job
from fedq_common.errors import RunFailed
from fedq_coordinator.monitoring.recording import tables_of
from fedq_coordinator.monitoring.run_record import JOB, RECORD, RunRecord, read_record, write_job
from monitoring.probes import scalars
from monitoring.puppets import PRIVATE_PUPPET
from support.jobs import Job, PuppetJob
from support.privacy import NOISY
from support.processes import TESTS
from support.sites import Site, SiteJob

EXAMPLES = sorted(
    file
    for file in TESTS.parent.glob("examples/*/*.toml")
    if "rounds" in tomllib.loads(file.read_text())
)


def report(*arguments):
    result = CliRunner().invoke(app, ["report", *map(str, arguments)])
    assert result.exit_code == 0, result.output
    return Path(result.stdout.strip()).read_text(encoding="utf-8")


def refusal(*arguments):
    result = CliRunner().invoke(app, ["report", *map(str, arguments)])
    assert result.exit_code == 2, result.output
    return result.output


def words(markup):
    return " ".join(
        html.unescape(re.sub(r"<style.*?</style>|<.*?>", " ", markup, flags=re.S)).split()
    )


def rows(page, attribute):
    found = re.findall(rf'<tr data-{attribute}="(.*?)">(.*?)</tr>', page, re.DOTALL)
    return {key: [*map(words, re.findall("<td.*?</td>", row, re.S))] for key, row in found}


async def test_the_kept_job_has_every_override_and_gives_the_same_bits(tmp_path):
    tables = {"strategy": {"name": "fed_prox", "mu": 0.1}, "data": {"test": "test.npz"}}
    job = await Job(tmp_path / "first", factory="noisy", **tables).run("train.optimizer.lr=0.03")
    again = Job(tmp_path / "again")
    again.file = job.out / JOB

    await again.run()

    assert tomllib.loads(again.file.read_text())["train"]["optimizer"]["lr"] == 0.03
    assert again.bits == job.bits
    assert "train.optimizer.lr 0.03" in words(report(job.out))


@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: f"{file.parent.name}/{file.stem}")
def test_any_kept_job_reads_back_as_the_same_job(tmp_path, file):
    job = load_job(file, [])

    write_job(tmp_path, tables_of(job), tmp_path)

    assert load_job(tmp_path / JOB, []) == job


async def test_a_report_has_each_sites_scores(tmp_path, with_workers):
    sites = [Site(tmp_path, "north"), Site(tmp_path, "south", rows=40)]
    job = await SiteJob(tmp_path / "job", sites, evaluate={"metrics": ["f1", "confusion"]}).run()

    page = report(job.out)

    assert rows(page, "holder") == {
        name: [
            *(name, "2", f"{its['test_loss']:.4g}", f"{its['test_accuracy']:.2%}"),
            *(f"{its['test_f1']:.4g}", str(its["test_examples"])),
        ]
        for name, its in job.history[-1]["sites"].items()
    }
    assert page.count('data-curve="test_f1"') == 1 + 2


async def test_a_failure_is_reported_with_its_cause_until_a_resume_finishes(tmp_path):
    job, before = PuppetJob(tmp_path, [8]), datetime.now(UTC).replace(microsecond=0)
    job.tell(0, "raise")
    with pytest.raises(RunFailed):
        await job.run()
    failed, said = read_record(job.out), words(report(job.out))

    job.tell(0, "")
    await job.run()
    finished = (job.out / RECORD).read_bytes()
    await job.run()

    assert before <= failed.started <= failed.ended
    assert f"failed {failed.identifier} · started {failed.started:%Y-%m-%d %H:%M} UTC" in said
    assert all(text in said for text in ("before its first round", "a bad day", "rounds 2"))
    assert "It finished round 2 of 2." in (said := words(report(job.out)))
    assert "a bad day" not in said
    assert (job.out / RECORD).read_bytes() == finished


async def test_a_private_runs_report_has_neither_the_cause_nor_a_time(tmp_path):
    job = PuppetJob(tmp_path, [8], privacy=NOISY | {"unit": "client"})
    job.change(model={"factory": PRIVATE_PUPPET}).tell(0, "raise")
    with pytest.raises(RunFailed, match="a bad day"):
        await job.run()

    other = made_up(tmp_path / "other", [1.0])
    for said in map(words, (report(job.out), report(job.out, other, "--out", tmp_path))):
        assert "The cause is withheld" in said
        assert not any(text in said for text in ("a bad day", "UTC"))
    assert read_record(job.out).sources == {}
    assert "a bad day" not in (job.out / RECORD).read_text()


async def test_an_early_stop_has_its_reason_and_its_best_round(tmp_path):
    tables = {"early_stopping": {"patience": 2, "min_delta": 9}, "data": {"validation": "test.npz"}}
    job = await Job(tmp_path, rounds=9, **tables).run()
    best = min(job.history, key=lambda each: each["validation_loss"])["round"]

    assert (
        "It stopped early, after round 3 of 9, because validation_loss did not improve by more "
        f"than 9 in the last 2 scored rounds. Its best round is round {best}, by validation_loss."
    ) in words(report(job.out))


def made_up(folder, losses, *, seed=0, lr=0.1, content="a", args=None, **fields):
    folder.mkdir(parents=True)
    history = [{"round": n, "test_loss": loss} for n, loss in enumerate(losses, 1)]
    (folder / "history.jsonl").write_text("".join(json.dumps(each) + "\n" for each in history))
    job = {"seed": seed, "train": {"lr": lr, "args": args or {}}, "data": {"test": f"{folder}/x"}}
    known = {"state": "finished", "round": len(losses), "rounds": len(losses), "is_private": False}
    known |= {"identifier": folder.name, "job": job, "sources": {"data.test": content}}
    (folder / RECORD).write_text(RunRecord(**known | fields).model_dump_json())
    return folder


def last_scores(page):
    return [*map(words, re.findall(r'<td class="figure" data-score.*?</td>', page))]


def test_runs_that_differ_only_in_seed_become_a_mean_and_a_deviation(tmp_path):
    losses = np.array([[4.0, 1.0], [6.0, 2.0], [8.0, 6.0]])
    seeds = [made_up(tmp_path / f"s{n}", its, seed=n) for n, its in enumerate(losses.tolist())]
    fast = made_up(tmp_path / "fast", [10.0, 5.0, 0.0], lr=0.5)

    page = report(*seeds, fast, "--out", tmp_path / "new" / "all.html")

    mean, deviation = losses.mean(0), losses.std(0, ddof=1)
    assert last_scores(page) == [f"{mean[-1]:.4g} ± {deviation[-1]:.4g}", "0"]
    assert rows(page, "setting") == {
        "seed": ["seed", "0, 1, 2", "0"],
        "train.lr": ["train.lr", "0.1", "0.5"],
    }
    band, of_seeds, of_fast = (
        np.array(re.findall(r"([\d.]+),([\d.]+)", path), float)
        for path in re.findall(r'<path .*?d="(.*?)"', page)
    )
    assert of_fast.tolist() == [[0, 0], [50, 50], [100, 100]]  # So a loss of 1 is a tenth.
    assert of_seeds.tolist() == [[0, 100 - 10 * mean[0]], [50, 100 - 10 * mean[1]]]
    outline = [*(mean + deviation), *(mean - deviation)[::-1]]
    assert (100 - band[:, 1]) / 10 == pytest.approx(outline, abs=0.001)


@pytest.mark.parametrize(
    "unlike",
    [{"seed": 0}, {"seed": 1, "state": "failed"}, {"seed": 1, "job": {}}, {"seed": 1, "lr": 1}],
    ids=["same seed", "failed", "no settings", "other settings"],
)
def test_what_is_no_further_sample_is_not_averaged(tmp_path, unlike):
    runs = made_up(tmp_path / "a", [1.0]), made_up(tmp_path / "b", [3.0], **unlike)

    assert last_scores(report(*runs, "--out", tmp_path)) == ["1", "3"]


@pytest.mark.parametrize("key", ["label_key", "source"])
def test_a_difference_that_is_hidden_still_counts(tmp_path, key):
    runs = [
        made_up(tmp_path / str(n), [loss], seed=n, args={key: f"https://host/x?version={n}"})
        for n, loss in enumerate([1.0, 3.0])
    ]

    page = report(*runs, "--out", tmp_path)

    assert last_scores(page) == ["1", "3"]
    assert rows(page, "setting")[f"train.args.{key}"][2].endswith("(value 2)")
    assert "version=" not in page


def test_the_variable_for_a_runs_folder_does_not_move_a_report(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDQ_OUT", str(tmp_path / "next"))

    report(run := made_up(tmp_path / "a", [1.0]))

    assert (run / "report.html").exists()
    assert not (tmp_path / "next").exists()


def test_a_file_that_changed_between_two_runs_is_a_difference(tmp_path):
    job = {"seed": 0, "data": {"test": "/x"}}
    first = made_up(tmp_path / "a", [1.0], job=job)
    second = made_up(tmp_path / "b", [3.0], job=job | {"seed": 1}, content="b")

    page = report(first, second, "--out", tmp_path)

    assert last_scores(page) == ["1", "3"]
    assert rows(page, "setting")["data.test"][1:] == ["/x", "/x (other content, version 2)"]


def test_a_seed_that_diverged_is_not_passed_over(tmp_path):
    runs = made_up(tmp_path / "a", [1.0, 1.0]), made_up(tmp_path / "b", [3.0, None], seed=1)

    assert last_scores(report(*runs, "--out", tmp_path)) == ["not finite"]


def test_an_older_folder_and_a_killed_run_are_not_called_finished(tmp_path, monkeypatch):
    older = made_up(tmp_path / "a" / "job", [2.0, 1.0])
    (older / RECORD).unlink()
    killed = made_up(tmp_path / "b" / "job", [3.0, 2.0], state="running", round=0, rounds=9)
    monkeypatch.chdir(tmp_path)

    said = words(report(older, killed, older, "--tensorboard", "curves"))

    assert "a/job This folder does not say how the run ended" in said
    assert "It had done 2 of 9 rounds. It was either still going on, or its process" in said
    assert "finished" not in said
    assert (tmp_path / "report.html").exists()
    assert scalars(tmp_path / "curves" / "b" / "job", "loss/test") == [(1, 3), (2, 2)]


def test_a_report_says_why_no_site_has_scores_under_masks(tmp_path):
    run = made_up(tmp_path / "a", [1.0], job={"secure_aggregation": True})

    assert "no site has scores of its own" in report(run)


def test_settings_stay_text_and_secrets_stay_out(tmp_path):
    args = {"<b>name": "<script>", "hf_token": "hunter2", "db": [{"Password": "hunter2"}]}
    args["source"] = "postgres://ada:hunter2@db.example/records"
    runs = made_up(tmp_path / "a", [1.0], args=args), made_up(tmp_path / "<i>", [1.0])

    for page in (report(runs[0]), report(*runs, "--out", tmp_path)):
        assert "&lt;script&gt;" in page
        assert not any(text in page for text in ("<script>", "<b>name", "<i>", "hunter2"))


def test_a_report_replaces_nothing_else_and_names_a_garbled_record(tmp_path):
    run = made_up(tmp_path / "a", [1.0])
    history = (run / "history.jsonl").read_text()

    assert "no HTML file" in refusal(run, "--out", run / "history.jsonl")
    assert (run / "history.jsonl").read_text() == history
    shutil.copy(run / "history.jsonl", run / RECORD)
    assert f"{RECORD} is garbled (`identifier`: Field required)" in refusal(run)

"""`fedq report`, on histories as runs write them and as people damage them."""

import json
import math
import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from fedq._cli import app
from fedq_coordinator.monitoring import event_file
from fedq_coordinator.status.charts import charts_of
from monitoring.probes import scalars
from support.processes import environment

ROUNDS = [
    {"round": 1, "seconds": 1.5, "bytes_up": 1500, "train_loss": 2.0, "test_accuracy": 0.25},
    {"round": 2, "seconds": 1.5, "bytes_up": 1500, "train_loss": None, "test_accuracy": 0.5},
    {"round": 3, "seconds": 1.5, "bytes_up": 1500, "train_loss": 1.0, "test_accuracy": 0.75},
]


def lines(rounds):
    return "".join(json.dumps(each) + "\n" for each in rounds)


def report(folder, content, *options):
    if content is not None:
        (folder / "history.jsonl").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
    return CliRunner().invoke(app, ["report", str(folder), *map(str, options)])


def page_of(folder, content):
    result = report(folder, content)
    assert result.exit_code == 0, result.output
    return (folder / "report.html").read_text(encoding="utf-8")


@pytest.mark.processes
def test_a_report_needs_neither_torch_nor_a_server(tmp_path):
    (tmp_path / "history.jsonl").write_text(lines(ROUNDS))
    command = [sys.executable, "-X", "importtime", "-m", "fedq", "report", tmp_path]

    done = subprocess.run(command, capture_output=True, text=True, env=environment(), check=True)

    assert done.stdout == f"{tmp_path / 'report.html'}\n"
    imported = set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE))
    assert "jinja2" in imported
    assert not imported & {"torch", "aiohttp", "prometheus_client", "tensorboard"}


def test_a_loss_that_is_not_finite_is_a_gap(tmp_path):
    page = page_of(tmp_path, lines(ROUNDS))

    loss, accuracy = re.findall(r'<path d="(.*?)"', page)
    assert loss == "M0.0,0.0h0M100.0,100.0h0"
    assert accuracy == "M0.0,91.67 50.0,50.0 100.0,8.33h0"  # On an axis from 20% to 80%.
    assert all(f"<dd>{total}</dd>" in page for total in ("3", "4.5 s", "4.5 kB"))


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.rstrip().replace("null", "NaN").encode(),
        lambda text: text.replace(', "seconds"', '.0, "left_out": null, "seconds"').encode(),
    ],
    ids=["notepad", "powershell", "python", "pandas"],
)
def test_a_history_may_have_been_saved_again(tmp_path, saved):
    assert page_of(tmp_path, saved(lines(ROUNDS))) == page_of(tmp_path, lines(ROUNDS))


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "there is no"),
        ("", "is empty"),
        (lines(ROUNDS)[:-9], "line 3: it is cut short or garbled"),
        ("[1, 2]\n", "line 1: it is cut short or garbled"),
        ("[" * 100_000, "line 1: it is cut short or garbled"),
        (b'{"round": 1}\n\xff\xfe\x80', "not UTF-8"),
        ('{"epoch": 1}', "line 1: it has no `round`"),
        ('{"round": 1, "train_loss": "0,5"}', '`train_loss` is "0,5"'),
        ('{"round": 1, "test_accuracy": 96.5}', "`test_accuracy` is 96.5"),
        ('{"round": 1, "seconds": NaN}', "`seconds` is NaN"),
        ('{"round": 1, "left_out": [3]}', "`left_out.0` is 3"),
        (lines(ROUNDS * 2), "line 4: round 1 comes after round 3"),
    ],
    ids=range(12),
)
def test_a_damaged_history_is_refused_with_its_cause(tmp_path, content, complaint):
    result = report(tmp_path, content)

    assert result.exit_code == 2
    assert complaint in result.output
    assert not (tmp_path / "report.html").exists()


def test_a_private_runs_report_has_only_what_may_be_published(tmp_path):
    record = {"round": 1, "seconds": 7.7, "left_out": [{"client": "north", "reason": "<b>why"}]}
    noised = {"epsilon": 1.25, "test_accuracy": 0.5, "test_accuracy_uncertainty": 0.125}

    plain, private = (page_of(tmp_path, lines([each])) for each in (record, record | noised))

    assert all(text in plain for text in ("7.7 s", "north", "&lt;b&gt;why"))
    assert not any(text in private for text in ("7.7 s", "north", "why"))
    assert 'data-latest="epsilon">1.25<' in private
    assert "50.00% ± 12.50%" in private


def test_a_long_run_keeps_its_one_spike_and_stays_small(tmp_path):
    rounds = [{"round": n, "train_loss": 5.0 if n == 7777 else 1 + 1 / n} for n in range(1, 10_001)]

    page = page_of(tmp_path, lines(rounds))

    assert "77.77,0.0 " in page
    assert len(page) < 20_000


@given(st.lists(st.floats() | st.none(), min_size=1, max_size=6), st.floats(0, 1))
def test_any_figures_fit_on_a_chart(losses, accuracy):
    history = [
        {"round": n, "test_loss": x, "test_accuracy": accuracy} for n, x in enumerate(losses)
    ]

    for chart in charts_of(history):
        drawn = map(float, re.findall(r"[^M, ]+", chart.lines[0].path.replace("h0", "")))
        assert all(0 <= each <= 100 for each in (*drawn, *chart.x_ticks, *chart.y_ticks))
        assert len(set(chart.y_ticks.values())) == len(chart.y_ticks) > 1


def test_tensorboard_gets_each_round_once(tmp_path):
    for _ in range(2):
        assert report(tmp_path, lines(ROUNDS), "--tensorboard", tmp_path / "tb").exit_code == 0

    folder = tmp_path / "tb" / tmp_path.name
    assert scalars(folder, "accuracy/test") == [(1, 0.25), (2, 0.5), (3, 0.75)]
    assert [math.isnan(loss) for _, loss in scalars(folder, "loss/train")] == [False, True, False]


def test_tensorboard_without_its_extra_or_a_folder_is_refused_first(tmp_path, monkeypatch):
    on_a_file = report(tmp_path, lines(ROUNDS), "--tensorboard", tmp_path / "history.jsonl")
    monkeypatch.setattr(event_file, "find_spec", lambda name: None)
    without_extra = report(tmp_path, lines(ROUNDS), "--tensorboard", tmp_path / "tb")

    assert on_a_file.exit_code == without_extra.exit_code == 2
    assert "--tensorboard: cannot write in" in on_a_file.output
    assert "fedq[tensorboard]" in without_extra.output
    assert [path.name for path in tmp_path.iterdir()] == ["history.jsonl"]

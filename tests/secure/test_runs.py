"""Masked runs beside plain ones."""

import hashlib
import json
import shutil
import struct

import numpy as np
import pytest
import torch
from obstore.store import LocalStore
from structlog.testing import capture_logs

import fedq
from fedq._run.baselines import run_baselines
from fedq._run.job_file import load_job, load_job_data
from fedq._run.local_cluster import ClusterSettings
from fedq._run.stats import show_statistics
from fedq_common import audit
from fedq_common.errors import InvalidInput, RunFailed
from fedq_common.metrics import BUILT_IN, value_of
from fedq_common.metrics.base import Rows
from fedq_common.secure import figures
from fedq_common.transport import memory
from fedq_coordinator.aggregation import central_dp
from fedq_coordinator.aggregation.secure_sums import SecureSums
from fedq_protos.reports import EvaluateOutcome, Result, UploadChunk
from fedq_protos.statistics import ColumnStatistics, Statistics
from fedq_protos.wire import decode
from support import zoo
from support.jobs import Job
from support.privacy import NOISY
from support.sites import CLASSES, FEATURES, Site, SiteJob, pin_keys, serving, write_table


def assert_alike(plain, masked, **tolerance):
    for name, weight in plain.weights.items():
        if weight.is_floating_point():
            torch.testing.assert_close(masked.weights[name], weight, rtol=0, atol=1e-6)
    for ours, theirs in zip(masked.history, plain.history, strict=True):
        for key in theirs.keys() - {"sites", "by_client", "seconds"}:
            if not key.startswith("bytes"):
                expected = theirs[key]
                if isinstance(expected, float):
                    expected = pytest.approx(expected, abs=tolerance.get(key, 1e-5))
                assert ours[key] == expected, key
        assert not ours.keys() & {"sites", "by_client"}


@pytest.mark.parametrize(
    "tables",
    [
        {"evaluate": {"metrics": ["f1", "confusion", "auc", "perplexity"]}},
        {
            "strategy": "fed_avg_g",
            "train": {"loss": {"name": "cross_entropy", "weight": "balanced"}},
        },
        {"strategy": "scaffold", "data": {"normalize": "standard"}},
        {"strategy": "fed_nova", "train": {"step": "support.own:plain_step"}},
    ],
    ids=lambda tables: tables.get("strategy", "metrics"),
)
async def test_a_masked_run_learns_and_scores_as_a_plain_one(both, sites, tables):
    sites[1].pets["clients"] = 2
    for site in sites:
        site.keys["policy"]["allow"].append("support.own:plain_step")
        site.change()

    assert_alike(*await both(**tables), test_auc=2e-3)


async def test_buffers_are_averaged_and_personal_layers_stay(both, sites, monkeypatch):
    for site in sites:
        site.keys["policy"]["allow"].append("secure.test_runs:normed")
        site.change()

    plain, masked = await both(
        model={"factory": "secure.test_runs:normed"}, personal={"layers": "0"}
    )

    assert_alike(plain, masked)
    # 3, 5 and 2 steps a round, weighted by 24, 40 and 16 rows, and rounded each round.
    assert masked.weights["1.num_batches_tracked"] == 8


def normed():
    return torch.nn.Sequential(
        torch.nn.Linear(6, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 3)
    )


@pytest.mark.parametrize("name", ["r2", "rmse", "auc", "average_precision"])
def test_metrics_from_sums_are_those_of_the_merged_statistics(name):
    statistic, holders = BUILT_IN[name].statistic, []
    for rows in (300, 50, 700):
        truth = torch.randn(rows, 1).double()
        labels, kind = (
            (truth + 1e9, "values") if name[0] == "r" else ((truth > 0).double(), "binary")
        )
        scores = truth + torch.randn(rows, 1) + 1e9 * (kind == "values")
        arrays = statistic.of(Rows(scores, labels, kind, are_probabilities=False))
        holders.append({statistic.name: {key: each.tolist() for key, each in arrays.items()}})
    parts = [
        figures.of_scores(EvaluateOutcome(loss=0, accuracy=None, statistics=s), 1) for s in holders
    ]

    sums = {key: [*map(sum, zip(*(its[key] for its in parts), strict=True))] for key in parts[0]}

    pooled = value_of(name, [figures.pooled_scores(sums, 3).statistics])
    assert pooled == pytest.approx(value_of(name, holders), abs=1e-6 if name[0] == "r" else 5e-4)


async def test_no_update_loss_or_guessable_state_crosses_the_broker(both, sites, monkeypatch):
    sent, post = [], memory._WorkerLink._post

    async def tapped(link, inbox, message):
        sent.append(message.body)
        await post(link, inbox, message)

    monkeypatch.setattr(memory._WorkerLink, "_post", tapped)
    plain, masked = await both(rounds=1, train={"optimizer": "adam", "keep_optimizer_state": True})

    from_masked = next(n for n, body in enumerate(sent) if b"joined" in body)
    wires = b"".join(sent[:from_masked]), b"".join(sent[from_masked:])
    results = [decode(body, Result) for body in sent[:from_masked] if b"\xa6Result" in body]
    trained = [each.outcome for each in results if each.outcome.kind == "trained"]
    chunks = [
        decode(body, UploadChunk).data for body in sent[:from_masked] if b"UploadChunk" in body
    ]
    secrets = [
        *(chunk[-16:] for chunk in chunks),
        *(struct.pack(">d", each.clients[0].loss_sum) for each in trained),
        *(each.clients[0].kept.sha256.encode() for each in trained),
        *(struct.pack(">d", each["test_loss"]) for each in plain.history[0]["sites"].values()),
    ]
    assert len(secrets) == 12
    assert [(each in wires[0], each in wires[1]) for each in secrets] == [(True, False)] * 12
    assert b"trained" not in wires[1]
    uploads = [
        decode(body, UploadChunk).data for body in sent[from_masked:] if b"UploadChunk" in body
    ]
    bits = np.unpackbits(np.frombuffer(b"".join(uploads), np.uint8).reshape(-1, 4), axis=1)
    assert abs(bits.mean(0) - 0.5).max() < 3 / len(bits) ** 0.5

    logged = {e.message.sha256 for site in sites for e in audit.entries(LocalStore(site.state))}
    claims_and_results = [body for body in sent if b"\xa6Result" in body or b"\xa5Claim" in body]
    assert {hashlib.sha256(body).hexdigest() for body in claims_and_results} <= logged
    assert masked.history[0]["clients"] == ["north", "south", "east"]


async def test_a_site_whose_update_is_nan_is_left_out_alone(tmp_path):
    sites = pin_keys([Site(tmp_path, name) for name in ("north", "south", "east", "west")])
    x, y = sites[3].train
    write_table(sites[3].folder / "train.csv", x * 1e37, y)
    job = SiteJob(tmp_path / "job", sites, secure_aggregation=True, round={"min_clients": 3})
    job.change(model={"factory": "torch.nn:Linear", "args": {"in_features": 6, "out_features": 3}})

    (left_out,) = (await job.run()).history[-1]["left_out"]

    assert left_out["client"] == "west"
    assert "NaN" in left_out["reason"]
    assert job.history[-1]["clients"] == ["north", "south", "east"]


async def test_with_record_level_privacy_a_repeated_round_is_charged_once(
    tmp_path, sites, monkeypatch
):
    for site in sites:
        site.pets |= {"classes": CLASSES, "privacy_limit": 50.0}
        site.change()
    job = SiteJob(tmp_path / "job", sites, rounds=1, secure_aggregation=True)
    job.change(privacy=NOISY | {"metric_epsilon": 2.0})
    with monkeypatch.context() as broken:
        broken.setattr("fedq_coordinator.rounds.commits.next_head", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            await job.run()
    with pytest.raises(InvalidInput, match="holds a sealed round of a different job"):
        await job.run("seed=1")
    shutil.rmtree(job.out / "state/spool")

    await job.run()

    assert job.history[0]["test_loss_uncertainty"] > 0
    for site in sites:
        kinds = [
            json.loads(each.read_text())["kind"] for each in site.state.glob("privacy/ledgers/*/*")
        ]
        assert sorted(kinds) == ["charge", "charge", "reserve"]


async def test_with_client_level_privacy_the_sites_clip_and_count_equally(both, monkeypatch):
    monkeypatch.setattr(central_dp, "noised", lambda total, deviation: total)

    plain, masked = await both(
        data={"classes": CLASSES},
        privacy={"unit": "client", "noise_multiplier": 1.0, "max_grad_norm": 0.05},
    )

    assert_alike(plain, masked)


async def test_statistics_are_pooled_under_masks(tmp_path, sites, capsys):
    for site in sites:
        x, y = site.train
        site.train = (x.astype(np.float64) + 1e9, y)
        write_table(site.folder / "train.csv", *site.train)
    job = SiteJob(tmp_path / "job", sites, secure_aggregation=True)
    settings = ClusterSettings(None, None, "cpu", "warning", tuple(site.file for site in sites))

    await show_statistics(
        load_job_data(job.file, []), job.file, tmp_path / "p.html", settings, as_json=True
    )

    described = json.loads(capsys.readouterr().out.splitlines()[-1])
    columns, joined = described["pooled"]["columns"], np.vstack([site.train[0] for site in sites])
    assert list(described["holders"]) == ["all sites"]
    assert [columns[name]["mean"] for name in FEATURES] == pytest.approx(joined.mean(0), abs=1e-6)
    assert [columns[name]["std"] for name in FEATURES] == pytest.approx(joined.std(0), rel=1e-6)


async def test_a_split_that_too_few_sites_hold_goes_unscored(tmp_path, sites):
    del sites[0].pets["test"]
    job = SiteJob(tmp_path / "job", [sites[0].change(), *sites[1:]], secure_aggregation=True)

    with pytest.raises(InvalidInput, match="only 2 have test data"):
        await job.run("checkpoints.best='test_loss'")
    with capture_logs() as logs:
        await job.run()

    assert "test_loss" not in job.history[-1]
    assert "the test data goes unscored" in [each["event"] for each in logs]


@pytest.mark.parametrize(
    ("tables", "refusal"),
    [
        ({"data": {"sites": ["north", "south"]}}, "at least 3 sites"),
        ({"round": {"fraction": 0.9}}, "round.fraction"),
        ({"compression": {"dtype": "int8"}}, r"remove \[compression\]"),
        *(({"strategy": name}, name) for name in ("fed_stc", "fed_scr", "fed_buff", "median")),
        ({"evaluate": {"metrics": ["torchmetrics:MeanSquaredError"]}}, "your own metric"),
    ],
)
async def test_what_cannot_be_masked_is_refused_by_name(tmp_path, sites, tables, refusal):
    job = SiteJob(tmp_path / "job", sites, secure_aggregation=True, **tables)

    with pytest.raises(InvalidInput, match=f"secure_aggregation does not suit.*{refusal}"):
        await job.run()


async def test_jobs_and_sites_that_do_not_agree_are_refused_by_name(tmp_path, sites):
    job = SiteJob(tmp_path / "job", sites, secure_aggregation=True)
    with pytest.raises(InvalidInput, match="pool's data"):
        await Job(tmp_path / "pool", secure_aggregation=True).run()
    with pytest.raises(InvalidInput, match="secure_aggregation hides"):
        await run_baselines(load_job(job.file, []), job.file, job.out, None, as_json=False)
    for site in sites:
        site.change(datasets={"pets": site.pets | {"categorical": ["a"]}})
    with pytest.raises(InvalidInput, match="names cannot be summed"):
        await job.run()
    for site in sites:
        site.change(datasets={"pets": site.pets})
    settings = sites[0].keys["secure_aggregation"]
    for changes, refusal in [
        ({"min_sites": 4}, "call for 4 sites"),
        ({"peers": {}}, "`peers` of site north lack east, south"),
    ]:
        sites[0].change(secure_aggregation=settings | changes)
        with pytest.raises(InvalidInput, match=refusal):
            await job.run()
    sites[0].change(secure_aggregation=settings | {"required": True})
    with pytest.raises(InvalidInput, match="site north takes only jobs with secure_aggregation"):
        await job.run("secure_aggregation=false")


async def test_a_site_that_requires_masks_refuses_a_plain_task_that_skips_the_survey(
    tmp_path, sites
):
    job = await SiteJob(tmp_path / "job", sites, rounds=1).run()
    pin_keys(sites)

    with pytest.raises(RunFailed, match="may only be summed under masks"):
        await job.run("rounds=2")


def test_a_learner_fits_tests_and_describes_under_masks(sites, thread_host):
    with fedq.connect(sites=[site.file for site in pin_keys(sites)]) as fed:
        data = fed.RemoteDataset("pets")
        learner = fed.RemoteLearner(
            zoo.mlp(), data, "cross_entropy", 8, secure_aggregation=True, progress=False
        )
        learner.fit(1)
        learner.fit(1, resume=True)
        losses = [float(learner.test(batch_size=size)) for size in (4, 8)]

        assert losses == pytest.approx([learner.run.history[-1]["test_loss"]] * 2)
        assert data.describe(secure_aggregation=True)["pooled"]["rows"] == 80
        with pytest.raises(InvalidInput, match="may only be summed"):
            data.describe()


async def test_a_masked_run_has_the_same_bits_through_rabbitmq(tmp_path, sites, url):
    tables = {"secure_aggregation": True, "rounds": 1, "model": {"form": "recipe"}}
    embedded = await SiteJob(tmp_path / "embedded", sites, **tables).run()

    async with serving(url, sites[0]), serving(url, sites[1]), serving(url, sites[2]):
        job = await SiteJob(tmp_path / "job", sites, **tables).run(broker=url)

    assert job.bits == embedded.bits


def test_a_site_names_no_figure_that_it_lacks():
    empty = Statistics(rows=9, rows_read=9, columns={"age": ColumnStatistics(missing=None)})
    scored = EvaluateOutcome(loss=1, accuracy=None, numbers={"rare": float("nan")})

    assert figures.of_statistics(empty, {}).keys() == {"rows_read", "column/columns/age"}
    assert figures.of_scores(scored, 9).keys() == {"loss"}


def masked_learner(fed):
    data, options = fed.RemoteDataset("pets"), {"secure_aggregation": True, "progress": False}
    return fed.RemoteLearner(zoo.mlp(), data, "cross_entropy", 8, **options)


def test_a_learner_tests_where_a_site_has_no_test_data(tmp_path, thread_host):
    sites = [Site(tmp_path, name) for name in ("north", "south", "east", "west")]
    del sites[3].pets["test"]
    with fedq.connect(sites=[site.file for site in pin_keys(sites)]) as fed:
        learner = masked_learner(fed)
        learner.fit(1)

        assert float(learner.test()) == pytest.approx(learner.run.history[-1]["test_loss"])


def test_a_round_that_has_begun_is_resumed_only_as_it_began(sites, thread_host, monkeypatch):
    async def nobody_opens(*_):
        raise RunFailed("too few sites")

    with fedq.connect(sites=[site.file for site in pin_keys(sites)]) as fed:
        learner = masked_learner(fed)
        with monkeypatch.context() as patch:
            patch.setattr(SecureSums, "_open", nobody_opens)
            with pytest.raises(RunFailed):
                learner.fit(1, lr=0.1)

        with pytest.raises(InvalidInput, match="round 1 has begun under masks"):
            learner.fit(1, lr=0.2, resume=True)
        learner.fit(1, lr=0.1, resume=True)

        assert len(learner.run.history) == 1


async def test_a_flower_client_does_not_begin_a_run_with_what_it_last_trained(
    tmp_path, sites, url, fleet
):
    make = "support.remembering_client:make"
    for site in pin_keys(sites):
        site.keys["policy"]["allow"].append(make)
        site.change()
    await fleet.start("worker", "--device=cpu", "--config", sites[0].file, FEDQ_BROKER=url).logs(
        "ready"
    )

    async with serving(url, sites[1]), serving(url, sites[2]):
        for name in ("first", "second"):
            job = SiteJob(tmp_path / name, sites)
            job.tables = {"model": {"flower": make}, "data": {"sites": [s.name for s in sites]}}
            await job.change(rounds=1, secure_aggregation=True).run(broker=url)

            assert job.weights["0"].tolist() == [1, 1]
            assert "test_loss" not in job.history[0]


async def test_a_state_that_is_only_in_a_workers_cache_is_not_trained_from(tmp_path, sites, url):
    keeping = {"optimizer": "adam", "keep_optimizer_state": True}
    job = SiteJob(tmp_path / "job", sites, secure_aggregation=True, rounds=1, train=keeping)

    async with serving(url, sites[0]), serving(url, sites[1]), serving(url, sites[2]):
        await job.run(broker=url)
        shutil.rmtree(*sites[0].state.glob("runs/*/client-*"))

        with pytest.raises(RunFailed, match="missing from its state store"):
            await job.run("rounds=2", broker=url)

"""Metrics in runs: at sites, choosing the best round, and wherever a history is shown."""

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

import fedq
from fedq_coordinator.status.digest import digest_of
from fedq_coordinator.status.history_file import read_history_file
from fedq_coordinator.status.report import write_report
from support.jobs import Job, examples
from support.privacy import NOISY
from support.sites import Site, SiteJob

MCC = "sklearn.metrics:matthews_corrcoef"
KAPPA = "torchmetrics.classification:MulticlassCohenKappa"


@torch.no_grad()
def outputs(job, x, which="last"):
    return fedq.load(job.out, which)(torch.tensor(x))


async def test_pooled_figures_are_those_of_the_joined_rows(tmp_path, with_workers):
    policy = {"allow": ["support.zoo:mlp", MCC, KAPPA, "support.own:sure_of"]}
    sites = [
        Site(tmp_path, "north", 60, lacks=0, policy=policy),
        Site(tmp_path, "south", 90, policy=policy),
    ]
    own = [
        MCC,
        {"name": KAPPA, "args": {"num_classes": 3}},
        {"name": "support.own:sure_of", "takes": "outputs"},
    ]
    job = SiteJob(
        tmp_path / "job",
        sites,
        evaluate={"metrics": ["f1", "auc", "confusion", *own], "batch_size": 7},
    )

    last = (await job.run()).history[-1]

    x, y = (np.concatenate(each) for each in zip(*(site.test for site in sites), strict=True))
    scores = outputs(job, x)
    assert last["test_f1"] == pytest.approx(sk.f1_score(y, scores.argmax(1), average="macro"))
    assert last["test_auc"] == pytest.approx(
        sk.roc_auc_score(y, scores.softmax(1), multi_class="ovr")
    )
    assert last["test_confusion"] == sk.confusion_matrix(y, scores.argmax(1)).tolist()
    assert last["test_multiclass_cohen_kappa"] == pytest.approx(
        sk.cohen_kappa_score(y, scores.argmax(1)), 1e-5
    )
    by_site = [sk.matthews_corrcoef(s.test[1], outputs(job, s.test[0]).argmax(1)) for s in sites]
    assert [last["sites"][s.name]["test_matthews_corrcoef"] for s in sites] == pytest.approx(
        by_site
    )
    sizes = [len(site.test[1]) for site in sites]
    assert last["test_matthews_corrcoef"] == pytest.approx(np.average(by_site, weights=sizes))
    assert last["sites"]["south"]["test_sure_of"] == pytest.approx(
        outputs(job, sites[1].test[0]).abs().max()
    )


@pytest.mark.parametrize(
    ("best", "choose"),
    [("validation_f1", max), ({"metric": "validation_matthews_corrcoef", "mode": "min"}, min)],
)
async def test_any_metric_picks_the_best_of_the_scored_rounds_and_stops_early(
    tmp_path, best, choose
):
    job = Job(tmp_path, rounds=60, data={"validation": "test.npz"}, checkpoints={"best": best})
    job.change(evaluate={"metrics": ["f1", MCC], "every": 2}, early_stopping={"patience": 2})

    await job.run()

    key = best if isinstance(best, str) else best["metric"]
    scored = [record for record in job.history if key in record]
    assert [record["round"] for record in scored] == list(range(2, len(job.history) + 1, 2))
    assert choose(scored, key=lambda record: record[key]) is scored[-3]
    x, y = examples(50, seed=99)
    f1 = sk.f1_score(y, outputs(job, x, "best").argmax(1), average="macro")
    assert f1 == pytest.approx(scored[-3]["validation_f1"])


def job_with_one_output(folder, labels_of, **tables):
    job = Job(folder, [30], model={"factory": "support.own:one_output"}, **tables)
    x, _ = job.clients[0]
    job.save("0.npz", x, y := labels_of(x[:, 2]))
    return job.change(data={"test": "0.npz"}), x, y


async def test_whole_numbers_that_are_no_classes_are_compared_with_values(tmp_path):
    metrics = ["mae", "sklearn.metrics:mean_absolute_error", "torchmetrics:MeanSquaredError"]
    job, x, y = job_with_one_output(
        tmp_path,
        lambda values: np.round(5 + 2 * values).astype(int),
        train={"loss": "support.own:huber"},
        evaluate={"metrics": metrics},
    )

    last = (await job.run()).history[-1]

    errors = outputs(job, x)[:, 0].numpy() - y
    for key in ("test_mae", "test_mean_absolute_error"):
        assert last[key] == pytest.approx(np.abs(errors).mean())
    assert last["test_mean_squared_error"] == pytest.approx(np.square(errors).mean())


@pytest.mark.parametrize("step", ["logit_scores", "probability_scores"])
async def test_an_evaluation_step_may_give_logits_or_probabilities(tmp_path, step):
    job, x, y = job_with_one_output(
        tmp_path,
        lambda values: np.float32(values > 0),
        train={"step": "support.own:binary_step"},
        evaluate={"step": f"support.own:{step}", "metrics": ["f1", MCC]},
    )

    last = (await job.run()).history[-1]

    predicted = outputs(job, x)[:, 0] > 0
    assert 0 < predicted.sum() < len(y)
    assert last["test_f1"] == pytest.approx(sk.f1_score(y, predicted))
    assert last["test_matthews_corrcoef"] == pytest.approx(sk.matthews_corrcoef(y, predicted))


async def test_a_site_with_no_label_that_counts_is_left_out_of_the_pooled_loss(
    tmp_path, with_workers
):
    north, south = sites = [Site(tmp_path, name) for name in ("north", "south")]
    for site in sites:
        x, y = site.test
        np.savez(site.folder / "train.npz", x=x, y=y)
        np.savez(site.folder / "test.npz", x=x, y=y if site is north else np.full_like(y, 255))
        site.change(datasets={"pets": {"train": "train.npz", "test": "test.npz"}})
    loss = {"name": "cross_entropy", "ignore_index": 255}
    job = SiteJob(tmp_path / "job", sites, train={"loss": loss})

    last = (await job.run()).history[-1]

    x, y = north.test
    assert last["test_loss"] == pytest.approx(
        sk.log_loss(y, outputs(job, x).double().softmax(1)), 1e-5
    )
    assert "test_loss" not in last["sites"].get(south.name, {})


async def test_a_function_can_be_listed_twice_under_labels(tmp_path):
    kinds = ("macro", "weighted")
    listed = [
        {"name": "sklearn.metrics:f1_score", "args": {"average": kind}, "label": kind}
        for kind in kinds
    ]
    job = Job(tmp_path, rounds=1, data={"test": "test.npz"}, evaluate={"metrics": listed})

    last = (await job.run()).history[-1]

    x, y = examples(50, seed=99)
    for kind in kinds:
        expected = sk.f1_score(y, outputs(job, x).argmax(1), average=kind)
        assert last[f"test_{kind}"] == pytest.approx(expected)


async def test_metrics_reach_the_terminal_and_the_report(tmp_path, capsys):
    job = Job(
        tmp_path, rounds=3, data={"test": "test.npz"}, train={"step": "support.own:plain_step"}
    )
    await job.change(evaluate={"metrics": ["auc", "confusion"], "every": 2}).run()
    last, printed = job.history[-1], " ".join(capsys.readouterr().out.split())

    page = write_report([job.out])

    assert f"test auc {last['test_auc']:.4g}" in printed
    assert f"test confusion {last['test_confusion']}" in printed
    for key in ("test_auc", "train_confidence"):
        assert f'data-latest="{key}">{last[key]:.4g}<' in page.read_text()
    assert 'data-matrix="test_confusion"' in page.read_text()
    charts = digest_of(read_history_file(job.out / "history.jsonl")).charts
    (auc,) = (chart for chart in charts if chart.title == "auc")
    assert auc.lines[0].path.count("M") == 1


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"evaluate": {"metrics": ["f11"]}}, "did you mean 'f1'"),
        ({"evaluate": {"metrics": ["rmse"]}}, "rmse is for a model that predicts values"),
        ({"evaluate": {"metrics": ["support.own:no_number"]}}, "a str as 'no_number'"),
        ({"evaluate": {"metrics": ["support.own:failing_metric"]}}, 'return {}["no such key"]'),
        ({"evaluate": {"metrics": ["torchmetrics:SpearmanCorrCoef"]}}, "'preds' is not summed"),
        ({"checkpoints": {"best": "test_auc"}}, "list auc in evaluate.metrics"),
        ({"checkpoints": {"best": "test_mine"}}, "say which way is better"),
        ({"evaluate": {"metrics": ["f1"]}, "privacy": NOISY}, "remove evaluate.metrics"),
    ],
)
async def test_what_cannot_be_scored_is_named(tmp_path, failure, tables, message):
    assert message in await failure(Job(tmp_path, data={"test": "test.npz"}, **tables))


async def test_metrics_need_something_to_score(tmp_path, failure):
    assert "needs test or validation data" in await failure(
        Job(tmp_path, evaluate={"metrics": ["f1"]})
    )

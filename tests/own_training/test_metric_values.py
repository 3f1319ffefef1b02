"""Each metric, merged over holders, against scikit-learn on the joined rows."""

from functools import partial

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

from fedq_common.errors import InvalidInput
from fedq_common.metrics import value_of
from fedq_common.metrics.tally import Tally
from fedq_common.training.losses import Predictions
from fedq_protos.model_spec import MetricSpec


def merged(name, scores, labels, kind, holders=3, **options):
    """The first holder has the lowest labels, and so often only one class."""
    order = labels.reshape(len(labels), -1)[:, 0].argsort(stable=True)
    statistics = []
    for rows in order.tensor_split(holders):
        tally = Tally([MetricSpec(key=name)], **options)
        for batch in rows.split(max(7, len(rows) // 5)):
            tally.add(Predictions(scores[batch], labels[batch], kind))
        statistics.append(tally.result()[1])
    return value_of(name, statistics)


def classified(rows, classes, scale=1.0):
    labels = torch.randint(classes, (rows,))
    return scale * (torch.randn(rows, classes) + torch.eye(classes)[labels]), labels


COUNTED = {
    "precision": sk.precision_score,
    "recall": sk.recall_score,
    "f1": sk.f1_score,
    "dice": sk.f1_score,
    "iou": sk.jaccard_score,
}


@pytest.mark.parametrize("name", COUNTED)
def test_counted_metrics_of_every_kind_of_classifier(name):
    oracle = partial(COUNTED[name], zero_division=0)
    five, labels = classified(90, 5)
    five[:, 4], labels = -9, labels % 3  # Class 3 is only predicted, and class 4 never occurs.
    two, yes = classified(90, 2)
    several = (torch.rand(90, 4) > 0.6).float()
    logits = torch.randn(90, 4) + several
    pixels, masks = torch.randn(9, 3, 4, 4), torch.randint(3, (9, 4, 4))
    masks[:, 0] = -100
    counts = masks != -100

    for found, expected in [
        (merged(name, five, labels, "classes"), oracle(labels, five.argmax(1), average="macro")),
        (merged(name, two, yes, None), oracle(yes, two.argmax(1))),
        (merged(name, two[:, :1], yes.float(), "binary"), oracle(yes, two[:, 0] > 0)),
        (
            merged(name, two[:, 0].sigmoid(), yes, None, are_probabilities=True),
            oracle(yes, two[:, 0] > 0),
        ),
        (merged(name, logits, several, "binary"), oracle(several, logits > 0, average="macro")),
        (
            merged(name, pixels, masks, "classes"),
            oracle(masks[counts], pixels.argmax(1)[counts], average="macro"),
        ),
    ]:
        assert found == pytest.approx(expected, abs=1e-12)


def test_balanced_accuracy_confusion_and_perplexity():
    scores, labels = classified(100, 4)
    chosen, value = scores.argmax(1), partial(merged, scores=scores, labels=labels, kind="classes")

    assert value("balanced_accuracy") == pytest.approx(sk.balanced_accuracy_score(labels, chosen))
    assert value("confusion") == sk.confusion_matrix(labels, chosen).tolist()
    assert value("perplexity") == pytest.approx(
        np.exp(sk.log_loss(labels, scores.double().softmax(1)))
    )


@pytest.mark.parametrize("rows", [12, 200_000])
@pytest.mark.parametrize(
    "distort",
    [lambda z: z, lambda z: 30 + 10 * z, lambda z: 0.3 + z / 1000, torch.round],
    ids=["plain", "saturated", "nearly alike", "ties"],
)
def test_areas_under_curves(rows, distort):
    labels = (torch.arange(rows) % 4 == 0).float()
    logits = distort(torch.randn(rows) + labels)

    auc, precision = (
        merged(name, logits, labels, "binary") for name in ("auc", "average_precision")
    )

    assert auc == pytest.approx(sk.roc_auc_score(labels, logits), abs=1e-4)
    assert precision == pytest.approx(sk.average_precision_score(labels, logits), abs=1e-3)


def test_areas_of_several_classes_are_of_each_against_the_rest():
    scores, labels = classified(3000, 4, scale=3)
    shares = scores.double().softmax(1)

    auc, precision = (
        merged(name, scores, labels, "classes") for name in ("auc", "average_precision")
    )

    assert auc == pytest.approx(sk.roc_auc_score(labels, shares, multi_class="ovr"), abs=1e-5)
    assert precision == pytest.approx(sk.average_precision_score(labels, shares), abs=1e-5)


@pytest.mark.parametrize("shape", [(50,), (50, 1), (50, 3)])
def test_errors_also_of_large_values_with_a_small_spread(shape):
    labels = 1e9 + torch.randn(shape, dtype=torch.float64)
    values = labels + torch.randn(shape) / 2
    oracles = {"mae": sk.mean_absolute_error, "rmse": sk.root_mean_squared_error, "r2": sk.r2_score}

    for name, oracle in oracles.items():
        assert merged(name, values, labels, "values") == pytest.approx(oracle(labels, values), 1e-6)


def test_concordance_against_every_pair():
    events, times = torch.rand(2500) < 0.6, torch.randint(60, (2500,))
    risks = (torch.randn(2500) - times / 30).round(decimals=1)
    outlasts = (times[None] > times[:, None]) | ((times[None] == times[:, None]) & ~events[None])
    compared = events[:, None] & outlasts
    expected = ((risks[:, None] - risks[None]).sign()[compared].double().mean() + 1) / 2

    found = merged("c_index", risks, torch.stack([events, times], 1).double(), "values", holders=1)

    assert found == pytest.approx(expected.item(), abs=1e-12)


def test_what_is_not_defined_has_no_value():
    scores, labels = classified(20, 2)

    assert merged("auc", scores, labels * 0, "classes") is None
    assert merged("f1", scores * torch.nan, labels, "classes") is None


@pytest.mark.parametrize(
    ("name", "width", "kind", "message"),
    [
        ("mae", 3, "classes", "mae is for a model that predicts values"),
        ("f1", 1, "values", "f1 is for a classifier"),
        ("c_index", 3, "classes", "c_index needs one risk"),
        ("auc", 300, "classes", "auc takes at most 256 classes"),
    ],
)
def test_a_metric_that_does_not_suit_is_refused(name, width, kind, message):
    with pytest.raises(InvalidInput, match=message):
        merged(name, torch.randn(9, width), torch.zeros(9).long(), kind)

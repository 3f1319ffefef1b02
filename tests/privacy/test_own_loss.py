"""DP-SGD descends the user's loss on the user's model, or is refused at no cost."""

import numpy as np
import pytest

from fedq_common.errors import InvalidInput
from support.jobs import Job
from support.privacy import NOISY
from support.sites import CLASSES, Site, SiteJob

pytestmark = pytest.mark.usefixtures("with_workers")


def private_job(tmp_path, model, loss="cross_entropy"):
    site = Site(tmp_path, "north")
    site.pets |= {"classes": CLASSES, "privacy_limit": 50.0}
    del site.pets["test"]
    site.keys["policy"] = {"allow": [f"support.faulty:{model}", *[loss] * (":" in loss)]}
    job = SiteJob(tmp_path / "job", [site.change()], privacy=NOISY, train={"loss": loss})
    return site, job.change(model={"factory": f"support.faulty:{model}", "args": {}})


@pytest.mark.parametrize(
    ("model", "loss", "words"),
    [
        ("Base", "support.faulty:per_class", "not the mean of its records' own"),
        ("many_classes", "support.faulty:last_class_weighted", "not the mean of its records' own"),
        ("Balancing", "support.faulty:with_penalty", "computed over the whole batch"),
        ("Centring", "cross_entropy", "depends on the other records of the batch"),
        ("Remembering", "cross_entropy", "keeps something of each batch in hidden"),
        ("Paired", "cross_entropy", "runs each record alone, as a batch of one"),
    ],
)
async def test_a_refusal_costs_a_site_nothing(tmp_path, model, loss, words):
    site, job = private_job(tmp_path, model, loss)

    with pytest.raises(InvalidInput, match=words):
        await job.run()

    assert not list(site.state.glob("privacy/ledgers/*/*"))
    assert not job.out.exists()


async def test_a_shared_layer_trains_at_a_site(tmp_path):
    _, job = private_job(tmp_path, "shared_layer")

    await job.run()

    assert job.weights["0.weight"].equal(job.weights["2.weight"])
    assert job.history[-1]["epsilon"] > 0


@pytest.mark.filterwarnings("error:with privacy")
@pytest.mark.parametrize(
    ("model", "loss"),
    [("Routed", "cross_entropy"), ("many_classes", "support.faulty:weighted_by_record")],
)
async def test_what_only_seems_to_mix_records_trains(tmp_path, model, loss):
    _, job = private_job(tmp_path, model, loss)

    await job.run()

    assert job.history[-1]["epsilon"] > 0


async def test_weights_over_a_records_own_labels_train_with_a_warning(tmp_path):
    job = Job(tmp_path, [16], privacy=NOISY, train={"loss": "support.faulty:per_class"})
    x, y = job.clients[0]
    job.change(model={"factory": "support.faulty:per_position"})
    job.save("0.npz", x, np.stack([y, y[::-1]], 1))

    with pytest.warns(UserWarning, match="that of each record and not of the batch"):
        await job.run()

    assert job.history[-1]["epsilon"] > 0

"""Every kind of task states its facts, and one that forgets a fact gets nothing out of a site."""

from typing import Literal, get_args

import pytest

from fedq_protos import model_spec, tasks
from fedq_protos.canonical import canonical_json
from fedq_protos.data import Layout, ReadOptions
from fedq_protos.forms import RecipeForm
from fedq_protos.names import Blob, Code
from fedq_protos.privacy import ScoreNoise, StepNoise
from fedq_protos.reports import EvaluateOutcome, Failed, Outcome, PredictOutcome, Upload
from fedq_protos.shards import AtSite, Shard
from fedq_protos.site import SiteDataset
from fedq_worker.site.egress import keep_at_site
from fedq_worker.trainer import flower
from fedq_worker.trainer.executor import ABILITIES, HANDLERS
from fedq_worker.trainer.privacy.limits import task_objection

BLOB = Blob(sha256="0" * 64, size=1)
SOURCE = AtSite(
    site="a", dataset="b", split="train", part=0, reading=ReadOptions(), layout=Layout()
)
SHARD = Shard(source=SOURCE, rows=9)
LIMITED = SiteDataset(train="train.csv", privacy_limit=1.0)
CLIENT = tasks.Assignment(
    client="a", position=0, shard=SHARD, batch_size=3, first_step=0, steps=2, state=None
)
NAMED = {"strategy": tasks.Named(name="fed_avg_w"), "optimizer": tasks.Named(name="sgd")}
WORK = [
    tasks.Train(clients=[CLIENT], **NAMED, lr=1, shuffle=True, keep_optimizer_state=False),
    tasks.Evaluate(shard=SHARD, batch_size=3),
    tasks.Predict(shard=SHARD, batch_size=3),
    tasks.CountLabels(shard=SHARD, batch_size=3),
    tasks.Initialize(shard=SHARD, batch_size=3),
]


class Summarise(tasks.Predict):
    """A later kind, of which the site's code has not been told."""

    kind: Literal["summarise"] = "summarise"


def task_of(work):
    form = RecipeForm(factory=Code(name="model:build"), args={})
    inputs = model_spec.InputSpec(inputs={"x": "float32"}, floats="float32")
    model = model_spec.ModelSpec(form=form, frozen=None, loss="l2", casting=inputs)
    header = {"id": "a", "inbox": "a", "run": "a", "round": 1, "stall_timeout": 1}
    task = tasks.Task(**header, seed=0, threads=1, blueprint=model, weights=BLOB, work=WORK[0])
    return task.model_copy(update={"work": work})


def members_of(union):
    return get_args(get_args(union)[0])


def test_every_kind_is_in_every_table():
    outcomes = {each.model_fields["kind"].default for each in members_of(Outcome)}

    assert [type(work) for work in WORK] == list(members_of(tasks.Work))
    assert {work.kind for work in WORK} == (HANDLERS | flower.HANDLERS).keys() <= ABILITIES
    for work in WORK:
        assert work.outcome_kind in outcomes
        assert work.may_leave_site <= work.upload_limits(task_of(work)).keys()
        assert f'"kind":"{work.kind}"' in canonical_json(task_of(work))


def test_a_kind_cannot_leave_a_fact_unstated():
    with pytest.raises(TypeError, match=r"abstract.*releases"):
        type("Careless", (tasks._Work,), {})()


@pytest.mark.parametrize(
    "work", [*WORK, Summarise(shard=SHARD, batch_size=3)], ids=lambda w: w.kind
)
def test_without_noise_no_kind_may_read_limited_records(work):
    assert task_objection(task_of(work), SOURCE, LIMITED)


def test_what_is_noised_is_charged():
    noises = StepNoise(noise=2, max_grad_norm=1, loss_noise=5), ScoreNoise(noise=3, accuracy=True)
    train, evaluate = (
        w.model_copy(update={"privacy": n}) for w, n in zip(WORK, noises, strict=False)
    )

    assert [(r.noise, r.batch_size, r.steps) for r in train.releases()] == [(2, 3, 2), (5, None, 1)]
    assert [(r.noise, r.batch_size, r.steps) for r in evaluate.releases()] == [(3, None, 2)]
    assert not any(task_objection(task_of(each), SOURCE, LIMITED) for each in (train, evaluate))


@pytest.mark.parametrize(
    "outcome",
    [
        PredictOutcome(rows=9, outputs=Upload(id="predictions", blob=BLOB)),
        EvaluateOutcome(loss=1, accuracy=None),
    ],
    ids=["an upload that was not stored", "another kind's outcome"],
)
async def test_nothing_leaves_a_site_unless_its_kind_says_so(tmp_path, outcome):
    sent = await keep_at_site(None, task_of(WORK[2]), outcome, tmp_path)

    assert sent == Failed(reason="a task of the kind predict made what may not leave the site")

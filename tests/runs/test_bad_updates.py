"""A bad result never reaches the model, and the record says whose it was and why."""

import pytest
import torch
from safetensors.torch import save

from fedq_common.errors import RunFailed
from support.jobs import Job, PuppetJob
from support.stand_in import run_against


def three_equals(folder, **round_settings):
    settings = {"clients_per_task": 1} | round_settings
    return Job(folder, [4, 4, 4], "Masked", rounds=1, round=settings)


def update(value):
    mask = torch.tensor([0, -torch.inf])
    return {"weight": torch.full([3, 6], value), "bias": torch.full([3], value), "mask": mask}


def with_client_1(misbehave):
    """Clients 0 and 2 return 1 and 3."""

    async def play(turn):
        if turn.client == "1":
            await misbehave(turn)
        else:
            await turn.answer(update(int(turn.client) + 1.0))

    return play


def answers(outcome=None, **changes):
    tensors = {name: t for name, t in (update(100.0) | changes).items() if t is not None}
    return lambda turn: turn.answer(tensors, **outcome or {})


def uploads(content):
    async def misbehave(turn):
        await turn.finish(await turn.upload(content))

    return misbehave


async def stays_silent(turn):
    pass


def assert_only_client_1_is_left_out(job, tensor, words):
    (record,) = job.history
    (left_out,) = record["left_out"]
    assert (left_out["client"], left_out["tensor"]) == ("1", tensor)
    assert [word for word in words if word not in left_out["reason"]] == [], left_out
    assert (record["clients"], record["examples"], record["train_loss"]) == (["0", "2"], 8, 1)
    torch.testing.assert_close(job.weights, update(2.0), rtol=0, atol=0)


BAD = {
    "missing name": (answers(bias=None), "bias", ["missing"]),
    "extra name": (answers(stray=torch.ones(1)), "stray", ["not in the model"]),
    "shape that broadcasts": (answers(weight=torch.ones(1, 6)), "weight", ["(1, 6)", "(3, 6)"]),
    "transposed": (answers(weight=torch.ones(6, 3)), "weight", ["(6, 3)", "(3, 6)"]),
    "dtype": (answers(bias=torch.ones(3).half()), "bias", ["float16", "float32"]),
    "NaN": (answers(bias=torch.tensor([1, 1, torch.nan])), "bias", ["NaN"]),
    "infinity": (answers(bias=torch.tensor([1, -torch.inf, 1])), "bias", ["infinity"]),
    "NaN in a mask": (answers(mask=torch.tensor([torch.nan, -torch.inf])), "mask", ["NaN"]),
    "overflows when weighted": (answers(bias=torch.full([3], 3e38)), "bias", ["too large"]),
    "size": (uploads(save(update(1.0), {"padding": "x" * 50_000})), None, ["bytes"]),
    "cut short": (uploads(save(update(1.0))[:-4]), None, ["unreadable"]),
    "no update": (lambda turn: turn.finish(None), None, ["no update"]),
    "example count": (answers({"examples": 4000}), None, ["4000 examples"]),
    "NaN loss": (answers({"loss": torch.nan}), None, ["loss", "NaN"]),
}


@pytest.mark.parametrize(("misbehave", "tensor", "words"), BAD.values(), ids=list(BAD))
async def test_a_bad_update_is_left_out_by_name(tmp_path, misbehave, tensor, words):
    job = await run_against(three_equals(tmp_path, min_clients=2), with_client_1(misbehave))

    assert_only_client_1_is_left_out(job, tensor, words)


async def test_by_default_one_bad_update_fails_the_run_which_can_be_resumed(tmp_path):
    job = three_equals(tmp_path)

    with pytest.raises(RunFailed, match=r"(?s)min_clients.*client 1.*'bias'.*NaN"):
        await run_against(job, with_client_1(BAD["NaN"][0]))
    assert job.history == []
    assert not (job.out / "model.safetensors").exists()

    await run_against(job, with_client_1(lambda turn: turn.answer(update(8.0))))
    assert job.weights["bias"].tolist() == [4, 4, 4]


async def test_the_deadline_closes_a_round_without_a_client_that_never_answers(tmp_path):
    job = three_equals(tmp_path, min_clients=2, deadline=3)

    await run_against(job, with_client_1(stays_silent))

    assert_only_client_1_is_left_out(job, None, ["deadline"])


async def test_too_few_results_by_the_deadline_fail_the_run(tmp_path):
    job = three_equals(tmp_path, deadline=0.5)

    with pytest.raises(RunFailed, match=r"client 1.*deadline"):
        await run_against(job, with_client_1(stays_silent))

    assert job.history == []


async def test_a_round_that_cannot_reach_its_minimum_fails_without_waiting(tmp_path):
    async def play(turn):
        if turn.client != "0":
            await answers(bias=None)(turn)

    with pytest.raises(RunFailed, match=r"(?s)(?=.*client 1: )(?=.*client 2: )"):
        await run_against(three_equals(tmp_path, min_clients=2), play)


@pytest.mark.parametrize(
    ("order", "error"),
    [
        ("raise", "ValueError: client 1 has a bad day"),
        ("out-of-memory", "OutOfMemoryError: CUDA out of memory"),
    ],
)
async def test_an_exception_comes_back_with_the_users_traceback(tmp_path, order, error):
    job = PuppetJob(tmp_path)
    job.tell(1, order)

    with pytest.raises(RunFailed, match=r"(?s)client 1.*Traceback.*zoo\.py.*in obey") as failure:
        await job.run()

    assert error in str(failure.value)
    job.tell(1, "")
    assert (await job.run()).bits == await job.unbroken()


@pytest.mark.parametrize(
    ("order", "cause"), [("raise", "bad day"), ("out-of-memory", "out of memory"), ("nan", "NaN")]
)
async def test_a_failing_client_spoils_neither_its_group_nor_its_worker(tmp_path, order, cause):
    jobs = [
        PuppetJob(tmp_path / str(size), round={"min_clients": 2, "clients_per_task": size})
        for size in (1, 4)
    ]
    for job in jobs:
        job.tell(1, order)
        await job.run()

        assert [record["clients"] for record in job.history] == [["0", "2"]] * 2
        for record in job.history:
            (left_out,) = record["left_out"]
            assert left_out["client"] == "1"
            assert cause in left_out["reason"]
    assert jobs[0].bits[0] == jobs[1].bits[0]


async def test_a_client_that_was_left_out_keeps_its_place_in_its_data(tmp_path):
    train = {"steps": 1, "shuffle": False}
    job = PuppetJob(tmp_path, rounds=3, train=train, round={"min_clients": 2})
    job.tell(1, "nan", once=True)

    await job.run()

    assert [rows[0] for _, rows in job.steps(1)] == [0, 0, 8]
    assert ["left_out" in record for record in job.history] == [True, False, False]

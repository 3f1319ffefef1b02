import asyncio

import pytest
import torch

from fedq_common.errors import RunFailed
from support.jobs import Job, PuppetJob
from support.processes import until
from support.stand_in import run_against


def buffered(size, **more):
    return {"name": "fed_buff", "buffer_size": size, **more}


async def test_the_model_moves_on_without_the_slowest_whose_staleness_is_recorded(
    tmp_path, url, fleet
):
    job = PuppetJob(tmp_path, [8] * 4, rounds=40, strategy=buffered(2), data={"test": "test.npz"})
    job.change(train={"optimizer": "adam", "keep_optimizer_state": True})
    job.tell(3, "wait", once=True)
    await fleet.workers(url, 2)
    running = asyncio.create_task(job.run(broker=url))
    await until(lambda: len(job.history) >= 5)

    job.release()
    await running

    first = next(record for record in job.history if "3" in record["clients"])
    assert first["staleness"]["3"] == first["round"] - 1 >= 5
    assert all(len(set(record["clients"])) == 2 for record in job.history)
    for client in range(4):  # One task at a time: at most the last was trained and not counted.
        counted = sum(str(client) in record["clients"] for record in job.history)
        assert len(job.steps(client)) - counted in (0, 1)


async def test_a_stale_update_is_discounted_by_the_root_of_its_age(tmp_path):
    job = Job(tmp_path, [1, 1, 2], "Scalar", rounds=4, train={"loss": "l2"}, strategy=buffered(2))
    held = []

    async def play(turn):
        if turn.client == "2":
            held.append(turn)
        elif turn.task.round < 4:
            await turn.answer({"weight": torch.ones(1)})
        elif turn.client == "0":
            await turn.answer({"weight": torch.ones(1)})
            await held[0].answer({"weight": torch.tensor([8.0])})

    await run_against(job, play)

    assert job.history[3]["staleness"] == {"0": 0, "2": 3}
    assert job.weights["weight"].item() == pytest.approx(3 + (1 * 1 + 2 * 8 / 4**0.5) / 3)


async def test_a_deadline_flushes_a_buffer_that_is_not_full(tmp_path):
    job = Job(tmp_path, [1, 1], "Scalar", train={"loss": "l2"}, strategy=buffered(2, server_lr=0.5))

    async def play(turn):
        if turn.client == "0":
            await turn.answer({"weight": torch.ones(1)})

    await run_against(job.change(round={"deadline": 2, "min_clients": 1}), play)

    assert job.weights["weight"].item() == 1
    assert [record["left_out"][0]["client"] for record in job.history] == ["1", "1"]


async def test_failing_clients_end_the_run_and_it_resumes(tmp_path):
    job = await PuppetJob(tmp_path, strategy=buffered(2)).run()
    for client in range(3):
        job.tell(client, "raise")

    with pytest.raises(RunFailed, match=r"(?s)round 3 failed.*has a bad day"):
        await job.run("rounds=5")

    for client in range(3):
        job.tell(client, "")
    await job.run("rounds=5")
    assert [record["round"] for record in job.history] == [1, 2, 3, 4, 5]
    assert not list((job.out / "state" / "spool").iterdir())


async def test_clients_that_always_fail_do_not_fill_the_buffer(tmp_path):
    job = Job(tmp_path, [1] * 5, "Scalar", rounds=8, train={"loss": "l2"}, strategy=buffered(1))

    async def play(turn):
        await turn.answer({"weight": torch.tensor([torch.nan if turn.client < "2" else 0.0])})

    await run_against(job.change(round={"min_clients": 1}), play)

    assert all(record["clients"] in (["2"], ["3"], ["4"]) for record in job.history)
    left_out = {each["client"] for record in job.history for each in record.get("left_out", [])}
    assert left_out == {"0", "1"}


async def test_a_stale_result_in_the_spool_is_counted_once_after_a_restart(tmp_path):
    job = Job(tmp_path, [1, 1, 1], "Scalar", rounds=3, train={"loss": "l2"}, strategy=buffered(2))
    spool, slow = job.out / "state" / "spool", []

    async def stop_in_round_3(turn):
        if turn.client == "2":
            slow.append(turn)
        elif turn.task.round < 3:
            await turn.answer({"weight": torch.ones(1)})
        else:
            await slow[0].answer({"weight": torch.tensor([8.0])})
            await until(lambda: list(spool.glob("train-1-*.result")))
            raise RunFailed("stopped")

    async def only_client_0(turn):
        if turn.client == "0":
            await turn.answer({"weight": torch.ones(1)})

    with pytest.raises(RunFailed):
        await run_against(job, stop_in_round_3)
    await run_against(job, only_client_0)

    assert job.history[2]["staleness"] == {"0": 0, "2": 2}
    assert job.weights["weight"].item() == pytest.approx(2 + (1 + 8 / 3**0.5) / 2)

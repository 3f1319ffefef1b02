"""A round under duplicates, reordering and loss."""

import asyncio

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from safetensors.torch import save

from fedq_common.transport.interface import QueueStats
from fedq_coordinator.aggregation.left_out import LeftOut
from fedq_coordinator.dispatch import broker_session
from fedq_coordinator.dispatch.leases import TaskLeases, Timeouts
from fedq_coordinator.rounds.quorum import Quorum
from support.jobs import Job
from support.stand_in import Turn, run_against

CLIENTS = list("abcd")
clients, workers = st.sampled_from(CLIENTS), st.sampled_from(["w1", "w2", "w3"])
events = st.lists(st.tuples(st.sampled_from(["accept", "reject"]), clients), max_size=12)


@given(events, st.integers(1, 4))
def test_a_tally_takes_each_clients_first_word_and_always_ends(events, minimum):
    quorum, first_word, counted = Quorum(CLIENTS, minimum), {}, []
    for word, client in events:
        first_word.setdefault(client, word)
        if word == "reject":
            quorum.reject(client, LeftOut("bad"))
        elif quorum.accept({client: 10}):
            counted.append(client)
    quorum.expire(deadline=5)

    good = [client for client, word in first_word.items() if word == "accept"]
    assert quorum.is_decided
    assert (quorum.failure() is None) == (len(good) >= minimum)
    assert not quorum.accept({"a": 10})
    if len(good) >= minimum:
        assert counted == good
        assert sorted([*counted, *quorum.left_out]) == CLIENTS


class LeasesMachine(RuleBasedStateMachine):
    """Whatever is said or lost, an open task is never forgotten and a closed one never revives."""

    def __init__(self):
        super().__init__()
        self.leases, self.open, self.now = TaskLeases(Timeouts()), set(), 0.0

    @rule(task=clients)
    def add(self, task):
        if task not in self.open:
            self.open.add(task)
            self.leases.add(task)

    @rule(task=clients)
    def close(self, task):
        self.open.discard(task)
        self.leases.remove(task)

    @rule(count=st.integers(0, 3))
    def send(self, count):
        sent = self.leases.to_send(count, self.now)
        assert set(sent) <= self.open
        assert self.leases.to_send(count, self.now) == []

    @rule(task=clients, worker=workers, redelivered=st.booleans())
    def claim(self, task, worker, redelivered):
        granted = self.leases.claim(task, worker, self.now, redelivered=redelivered)
        assert task in self.open if granted else not (redelivered and task in self.open)

    @rule(task=clients, worker=workers)
    def heartbeat(self, task, worker):
        assert self.leases.hear(task, worker, self.now) == (task in self.open)

    @rule(task=clients, worker=workers)
    def hand_back(self, task, worker):
        self.leases.hand_back(task, worker, self.now)

    @rule(seconds=st.floats(0, 30), queued=st.integers(0, 1), unread=st.integers(0, 1))
    def time_passes(self, seconds, queued, unread):
        self.now += seconds
        assert self.leases.review(QueueStats(1, queued, unread), self.now).keys() <= self.open

    @rule()
    def broker_is_lost(self):
        self.leases.start_over(self.now)

    @invariant()
    def holds_exactly_the_open_tasks(self):
        assert {task for task in CLIENTS if task in self.leases} == self.open

    def teardown(self):
        for later in (0, 11):
            self.leases.review(QueueStats(2, 0, 0), self.now + later)
        assert sorted(self.leases.to_send(2, self.now + 11)) == sorted(self.open)


TestLeases = LeasesMachine.TestCase


def test_the_queue_holds_two_tasks_for_each_worker_and_at_least_one():
    leases = TaskLeases(Timeouts())
    for task in "abcdefg":
        leases.add(task)

    assert [leases.to_send(count, 0) for count in (0, 0, 2)] == [["a"], [], ["b", "c", "d"]]


@pytest.mark.parametrize(("held", "lost"), [("a", []), ("b", ["a"])])
def test_a_task_may_wait_for_ever_behind_an_earlier_one_but_not_a_later(held, lost):
    leases = TaskLeases(Timeouts())
    for task in "ab":
        leases.add(task)
    leases.to_send(1, now=0)
    leases.hear(held, "w1", now=3600)

    assert list(leases.review(QueueStats(workers=1, queued=1, unread=0), now=3600)) == lost


def test_a_task_behind_a_long_queue_is_not_taken_for_lost_and_its_clock_has_not_started():
    leases = TaskLeases(Timeouts())
    leases.add("a")
    leases.to_send(1, now=0)

    assert leases.review(QueueStats(workers=1, queued=1, unread=0), now=50) == {}
    assert leases.claim("a", "w1", now=55, redelivered=False)
    assert not leases.claim("a", "w2", now=56, redelivered=False)
    assert leases.review(QueueStats(workers=1, queued=0, unread=0), now=64) == {}
    assert leases.review(QueueStats(workers=1, queued=0, unread=3), now=66) == {}
    assert leases.review(QueueStats(workers=1, queued=0, unread=0), now=66) == {
        "a": "worker w1 fell silent"
    }


def test_a_task_that_has_only_just_left_the_queue_is_not_lost_however_rare_the_census():
    leases = TaskLeases(Timeouts())
    leases.add("a")
    leases.to_send(1, now=0)

    verdicts = [
        leases.review(QueueStats(1, queued, 0), now) for now, queued in {1: 1, 20: 0, 26: 0}.items()
    ]

    assert verdicts == [{}, {}, {"a": "it left the queue, but no worker started it"}]


def test_workers_that_hand_a_task_back_do_not_count_against_it():
    leases = TaskLeases(Timeouts())
    leases.add("a")
    for number in range(10):
        leases.claim("a", f"w{number}", 0, redelivered=True)
        if number != 3:
            leases.hand_back("a", f"w{number}", 0)

    assert leases.workers_lost_on("a") == 1


class Recorder(list):
    async def send(self, inbox, body):
        self.append((inbox, body))


# What becomes of each result in turn. Once the list runs out, the network behaves.
mishaps = st.lists(
    st.sampled_from(["fine", "lost", "twice", "late", "chunk lost", "out of order", "replayed"]),
    max_size=10,
).filter(lambda fates: fates.count("chunk lost") + fates.count("out of order") < 3)


@settings(max_examples=25)
@given(mishaps)
def test_a_whole_run_ends_the_same_under_duplicates_reordering_and_loss(tmp_path_factory, fates):
    job = Job(tmp_path_factory.mktemp("job"), [1, 2, 5], "Scalar", train={"loss": "l2"})
    fates, delayed, everything = iter(fates), [], []

    async def play(turn):
        recorded = Turn(job, Recorder(), turn.task)
        # From the task alone: a task delivered late may name weights that are gone.
        value = torch.tensor([8.0 * turn.task.round * int(turn.client)])
        await recorded.finish(await recorded.upload(save({"weight": value})))
        chunk, result = messages = recorded.link
        everything.extend(messages)
        fate = next(fates, "fine")
        now = {
            "fine": messages,
            "twice": [chunk, chunk, result, chunk, result],
            "chunk lost": [result],
            "out of order": [result, chunk],
            "replayed": everything,
        }.get(fate, [])
        for message in [*now, *delayed]:
            await turn.link.send(*message)
        delayed[:] = messages if fate == "late" else []

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(broker_session, "COUNT_SECONDS", 0.01)
        asyncio.run(run_against(job, play, Timeouts(silence=0.05, claim=0.05)))

    assert job.weights["weight"].item() == (2 * 16 + 5 * 32) / 8
    assert [(r["round"], r["clients"], r["examples"]) for r in job.history] == [
        (number, ["0", "1", "2"], 8) for number in (1, 2)
    ]


def test_a_worker_keeps_its_task_after_an_outage_in_which_another_claimed_it():
    leases = TaskLeases(Timeouts())
    leases.add("task")
    leases.claim("task", "first", 0, redelivered=False)
    assert leases.review(QueueStats(queued=0, workers=0, unread=0), 600)

    leases.claim("task", "second", 601, redelivered=True)
    for worker, now in (("first", 601.1), ("second", 602.5), ("first", 602.6)):
        leases.hear("task", worker, now)

    assert not leases.dismiss_if_outranked("task", "first")
    assert leases.dismiss_if_outranked("task", "second")

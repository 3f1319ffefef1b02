import json

import pytest

from fedq._api.bars import notice
from fedq._api.tables import print_status
from fedq_coordinator.monitoring.status_source import last_scored
from fedq_coordinator.state.outputs import HISTORY, read_last_records
from fedq_protos.service import RunInfo, RunStatus


@pytest.mark.parametrize("padding", [0, 5000])
@pytest.mark.parametrize("rounds", [0, 1, 2, 3, 400])
def test_the_last_records_are_read_whole_despite_a_torn_line(tmp_path, rounds, padding):
    history = [{"round": number, "padding": "x" * padding} for number in range(rounds)]
    (tmp_path / HISTORY).write_text("".join(json.dumps(each) + "\n" for each in history) + '{"ro')

    assert read_last_records(tmp_path, 2) == history[-2:]


def test_scores_from_before_the_last_round_are_shown_with_their_own_round(capsys):
    history = [
        {"round": 1, "train_loss": 2, "test_loss": 3, "epsilon": 0.5},
        *({"round": n, "train_loss": 1, "epsilon": n} for n in (2, 3)),
    ]
    run = RunInfo(identifier="a", owner="", created=0, kind="train", state="stopped", round=3)

    print_status(RunStatus(run=run, history=history))

    assert "train_loss=2, test_loss=3 (round 1), epsilon=3\n" in capsys.readouterr().out
    assert (last_scored(history[1:]), last_scored([])) == (history[2], {})


def test_a_log_is_told_once_what_is_being_waited_for(capsys):
    with notice(True) as show:
        for why in (None, "no worker", "no worker", "busy"):
            show(why)

    assert capsys.readouterr().err == "no worker\nbusy\n"

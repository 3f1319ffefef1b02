import json

import pytest

from fedq._api.bars import notice
from fedq_coordinator.state.outputs import HISTORY, read_last_records
from fedq_protos.service import latest_figures


@pytest.mark.parametrize("padding", [0, 5000])
@pytest.mark.parametrize("rounds", [0, 1, 2, 3, 400])
def test_the_last_records_are_read_whole_despite_a_torn_line(tmp_path, rounds, padding):
    history = [{"round": number, "padding": "x" * padding} for number in range(rounds)]
    (tmp_path / HISTORY).write_text("".join(json.dumps(each) + "\n" for each in history) + '{"ro')

    assert read_last_records(tmp_path, 2) == history[-2:]


def test_a_last_round_that_was_never_scored_shows_the_scores_before_it():
    history = [{"train_loss": 2, "test_loss": 3}, {"train_loss": 1}]

    assert latest_figures(history) == {"train_loss": 1, "test_loss": 3}
    assert latest_figures([]) == {}


def test_a_log_is_told_once_what_is_being_waited_for(capsys):
    with notice(True) as show:
        for why in (None, "no worker", "no worker", "busy"):
            show(why)

    assert capsys.readouterr().err == "no worker\nbusy\n"

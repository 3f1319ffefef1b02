"""The scores of each site and each client. They come from the history alone, so they have its
noise, and under secure aggregation there are none.
"""

from itertools import islice
from typing import NamedTuple

from fedq_coordinator.monitoring.status_source import History, Round, figure_keys
from fedq_coordinator.status.charts import Chart, Curve, chart, nth_style

_NOUNS = {"sites": "site", "by_client": "client"}
_MOST_ROWS = 200
_MOST_CURVES = 14


class HolderScores(NamedTuple):
    noun: str
    # The columns: scores, then counts of examples.
    keys: list[str]
    counts: list[str]
    # By holder, its latest scores with their round.
    rows: dict[str, Round]
    total: int
    charts: list[Chart]


def holder_scores(history: History) -> list[HolderScores]:
    found = (_scores(history, kind) for kind in _NOUNS)
    return [each for each in found if each.rows]


def _scores(history: History, kind: str) -> HolderScores:
    latest = {name: record for record in history for name in record.get(kind, ())}
    rows = {name: _own(record, kind, name) for name, record in islice(latest.items(), _MOST_ROWS)}
    every_key = {key: value for row in rows.values() for key, value in row.items()}
    keys, charts = figure_keys(every_key), []
    if 1 < len(latest) <= _MOST_CURVES:
        own = {
            name: [_own(each, kind, name) for each in history if name in each.get(kind, ())]
            for name in rows
        }
        for key in keys:
            curves = [
                Curve(key, name, nth_style(n), its) for n, (name, its) in enumerate(own.items())
            ]
            charts.append(chart(key, curves, [history]))
    counts = [key for key in every_key if key.partition("_")[2] == "examples"]
    return HolderScores(_NOUNS[kind], keys, counts, rows, len(latest), charts)


def _own(record: Round, kind: str, name: str) -> Round:
    return {**record[kind][name], "round": record["round"]}

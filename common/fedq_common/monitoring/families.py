"""Prometheus's metric families, each from a mapping of label values to a figure."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, SummaryMetricFamily

from fedq_common.monitoring.timing import Timing
from fedq_protos.privacy import Balance

Labels = TypeVar("Labels", bound=tuple[str, ...])


def gauge(name: str, meaning: str, labels: str, figures: Mapping[Labels, float | None]) -> Metric:
    """`labels` are separated by spaces. A figure that is None has no series."""
    family = GaugeMetricFamily(name, meaning, labels=labels.split())
    for values, figure in figures.items():
        if figure is not None:
            family.add_metric(values, figure)
    return family


def counter(name: str, meaning: str, labels: str, figures: Mapping[Labels, int]) -> Metric:
    family = CounterMetricFamily(name, meaning, labels=labels.split())
    for values, figure in figures.items():
        family.add_metric(values, figure)
    return family


def summary(name: str, meaning: str, labels: str, timings: Mapping[Labels, Timing]) -> Metric:
    family = SummaryMetricFamily(name, meaning, labels=labels.split())
    for values, timing in timings.items():
        family.add_metric(values, timing.count, timing.seconds)
    return family


def privacy_budgets(balances: Mapping[tuple[str, str, str], Balance]) -> Iterator[Metric]:
    """By site, the dataset's identifier and its name."""
    for field, meaning in {
        "spent": "Epsilon that a dataset's ledger has charged.",
        "committed": "Epsilon that will be spent once every run has used its reservation.",
        "limit": "The dataset's privacy_limit.",
    }.items():
        figures = {labels: getattr(balance, field) for labels, balance in balances.items()}
        yield gauge(f"fedq_dataset_epsilon_{field}", meaning, "site dataset name", figures)

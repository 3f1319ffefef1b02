"""Reading what fedq serves and writes, with the readers that its users have."""

import asyncio
import json
import socket
from contextlib import closing
from http.client import HTTPConnection
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from yarl import URL


class Answer(NamedTuple):
    status: int
    text: str
    headers: dict


class Scrape:
    def __init__(self, text):
        self.text = text
        families = text_string_to_metric_families(text)
        self.samples = [sample for family in families for sample in family.samples]

    def __call__(self, metric, **labels):
        """The sum of the series that have these labels, or None if there is none."""
        named = (each for each in self.samples if each.name == metric)
        values = [each.value for each in named if labels.items() <= each.labels.items()]
        return sum(values) if values else None


class Server:
    """Its methods block. From the event loop that serves it, call them through `aside`."""

    def __init__(self, url):
        self.url = URL(url)

    def get(self, path, method="GET", **headers):
        with closing(HTTPConnection(self.url.host, self.url.port, timeout=100)) as connection:
            connection.request(method, path, headers=headers)
            response = connection.getresponse()
            return Answer(response.status, response.read().decode(), dict(response.headers))

    def scrape(self):
        answer = self.get("/metrics")
        assert answer.status == 200, answer.text
        return Scrape(answer.text)

    def backlog(self, site):
        answer = self.get(f"/backlog/{site}")
        assert answer.status == 200, answer.text
        return json.loads(answer.text)

    def readiness(self):
        return self.get("/readyz")[:2]


aside = asyncio.to_thread
READY = (200, "ready\n")


def server_in(events, what="metrics"):
    """The one that these lines of a log announce, if they do."""
    return next(
        (Server(each["url"]) for each in events if each["event"] == f"serving {what}"), None
    )


def taken_port():
    return socket.create_server(("127.0.0.1", 0))


def scalars(folder, tag):
    """Each step and value in a run's TensorBoard files, with any repeats."""
    files = sorted(folder.glob("*tfevents*"))
    events = (event for file in files for event in LegacyEventFileLoader(str(file)).Load())
    return [
        (e.step, value.simple_value)
        for e in events
        for value in e.summary.value
        if value.tag == tag
    ]

"""What the tests of deploy/ share."""

import json
import os
import re
import secrets
import shutil
import subprocess
import urllib.request
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import typer
import yaml

from fedq._cli import app
from support.jobs import Job
from support.processes import environment, until

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm/fedq"


def missing(what):
    """A laptop may lack it, but CI must not."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def run(program, *arguments, status=0, **options):
    """Its output, or if it is to fail its error."""
    if not shutil.which(program):
        missing(program)
    done = subprocess.run([program, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stderr if status else done.stdout


@cache
def compose_program():
    """Docker may come without Compose, or with version 1."""
    for program in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(program[0]):
            said = subprocess.run([*program, "version", "--short"], capture_output=True, text=True)
            if [int(part) for part in re.findall(r"\d+", said.stdout)] >= [2, 24, 4]:
                return program
    return missing("Docker Compose 2.24.4 or newer")


def get(url):
    unproxied = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with unproxied.open(url, timeout=30) as answer:
        return answer.read().decode()


def options_of(words, variables):
    """What fedq's own parser makes of a command line. Every variable must have an effect."""
    command, words = typer.main.get_command(app), list(words)
    context = typer.Context(command)
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    read = {f"FEDQ_{option.opts[0][2:].upper().replace('-', '_')}" for option in command.params}
    assert {name for name in variables if name.startswith("FEDQ_")} <= read
    with mock.patch.dict(os.environ, environment(**variables), clear=True):
        parsed = command.make_context("fedq", words, parent=context).params
    return {option.opts[0]: parsed.get(option.name) for option in command.params}


def helm(*arguments, values, chart=CHART, **options):
    return run("helm", *arguments, chart, "--values=-", input=json.dumps(values), **options)


def rendered(values):
    """The chart's objects, by kind and role."""
    helm("lint", "--strict", values=values)
    objects = yaml.safe_load_all(helm("template", "lab", "--namespace=ml", values=values))
    return {(its["kind"], its["metadata"]["name"].removeprefix("lab-")): its for its in objects}


def pod_of(deployment):
    pod = deployment["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    return pod, container


def variables_of(container, secrets):
    def value(variable):
        if "value" in variable:
            return variable["value"]
        reference = variable["valueFrom"]["secretKeyRef"]
        return secrets[reference["name"]][reference["key"]]

    return {variable["name"]: value(variable) for variable in container["env"]}


def dashboard_queries():
    panels = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())["panels"]
    return {panel["title"]: target["expr"] for panel in panels for target in panel["targets"]}


def open_folder(path):
    """For containers, which run as another user."""
    path.mkdir(parents=True)
    path.chmod(0o777)
    return path


class GatedJob(Job):
    """Each task is one step, which takes one ticket."""

    CLIENTS, ROUNDS = 6, 8

    def __init__(self, folder):
        super().__init__(open_folder(folder), [8] * self.CLIENTS, rounds=self.ROUNDS)
        shutil.copy(Path(__file__).with_name("gated.py"), folder)
        self.change(
            model={"factory": "gated:Gated", "form": "recipe"},
            data={"test": "test.npz"},
            train={"optimizer": {"name": "adam", "lr": 0.01}, "keep_optimizer_state": True},
            round={"clients_per_task": 1},
        )
        self.gate = open_folder(folder / "gate")
        self._tickets = open_folder(self.gate / "tickets")
        self._waiting = open_folder(self.gate / "waiting")

    def allow(self, rounds):
        for _ in range(rounds * self.CLIENTS):
            (self._tickets / secrets.token_hex(8)).touch()

    async def halted(self, workers):
        """Once that many are each in the middle of a task, their containers' host names."""
        await until(lambda: not any(self._tickets.iterdir()))
        for sign in self._waiting.iterdir():  # Those that still wait put theirs up again.
            sign.unlink(missing_ok=True)
        await until(lambda: len(list(self._waiting.iterdir())) == workers)
        return {sign.name for sign in self._waiting.iterdir()}

import datetime
import json
import shutil
import ssl
from collections import namedtuple

import pytest
import torch
from yarl import URL

from fedq._doctor import broker as broker_checks
from fedq_common.transport.rabbit import RabbitTransport
from support.guarded import invoke
from support.sites import Site


def doctor(*options, status=0, **variables):
    """By subject, the worst finding as one line."""
    device = [] if any("--device" in str(each) for each in options) else ["--device=cpu"]
    output = invoke(
        "doctor", "--json", "--cache-mb=1", *device, *options, status=status, **variables
    )
    findings = sorted(json.loads(output), key=lambda each: "owp".index(each["verdict"][0]))
    assert all(each["fix"] for each in findings if each["verdict"] != "ok")
    return {each["subject"]: "{verdict}: {found}; {fix}".format(**each) for each in findings}


@pytest.fixture(autouse=True)
def _brief_wait_for_a_service(monkeypatch):
    monkeypatch.setattr(broker_checks, "_SERVICE_SECONDS", 0.2)


async def test_a_healthy_site_passes_and_its_waiting_task_is_left_alone(broker, tmp_path):
    public = f"amqps://localhost:{broker.tls_port}?{URL(broker.tls_url()).query_string}"
    site = Site(
        tmp_path, "north", broker=broker.add("site", "north", tmp_path, "--public-url", public)
    )
    site.pets |= {"privacy_limit": 8.0, "classes": ["cat", "dog", "owl"]}
    transport = RabbitTransport(broker.url)
    link = await transport.coordinator_link("doctor", ["north"])
    await link.send_task("north", b"waiting")

    found = doctor("--config", site.change().file)

    subjects = {"broker", "TLS", "permissions", "GPU", "dataset", "state store", "privacy", "disk"}
    assert found.keys() == subjects
    assert found["broker"].startswith(f"ok: RabbitMQ {broker.control('version').strip()} at")
    assert all(line.startswith("ok") for subject, line in found.items() if subject != "broker")
    assert "may work for site north;" in found["permissions"]
    assert "pets: 24 train, 12 test examples" in found["dataset"]
    assert not site.state.exists()
    task = await (worker := await transport.worker_link("north")).next_task()
    assert (task.body, task.redelivered) == (b"waiting", False)
    await task.ack()
    await link.delete_inbox()
    for each in (link, worker):
        await each.close()


def test_permissions_are_judged_by_what_the_machine_is_for(broker, tmp_path):
    north, ada = broker.add("site", "north", tmp_path), broker.add("user", "ada", tmp_path)
    south, state = (
        ("--config", Site(tmp_path, "south").file),
        ("--state", tmp_path / "new" / "state"),
    )

    def verdict(url, *options, status=0):
        return doctor(*options, status=status, FEDQ_BROKER=url)["permissions"]

    assert verdict(ada).startswith("ok: this user may submit jobs;")
    assert verdict(broker.url, *state).startswith("ok: this user may coordinate, ")
    assert "more rights than a worker needs" in verdict(broker.url, *south)
    assert "fedq site add south" in verdict(north, *south, status=1)
    assert "set_permissions" in verdict(ada, *state, status=1)
    assert "--config" in verdict(north, status=1)
    assert "start `fedq coordinator`" in doctor(FEDQ_BROKER=ada)["service"]
    assert not (tmp_path / "new").exists()


def test_each_node_of_a_broker_is_tried(broker, unused_tcp_port):
    live = URL(broker.url)
    nodes = f"--broker={live.with_port(unused_tcp_port)},{live}"

    output = invoke("doctor", nodes, "--device=cpu", status=1)

    assert f"port {unused_tcp_port} is open from here" in output
    assert f"at amqp://fedq@127.0.0.1:{live.port}/" in output
    assert live.password not in output
    assert "not trusted" in doctor("--broker", broker.tls_url(cafile=None), status=1)["broker"]
    assert "must be a URL" in doctor("--broker=rabbit", status=1)["broker"]


def test_a_certificate_near_its_end_is_a_warning(broker, monkeypatch):
    soon = datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=9, hours=12)
    monkeypatch.setattr(ssl, "cert_time_to_seconds", lambda text: soon.timestamp())

    assert "expires in 9 days; renew it" in doctor("--broker", broker.tls_url())["TLS"]


async def test_an_old_broker_and_plain_text_across_a_network_are_warnings():
    node = URL("amqp://broker.example/")

    assert broker_checks._version(node, "3.10.8").verdict == "warning"
    assert broker_checks._version(node, "10.0.1").verdict == "ok"
    assert (await broker_checks._encryption(node)).verdict == "warning"


def test_every_fault_of_a_site_is_told_at_once(tmp_path):
    site = Site(tmp_path, "north", state="train.csv/state")
    with (site.folder / "train.csv").open("a", newline="\r\n") as table:
        table.write("1,2,3,four,5,6,cat\n")

    found = doctor("--config", site.file, status=1, FEDQ_DEVIC="cpu")

    assert "column 'd'" in found["dataset"]
    assert found["state store"].startswith("problem")
    assert found["broker"].startswith("problem: none is named")
    assert "did you mean FEDQ_DEVICE?" in found["settings"]
    (site.folder / "test.csv").unlink()
    assert "test.csv does not exist" in doctor("--config", site.file, status=1)["site"]


def test_a_table_whose_label_is_left_to_the_job_is_no_problem(broker, tmp_path):
    site = Site(tmp_path, "north", broker=broker.url)
    del site.pets["label"]

    assert doctor("--config", site.change().file)["dataset"].startswith("warning")


def test_a_missing_gpu_is_a_problem_only_if_one_is_asked_for(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.version, "cuda", None)

    assert "install a CUDA build" in doctor("--device=cuda", status=1)["GPU"]
    monkeypatch.setattr(shutil, "which", lambda program: None)
    assert doctor("--device=auto")["GPU"].startswith("ok")
    monkeypatch.setattr(shutil, "which", lambda program: program)
    assert doctor("--device=auto")["GPU"].startswith("warning: there is an NVIDIA driver")


def test_disks(broker, tmp_path, monkeypatch):
    (file := tmp_path / "file").touch()
    found = doctor("--broker", broker.url, "--state", file, "--blob-store", file, status=1)

    assert found["disk"].startswith(f"problem: cannot use {file}")
    assert found["blob store"].startswith("problem")
    assert doctor("--blob-store", tmp_path / "new" / "blobs")["blob store"].startswith("ok")
    assert list(tmp_path.iterdir()) == [file]
    private = "--config", Site(tmp_path, "north").file, "--blob-store", tmp_path
    assert "a private site" in doctor(*private, status=1)["blob store"]
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(2**19))
    assert "lower --cache-mb" in doctor()["disk"]
    assert doctor("--broker", broker.url, "--state", tmp_path)["disk"].startswith("warning")

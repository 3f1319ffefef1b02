"""Whom the status page answers, and what it keeps to itself."""

import pytest

from fedq._api.run import get_status
from monitoring.puppets import PRIVATE_PUPPET
from support.jobs import PuppetJob
from support.privacy import NOISY

pytestmark = pytest.mark.xdist_group("watched")


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:9999", 200),
        ("127.0.0.1", 200),
        ("[::1]:8470", 200),
        ("fedq.example", 403),
        ("localhost.example:8470", 403),
        ("127.0.0.1.example", 403),
        ("[", 403),
    ],
)
def test_on_loopback_it_answers_only_to_local_names(watched, host, status):
    answer = watched.page.get("/", Host=host)

    assert answer.status == status
    assert ("Sites and workers" in answer.text) == (status == 200)


def test_it_takes_no_orders_and_may_load_nothing(watched):
    policy = watched.page.get("/").headers["Content-Security-Policy"]

    assert policy.startswith("default-src 'none';")
    assert "unsafe" not in policy
    assert watched.page.get("/", "POST").status == 405
    assert watched.page.get("/runs/none").status == 404
    assert watched.page.get("/?page=x").status == 400
    assert watched.coordinator.get("/").status == 404


def test_only_its_submitter_learns_why_a_private_run_failed(watched, tmp_path):
    job = PuppetJob(tmp_path, [8], privacy=NOISY | {"unit": "client"})
    job.change(model={"factory": PRIVATE_PUPPET}).tell(0, "raise")

    run = watched.finish(watched.submit(job))

    assert "client 0 has a bad day" in get_status(watched.line, run.identifier).run.error
    for path in ("/", f"/runs/{run.identifier}"):
        page = watched.page.get(path).text
        assert "The cause is withheld" in page
        assert "client 0 has a bad day" not in page

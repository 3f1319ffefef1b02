"""`fedq site` and `fedq user`, and the work that their files let people do."""

import asyncio
import json
import shutil
import stat
import tomllib
from contextlib import closing

import pytest
from yarl import URL

import fedq
from fedq._access.announcing import announce
from fedq._api.service_client import ServiceClient
from fedq_common.concurrency import race
from fedq_common.errors import InvalidInput
from fedq_common.transport import reconnect
from fedq_common.transport.interface import AccessRefused
from fedq_common.transport.rabbit import RabbitTransport
from fedq_coordinator.service.service import ServiceSettings, serve
from fedq_protos.service import ListWorkers, WorkerList
from fedq_worker.worker import Worker
from support.jobs import BallastJob, trusting
from support.processes import until
from support.sites import Site, SiteJob


async def logs_in(url):
    try:
        await (await RabbitTransport(url).caller_link()).close()
    except AccessRefused:
        return False
    return True


async def test_a_site_and_a_submitter_need_only_their_files_even_over_tls(broker, tmp_path, fleet):
    site, admin = Site(tmp_path, "north"), broker.tls_url()
    datasets = site.file.read_text().partition("\n")[2]
    site.file.unlink()
    (site.folder / "north.pem").write_bytes(broker.files["client"].read_bytes())
    public = f"amqps://localhost:{broker.tls_port}?certfile=north.pem"
    service = fleet.start("coordinator", "--state", tmp_path / "state", FEDQ_BROKER=admin)
    await service.logs("service ready")
    broker.fedq("site", "add", "north", "--out", site.file, "--public-url", public, url=admin)
    site.file.write_text(site.file.read_text() + datasets)
    broker.add("user", "ada", tmp_path)
    job, ada = SiteJob(tmp_path / "job", [site]), tmp_path / "ada.toml"

    fleet.start("worker", "--config", site.file, "--device=cpu")
    submit = fleet.start("submit", job.file, "--watch", "--timeout=200", "--settings", ada)
    await submit.succeeds()

    with fedq.connect(ada) as fed:
        assert fed.user == "ada"
        fed.attach(submit.stdout.split()[0]).export(job.out)
    served = job.bits
    job.out = tmp_path / "embedded"
    assert served == (await job.run()).bits
    assert str(broker.files["ca"].parent) not in site.file.read_text()


async def test_the_service_learns_of_sites_while_away_and_keeps_them(broker, tmp_path):
    async def sites_once_started():
        def listed():
            with closing(ServiceClient.to_broker(broker.url, 100)) as service:
                return [site.name for site in service.call(ListWorkers(), WorkerList).sites]

        settings = ServiceSettings(tmp_path / "state", sites=("named",))
        return await race(serve(RabbitTransport(broker.url), settings), asyncio.to_thread(listed))

    north = broker.add("site", "north", tmp_path)
    broker.add("site", "south", tmp_path)
    assert await sites_once_started() == ["pool", "named", "north", "south"]
    broker.fedq("site", "remove", "south")
    for stranger in (north, broker.add("user", "ada", tmp_path)):
        assert "was not told" in await announce(stranger, "east", is_served=True)
    assert await sites_once_started() == ["pool", "named", "north"]


async def test_the_pools_credentials_read_large_weights_and_data(broker, tmp_path):
    job = BallastJob(tmp_path, megabytes=3)
    worker = Worker(RabbitTransport(broker.add("site", "pool", tmp_path)), trusting("cpu"))

    await race(job.run(broker=broker.url), worker.serve())

    assert job.is_exact()


def test_sites_and_people_are_listed_apart_and_their_files_are_private(broker, tmp_path):
    urls = [
        broker.add("site", "north", tmp_path),
        broker.add("site", "south", tmp_path, "--login=site-south"),
        broker.add("user", "ada@example.org", tmp_path),
    ]

    assert broker.fedq("site", "list") == "north\nsouth (logs in as site-south)\n"
    assert json.loads(broker.fedq("user", "list", "--json")) == [
        {"name": "ada@example.org", "login": "ada@example.org"}
    ]
    assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.glob("*.toml")} == {0o600}
    assert len({URL(url).password for url in [*urls, broker.url]}) == 4
    listed = json.loads(broker.control("list_permissions", "--formatter=json"))
    assert {each["user"]: each["write"] for each in listed} == {
        "fedq": ".*",
        "north": r"^up\.north$",
        "site-south": r"^up\.south$",
        "ada@example.org": "^service$",
    }


async def test_a_removed_site_is_cut_off_and_its_worker_gives_up(broker, tmp_path, monkeypatch):
    monkeypatch.setattr(reconnect, "_REFUSAL_SECONDS", 1)
    pool, south = (broker.add("site", name, tmp_path) for name in ("pool", "south"))
    bystander = await RabbitTransport(south).worker_link("south")
    watch = await RabbitTransport(broker.url).coordinator_link("watch", ["pool", "south"])
    serving = asyncio.create_task(Worker(RabbitTransport(pool), trusting("cpu")).serve())

    async def workers():
        return (await watch.queue_stats("pool")).workers

    await until(workers)
    broker.fedq("site", "remove", "pool")

    with pytest.raises(InvalidInput, match="refused the user name or password"):
        await serving
    assert await workers() == 0
    await bystander.send("watch", b"still here")
    assert (await watch.receive()).body == b"still here"
    await watch.delete_inbox()
    await asyncio.gather(watch.close(), bystander.close())


async def test_an_earlier_file_brings_its_password_back_and_keeps_its_edits(broker, tmp_path):
    url, file = broker.add("site", "north", tmp_path), tmp_path / "north.toml"
    file.write_text(edited := file.read_text() + '# Ours\n[policy]\nmodels = ["graph"]\n')
    broker.fedq("site", "remove", "north")
    assert not await logs_in(url)

    assert broker.add("site", "north", tmp_path) == url
    assert await logs_in(url)
    assert file.read_text() == edited

    moved = broker.add(
        "site", "north", tmp_path, "--public-url=amqps://a.example,amqps://b.example"
    )
    login = f"north:{URL(url).password}"
    assert moved == f"amqps://{login}@a.example/,amqps://{login}@b.example/"
    assert file.read_text() == edited.replace(url, moved)


async def test_a_kept_file_keeps_its_login_and_its_kind(broker, tmp_path):
    url = broker.add("site", "north", tmp_path, "--login=site-north")
    broker.add("site", "south", tmp_path)
    broker.remove_everybody()

    assert broker.add("site", "north", tmp_path) == url
    assert await logs_in(url)
    refusal = broker.fedq("user", "add", "south", "--out", tmp_path / "south.toml", status=2)
    assert "is not south's" in refusal


def test_a_public_address_in_a_settings_file_finds_its_ca_beside_it(broker, tmp_path):
    shutil.copy(broker.files["ca"], tmp_path / "ours.pem")
    public = "amqps://broker.example?cafile=ours.pem&certfile=theirs.pem"
    (settings := tmp_path / "admin.toml").write_text(f'public_url = "{public}"')

    query = URL(broker.add("user", "ada", tmp_path, "--settings", settings)).query

    assert (set(query), query["certfile"]) == ({"cadata", "certfile"}, "theirs.pem")


async def test_a_virtual_host_is_kept_to(broker, tmp_path):
    broker.control("add_vhost", "a b/c")
    broker.control("set_permissions", "-p", "a b/c", "fedq", ".*", ".*", ".*")
    there, file = f"{broker.url}a%20b%2Fc", tmp_path / "there.toml"
    broker.add("site", "north", tmp_path)

    assert "--login" in broker.fedq("site", "add", "north", "--out", file, url=there, status=2)
    broker.fedq("site", "add", "north", "--out", file, "--login=north-2", url=there)

    url = tomllib.loads(file.read_text())["broker"]
    assert await logs_in(url)
    assert not await logs_in(str(URL(url).with_path("/")))
    broker.fedq("site", "remove", "north", url=there)
    assert broker.fedq("site", "list") == "north\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("site add north --out new.toml", "has credentials already"),
        ("user add north --out new.toml", "for something else"),
        ("site add fedq", "for something else"),
        ("site add south --out north.toml", "is not south's"),
        ("user add north", "is not north's"),
        ("site add south --out runs", "must name a .toml file"),
        (f"site add south --out {'s' * 300}.toml", "cannot write"),
        ("site add a.*", "cannot name a site"),
        ("site add ../up", "cannot name a site"),
        ("site add south --out absent/south.toml", "cannot write absent/south.toml"),
        ("site add south --public-url amqps://me:secret@host", "takes no user or password"),
        ("site add south --public-url amqps://host/other", "another virtual host"),
        ("site add south --management host:15672", "--management must be like"),
        ("site remove nrth", "did you mean 'north'"),
        ("site remove fedq", "unknown site"),
        ("user remove north", "unknown user"),
    ],
)
async def test_a_mistake_changes_nothing(broker, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    url = broker.add("site", "north", tmp_path)

    assert message in broker.fedq(*words.split(), status=2)

    assert [file.name for file in tmp_path.iterdir()] == ["north.toml"]
    assert broker.fedq("site", "list") + broker.fedq("user", "list") == "north\n"
    assert await logs_in(url)


def test_the_administrators_own_file_cannot_demote_them(broker, tmp_path):
    (file := tmp_path / "fedq.toml").write_text(f'broker = "{broker.url}"')

    assert "for something else" in broker.fedq("user", "add", "fedq", "--out", file, status=2)


def test_managing_needs_an_administrator_and_the_http_api(broker, tmp_path, url):
    north = broker.add("site", "north", tmp_path)
    api = f"http://127.0.0.1:{URL(broker.url).port + 10000}"

    assert "`administrator`" in broker.fedq("site", "list", url=north, status=2)
    assert "no virtual host" in broker.fedq("site", "list", url=f"{broker.url}absent", status=2)
    amqp_port = f"--management=http://127.0.0.1:{URL(url).port}"
    assert "rabbitmq_management" in broker.fedq("site", "list", amqp_port, status=2)
    assert "not trusted" in broker.fedq("site", "list", url=broker.tls_url(cafile=None), status=2)
    elsewhere = str(URL(broker.url).with_port(URL(url).port))
    assert broker.fedq("site", "list", "--management", api, url=elsewhere) == "north\n"


def test_a_variable_that_overrules_a_files_credentials_is_pointed_out(broker, tmp_path):
    (pool := tmp_path / "pool.toml").write_text('broker = "amqp://pool:a@broker.example/"')
    wrong = str(URL(broker.url).with_password("wrong"))
    note = f"FEDQ_BROKER overrules `broker` in {pool}"

    assert note in broker.fedq("site", "list", "--settings", pool)
    assert note in broker.fedq("worker", "--config", pool, "--device=cpu", url=wrong, status=2)

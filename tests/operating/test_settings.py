"""Options from a flag, a variable or a file."""

from pathlib import Path
from typing import Annotated

import pytest
import typer
from typer.testing import CliRunner

from fedq._cli import app as fedq
from fedq._cli.settings import CommandsWithSettings, variables_of
from fedq._worker import load_site
from fedq_common.errors import InvalidInput
from support.jobs import Job

URL = "amqp://ada:hunter2@broker.example/"


@pytest.fixture
def given(tmp_path, monkeypatch):
    """What a command with an option of each kind receives, or else its error."""
    app, received = typer.Typer(cls=CommandsWithSettings, rich_markup_mode=None), {}
    (folder := tmp_path / "etc").mkdir()
    monkeypatch.chdir(tmp_path)

    @app.command()
    def work(
        broker: str = "",
        cache_mb: Annotated[int, typer.Option(min=0)] = 1,
        watch: bool = False,
        allow: list[str] | None = None,
        folders: Annotated[list[Path] | None, typer.Option("--path")] = None,
        overrides: Annotated[list[str] | None, typer.Option("--set")] = None,
        blob_store: str | None = None,
        trust: Annotated[str | None, typer.Option(hidden=True)] = None,
    ):
        received.update(locals())

    @app.command()
    def other(port: int = 0): ...

    def invoke(*words, file=None, **variables):
        if file is not None:
            (folder / "fedq.toml").write_bytes(file if isinstance(file, bytes) else file.encode())
            variables["FEDQ_SETTINGS"] = "etc/fedq.toml"
        received.clear()
        result = CliRunner().invoke(app, ["work", *words], env=variables, catch_exceptions=False)
        assert "hunter2" not in result.output
        assert result.exit_code == (0 if received or "--help" in words else 2)
        return dict(received) or result.output

    return invoke


def test_a_flag_beats_a_variable_beats_a_table_beats_the_top_of_the_file(given):
    top, table = "cache_mb = 2\nport = 9\n", "[work]\ncache-mb = 3\n"

    assert given()["cache_mb"] == 1
    assert given(file=top)["cache_mb"] == 2
    assert given(file=top + table, FEDQ_CACHE_MB="")["cache_mb"] == 3
    assert given(file=top + table, FEDQ_CACHE_MB="4")["cache_mb"] == 4
    assert given("--cache-mb=0", file=top + table, FEDQ_CACHE_MB="4")["cache_mb"] == 0


def test_switches_and_lists(given):
    from_variables = given(FEDQ_WATCH="1", FEDQ_ALLOW="a:b, c:d", FEDQ_SET="x=[1,2];y=3")
    from_file = given(file='watch = true\nallow = ["a:b", "c:d"]\nset = ["x=[1,2]", "y=3"]')

    for received in (from_variables, from_file):
        assert received["watch"] is True
        assert received["allow"] == ["a:b", "c:d"]
        assert received["overrides"] == ["x=[1,2]", "y=3"]
    assert given(file="watch = true", FEDQ_WATCH="false")["watch"] is False
    assert given(file='allow = "a:b"')["allow"] == ["a:b"]


def test_paths_in_a_file_are_beside_it(given, tmp_path):
    file = 'path = ["lib", "/opt"]\nblob_store = "blobs"\nbroker = "amqps://h/?cafile=ca.pem"'

    received = given(file=file)

    assert received["folders"] == [tmp_path / "etc" / "lib", Path("/opt")]
    assert received["blob_store"] == str(tmp_path / "etc" / "blobs")
    assert received["broker"] == f"amqps://h/?cafile={tmp_path}/etc/ca.pem"
    assert given(file='blob_store = "s3://bucket/x"')["blob_store"] == "s3://bucket/x"


def test_several_brokers_are_all_kept_however_they_are_given(given, tmp_path):
    both = "amqp://a/,amqp://b/"
    (site := tmp_path / "site.toml").write_text(listed := 'broker = ["amqp://a/", "amqp://b/"]')

    assert given("--broker", "amqp://a/", "--watch", "--broker=amqp://b/")["broker"] == both
    assert given(FEDQ_BROKER=both)["broker"] == both
    assert given(file=listed)["broker"] == both
    assert load_site(site).broker.get_secret_value() == both


def test_a_file_saved_on_windows_is_the_same(given):
    assert given(file=b"\xef\xbb\xbf[work]\r\ncache_mb = 7\r\n")["cache_mb"] == 7


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("cach_mb = 1", "unknown key 'cach_mb'; did you mean 'cache_mb'?"),
        ("[wrok]", "unknown table 'wrok'; did you mean 'work'?"),
        ("[other]\nwatch = true", "unknown key in [other] 'watch'"),
        ("trust = 'me'", "unknown key 'trust'"),
        ("cache_mb = 1\ncache-mb = 2", "given twice"),
        ("cache_mb = -1", "`cache_mb` in etc/fedq.toml"),
        ("cache_mb = true", "`cache_mb` in etc/fedq.toml"),
        ("cache_mb = [1, 2]", "takes one value"),
        ("allow = [{ a = 1 }]", "`allow` must be text"),
        (f"broker = ['{URL}', 5]", "`broker` must be a URL"),
        (f"broker = '{URL}?ca=x'", "fedq.toml: the broker's URL: unknown key 'ca'"),
        (f"broker = {URL}", "not valid TOML"),
        ("watch = true".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(given, file, message):
    assert message in given(file=file)


def test_an_error_names_where_the_value_came_from(given):
    assert "FEDQ_CACHE_MB" in given(FEDQ_CACHE_MB="lots")
    assert "FEDQ_CACHE_MB" not in given("--cache-mb=lots", FEDQ_CACHE_MB="5")
    assert "cannot read absent.toml" in given("--settings=absent.toml")


def test_help_shows_no_password_and_hidden_options_have_no_variable(given):
    assert "--settings" in given("--settings=etc/fedq.toml", "--help", file=f"broker = '{URL}'")
    assert given(FEDQ_TRUST="everyone")["trust"] is None


def test_a_site_file_with_a_bad_list_of_brokers_shows_no_password(tmp_path):
    (site := tmp_path / "site.toml").write_text(f"broker = ['{URL}', 5]")

    with pytest.raises(InvalidInput, match="broker: should be a URL") as refused:
        load_site(site)
    assert "hunter2" not in str(refused.value)


def test_the_real_commands_have_their_variables():
    wanted = {"FEDQ_BROKER", "FEDQ_STATE", "FEDQ_BLOB_STORE", "FEDQ_DEVICE", "FEDQ_ADMIN"}

    assert wanted <= variables_of(typer.main.get_command(fedq))


async def test_a_runs_own_workers_do_not_take_the_settings_of_other_workers(tmp_path, url, fleet):
    job = Job(tmp_path, rounds=1)
    (file := tmp_path / "fedq.toml").write_text(
        f"broker = '{url}'\n[run]\nout = '{job.out.name}'\n[worker]\nconfig = 'absent.toml'"
    )

    await fleet.start("run", job.file, FEDQ_SETTINGS=str(file), FEDQ_WORKERS="1").succeeds()

    assert len(job.history) == 1

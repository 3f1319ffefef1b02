"""Checks of each node of the broker: the way there, its version, TLS and our rights."""

import asyncio
import secrets
import ssl
import time
from collections.abc import AsyncIterator

from yarl import URL

from fedq._doctor.findings import Finding, ok, problem, warning
from fedq_common.concurrency import within
from fedq_common.errors import InvalidInput, one_line
from fedq_common.transport.address import (
    is_loopback,
    parse_urls,
    port_of,
    tls_context,
    why_no_streams,
    without_secrets,
)
from fedq_common.transport.interface import AccessRefused, Gone, InboxFull, LinkLost
from fedq_common.transport.rabbit_probe import RabbitProbe, Rights
from fedq_protos.names import POOL
from fedq_protos.service import Hello
from fedq_protos.wire import encode

_HANDSHAKE_SECONDS = 10
_SERVICE_SECONDS = 5
_RENEWAL_DAYS = 30


async def examine_broker(
    address: str | None, site: str | None, *, coordinating: bool
) -> AsyncIterator[Finding]:
    """With neither a site nor `coordinating`, credentials for any purpose will do."""
    if not address:
        found = "none is named, so only runs on this machine will work"
        yield (problem if site or coordinating else warning)(
            "broker", found, "give --broker URL or set FEDQ_BROKER; `fedq broker` starts one"
        )
        return
    try:
        nodes = parse_urls(address)
    except InvalidInput as error:
        yield problem("broker", str(error), "correct the URL")
        return
    for node in nodes:
        probe = RabbitProbe()
        try:
            await probe.open(node)
            yield _version(node, probe.version)
            yield await _encryption(node)
            rights, may_call = await probe.rights(site or POOL), await probe.may_call(_hello())
            yield _permissions(rights, site, may_call=may_call, coordinating=coordinating)
            if rights.coordinates:
                yield _way_of_weights(why_no_streams(node) or await probe.why_no_streams())
            if may_call and not site and not coordinating:
                yield await _service(probe)
        except AccessRefused as error:
            fix = "correct the URL, or ask for a new one from `fedq site add` or `fedq user add`"
            yield problem("broker", f"{without_secrets(node)}: {error}", fix)
        except LinkLost as error:
            fix = f"see that RabbitMQ runs, and that port {port_of(node)} is open from here"
            yield problem("broker", f"{without_secrets(node)}: {error}", fix)
        finally:
            await probe.close()


def _version(node: URL, version: str) -> Finding:
    found, major = f"RabbitMQ {version} at {without_secrets(node)}", version.partition(".")[0]
    if major.isdigit() and int(major) >= 4:
        return ok("broker", found)
    return warning(
        "broker", found, "upgrade to 4.x; before 3.12, a task of over 30 minutes starts again"
    )


async def _encryption(node: URL) -> Finding:
    if node.scheme == "amqp" and is_loopback(node):
        return ok("TLS", "none, and none is needed on loopback")
    if node.scheme == "amqp":
        return warning(
            "TLS",
            "none: the password, weights and data cross the network in the clear",
            "give the broker a certificate and use amqps://, unless that network is private",
        )
    try:
        opening = asyncio.open_connection(node.host, port_of(node), ssl=tls_context(node))
        _, line = await within(_HANDSHAKE_SECONDS, opening)
    except OSError as error:
        raise LinkLost(one_line(error)) from error
    expiry = ssl.cert_time_to_seconds(line.get_extra_info("peercert")["notAfter"])
    line.close()
    days = int((expiry - time.time()) / 86400)
    found = f"the broker's certificate is trusted, and expires in {days} days"
    return ok("TLS", found) if days >= _RENEWAL_DAYS else warning("TLS", found, "renew it")


def _way_of_weights(why_not: str | None) -> Finding:
    if why_not:
        return ok("streams", f"none, so each worker gets its own copy of the weights ({why_not})")
    return ok("streams", "they work, so weights are sent once for all workers")


def _hello() -> bytes:
    return encode(Hello(id=secrets.token_hex(16)))


async def _service(probe: RabbitProbe) -> Finding:
    """Its absence ends the probe's link."""
    try:
        await probe.call(_hello(), _SERVICE_SECONDS)
    except (LinkLost, Gone, InboxFull, TimeoutError):
        return warning(
            "service",
            "none answers; `fedq submit` needs one, and `fedq run` does not",
            "start `fedq coordinator`",
        )
    return ok("service", "it answers")


def _permissions(
    rights: Rights, site: str | None, *, may_call: bool, coordinating: bool
) -> Finding:
    work = "work for the pool" if site in (None, POOL) else f"work for site {site}"
    able = {"coordinate": rights.coordinates, work: rights.works, "submit jobs": may_call}
    found = f"this user may {', '.join(each for each in able if able[each]) or 'do nothing here'}"
    site_add = f"use the file that `fedq site add {site or POOL}` writes"
    if coordinating and not rights.coordinates:
        fix = 'a coordinator needs `rabbitmqctl set_permissions -p VHOST USER ".*" ".*" ".*"`'
        return problem("permissions", found, fix)
    if site and not rights.works:
        return problem("permissions", f"this user may not {work}", site_add)
    if not any(able.values()):
        fix = "name its site's file with --config, or get credentials from `fedq user add`"
        return problem("permissions", found, fix)
    if site and not coordinating and (rights.oversteps or may_call):
        return warning("permissions", "this user has more rights than a worker needs", site_add)
    return ok("permissions", found)

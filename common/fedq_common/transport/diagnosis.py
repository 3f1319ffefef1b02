"""Why a connection failed, and whether trying again could help."""

import re
import ssl
from asyncio import IncompleteReadError

from aiormq import exceptions

from fedq_common.errors import one_line
from fedq_common.transport.interface import AccessRefused, LinkLost

# aiormq takes the end of a fatal TLS alert for the length of a frame, and waits for that much.
_ALERT_AS_A_LENGTH = range(0x20200, 0x20300)
# Likewise the end of "HTTP/1.", and the byte that would end the frame.
_HTTP_AS_A_LENGTH = int.from_bytes(b"P/1.") + 1
_AMQP_PORTS = "the broker's URL needs its AMQP port, usually 5672, or 5671 for amqps"
_NOT_ALLOWED = 530
# The wording of RabbitMQ's refusals that pass by themselves.
_PASSING = re.compile(r"connection limit|is down|timed? ?out")


def diagnose(error: BaseException) -> LinkLost:
    if reason := tls_refusal(error):
        return AccessRefused(reason)
    if isinstance(cut := _root_of(error), IncompleteReadError):
        if cut.expected in _ALERT_AS_A_LENGTH:
            return AccessRefused("that port speaks TLS; write amqps://")
        if cut.expected == _HTTP_AS_A_LENGTH:
            return AccessRefused(f"that port speaks HTTP; {_AMQP_PORTS}")
        if cut.expected == 1:  # A proxy whose broker is down does the same, so it is tried again.
            return LinkLost(
                "it hung up without an answer, as RabbitMQ's HTTP port (15672 or 15671) does; "
                + _AMQP_PORTS
            )
    if isinstance(error, exceptions.ProbableAuthenticationError | exceptions.AuthenticationError):
        return AccessRefused("it refused the user name or password")
    if isinstance(error, exceptions.ConnectionClosed):
        code, text = error.args
        if code == _NOT_ALLOWED and not _PASSING.search(text):
            return AccessRefused(f"it has no such virtual host for this user ({text})")
        return LinkLost(f"it takes no connection now: {text}")
    if isinstance(error, exceptions.InvalidFrameError):
        return LinkLost("what answers there is not an AMQP broker")
    return LinkLost(str(error) or one_line(error))


def tls_refusal(error: BaseException) -> str | None:
    """If what led to the error is a handshake that would fail again."""
    error = _root_of(error)
    if isinstance(error, ssl.SSLCertVerificationError):
        why = error.verify_message.rstrip(".")
        if "mismatch" in why:
            return f"its certificate is for another host ({why}); use a name that it lists"
        if "expired" in why or "not yet" in why:
            return f"its {why}; renew it, or set this machine's clock"
        return f"its certificate is not trusted ({why}); name its CA with cafile= in the URL"
    if not isinstance(error, ssl.SSLError) or not (reason := getattr(error, "reason", None)):
        return None
    if reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return "that port does not speak TLS; amqps is usually on 5671"
    if reason.endswith("CERTIFICATE_REQUIRED"):
        return "it wants a client certificate; add certfile= and keyfile= to the URL"
    if "_ALERT_" in reason and not reason.endswith("INTERNAL_ERROR"):
        alert = reason.partition("_ALERT_")[2].replace("_", " ").lower()
        return f"it turned down the TLS handshake or the client certificate ({alert})"
    return None


def _root_of(error: BaseException) -> BaseException:
    return _root_of(error.__cause__) if error.__cause__ else error

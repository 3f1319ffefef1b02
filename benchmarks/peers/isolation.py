"""Linux namespaces, in which a command has only loopback and can leave no process behind."""

import subprocess
import sys

_PREFIX = [
    *("setpriv", "--pdeathsig=KILL"),  # Ends with the caller, however that ends.
    *("unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"),
    *("sh", "-c", 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"', "sh"),
]


def isolated(*command: str) -> list[str]:
    """When the command ends, the kernel kills all that it started."""
    return [*_PREFIX, *command]


def require_isolation() -> None:
    try:
        probe = subprocess.run(isolated("true"), capture_output=True, text=True)
    except FileNotFoundError as error:
        cause = f"{error.filename} is not installed"
    else:
        if not probe.returncode:
            return
        cause = probe.stderr.strip()
    sys.exit(
        f"cannot make a loopback-only network namespace: {cause}\n"
        "The systems are never run without one. It takes Linux with util-linux and iproute2, and "
        "root or unprivileged user namespaces; a container must be privileged."
    )

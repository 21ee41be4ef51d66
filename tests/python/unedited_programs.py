"""Runs programs that know nothing of tensorcall, such as those in unedited/, on loopback alone."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from support import WAIT_LIMIT

PROGRAMS = Path(__file__).parent / "unedited"
WITHOUT_RPC = Path(__file__).parent / "without_rpc"
LAUNCHER = ("-m", "tensorcall.torch")
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TP_SOCKET_IFNAME": "lo",
    "TENSORCALL_NETWORK_INTERFACE": "lo",
    "TENSORCALL_TOKEN": "test",
}


def python(*arguments, path=(), cwd=None):
    """Returns the exit status, standard output and standard error. No descendant outlives it."""
    folders = os.pathsep.join(map(str, [*path, *filter(None, [os.environ.get("PYTHONPATH")])]))
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **ENVIRONMENT, "PYTHONPATH": folders},
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            # Several processes may import PyTorch, one after the other.
            output, errors = process.communicate(timeout=4 * WAIT_LIMIT)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return process.returncode, output, errors


def printed_by(*arguments, **options):
    status, output, errors = python(*arguments, **options)
    assert status == 0, output + errors
    return output

"""What needs a process of its own. The C++ suites run over TensorPipe as over the other transports."""

import os
import subprocess
from pathlib import Path

import pytest
from support import group, output_of, program

FAULTY_VERBS = Path(os.environ.get("BUILD_DIR", "build"), "tests/transport/faulty_verbs").resolve()
pytestmark = pytest.mark.skipif(not FAULTY_VERBS.exists(), reason="this build has no TensorPipe")

ECHO = f"""
import logging, sys
sys.path.append({str(Path(__file__).parent)!r})
logging.basicConfig(stream=sys.stdout, level="DEBUG", format="%(levelname)s %(message)s")
from support import group
with group(transports=["tensorpipe"]) as (caller, _):
    assert caller.call(1, "echo", bytes(5 << 20)) == bytes(5 << 20)
    print(caller.stats(1).transport)
    input()
"""


def log_of(source):
    with program(source) as process:
        log = ""
        while "opened a pipe" not in log or "tensorpipe\n" not in log:
            line = process.stdout.readline()
            assert line, process.stderr.read()
            log += line
        print(file=process.stdin, flush=True)
        return log + output_of(process)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("open", "cannot open faulty0: Permission denied"),
        ("port", "port 1 of faulty0 is not active"),
        ("lock", "cannot lock 12 MiB for faulty0 (see ulimit -l)"),
        ("later", "at tensorpipe/common/ibv.h"),
    ],
)
def test_an_unusable_infiniband_device_falls_back_with_its_reason(monkeypatch, fault, reason):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(FAULTY_VERBS))
    monkeypatch.setenv("FAULTY_VERBS", fault)
    log = log_of(ECHO)
    [warning] = (line for line in log.splitlines() if line.startswith("WARNING"))
    assert "cannot use ibv" in warning and "falls back to uv" in warning and reason in warning
    assert "opened a pipe over uv" in log


def test_it_works_beside_pytorchs_own_copy():
    assert "opened a pipe over" in log_of("import torch.distributed.rpc" + ECHO)


def test_it_is_never_chosen_unless_asked_for():
    with group() as (caller, _):
        caller.call(1, "echo", bytes(1 << 20))
        # A thread may end while the names are read.
        names = subprocess.run(f"cat /proc/{os.getpid()}/task/*/comm", shell=True, capture_output=True).stdout
        assert b"tc-loop" in names and b"TP_" not in names


def test_it_is_skipped_under_tls():
    with group(transports=["tensorpipe", "tcp"], tls=True) as (caller, _):
        caller.call(1, "echo", 0)
        assert caller.stats(1).transport == "tcp"

"""Relaying between hosts that network namespaces stand for. tests/agents/relay_test.cpp has the rules."""

import json
import subprocess
import sys
from pathlib import Path

from machines import WAIT_LIMIT

pytest_plugins = ["machines"]

BENCHMARK = Path(__file__).parents[2] / "bench" / "cluster" / "broadcast.py"


def test_a_value_enters_each_host_once_and_passes_relays_that_fail_halfway(nodes):
    """The benchmark's ranks compare each byte that they receive."""
    settings = (
        "--hosts 5 --ranks-per-host 2 --megabits 400 --mebibytes 8 --rounds 1 --no-gloo --faults --json"
    )
    done = subprocess.run(
        [sys.executable, BENCHMARK, *settings.split()], capture_output=True, text=True, timeout=WAIT_LIMIT
    )
    assert done.returncode == 0, done.stderr
    results = {name: rounds[0] for name, rounds in json.loads(done.stdout).items()}
    for name in "broadcast", "call_all":
        # One copy goes to the root's neighbour, through shared memory.
        assert 1 <= results[name]["sent"] < 1.5 and 1 <= results[name]["received"] < 1.5
    # Sent directly, it would leave the root's host eight times.
    for name in "broadcast, a relay killed", "call_all, a relay frozen":
        assert 1 <= results[name]["sent"] < 4

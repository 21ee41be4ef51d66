"""Relaying between hosts that network namespaces stand for. tests/agents/relay_test.cpp has the rules."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from machines import SCRIPTS, WAIT_LIMIT

pytest_plugins = ["machines"]

BENCHMARK = Path(__file__).parents[2] / "bench" / "cluster" / "broadcast.py"
# relay_rank.py sends three values of 4 MiB.
ALL_VALUES = 3 * (4 << 20)


@pytest.fixture
def hosts(nodes, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARK.parent)
    from hosts import make_hosts

    with make_hosts(6) as made:
        yield made


def copies_sent(hosts, root=0, dial_only=()):
    """Runs a rank on each host, which checks what it gets from `call_all` and from `broadcast(into=)`."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("TENSORCALL_")}
    variables |= {"WORLD_SIZE": str(len(hosts)), "MASTER_ADDR": hosts[0].address, "MASTER_PORT": "29500"}
    variables |= {"TENSORCALL_TOKEN": "a token for the tests of the relay", "OMP_NUM_THREADS": "1"}
    command = sys.executable, SCRIPTS / "relay_rank.py", root, json.dumps(dial_only)
    with ExitStack() as cleanup:
        ranks = [
            cleanup.enter_context(host.start(*command, env=variables | {"RANK": str(rank)}))
            for rank, host in enumerate(hosts)
        ]
        assert [rank.wait(WAIT_LIMIT) for rank in ranks] == [0] * len(hosts)
    return [round(host.sent_bytes() / ALL_VALUES) for host in hosts]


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


def test_dial_only_targets_get_the_value_from_the_root_and_the_rest_relay_it(hosts):
    sent = copies_sent(hosts, dial_only=[2, 4])
    assert sent[0] >= 3 and sent[2] == sent[4] == 0 and sent[1] + sent[3] >= 1 and sum(sent) <= 6


def test_a_dial_only_member_can_be_the_root(hosts):
    sent = copies_sent(hosts, root=1, dial_only=[1])
    assert sent[1] < 3 and sum(sent) <= 6


def test_targets_that_cannot_reach_each_other_get_the_value_from_the_root(hosts):
    if not shutil.which("nft"):
        pytest.skip("nftables is not installed")
    for host in hosts[1:]:
        rule = f"iif eth0 ip saddr != {hosts[0].address} drop"
        host.run("nft", f"table ip test {{ chain in {{ type filter hook input priority 0; {rule}; }}; }}")
    assert copies_sent(hosts) == [5, 0, 0, 0, 0, 0]

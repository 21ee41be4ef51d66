"""Runs a benchmark's ranks, and takes the results that rank 0 prints."""

import argparse
import json
import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from hosts import INTERFACE, Host

LIMIT_SECONDS = 1800

# The rounds of each contender.
Results = dict[str, list[dict[str, float]]]


def run_ranks(
    program: Path, settings: argparse.Namespace, hosts: Sequence[Host | None], variables: Mapping[str, str]
) -> Results:
    """There is a host for each rank, and None stands for this machine's loopback."""
    first = hosts[0]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("TENSORCALL_")}
    common = inherited | {
        "WORLD_SIZE": str(len(hosts)),
        "MASTER_ADDR": first.address if first else "127.0.0.1",
        "MASTER_PORT": str(_free_port()),
        "TENSORCALL_TOKEN": secrets.token_hex(16),
        "GLOO_SOCKET_IFNAME": INTERFACE if first else "lo",
        "TP_SOCKET_IFNAME": INTERFACE if first else "lo",
        "OMP_NUM_THREADS": "1",
        **variables,
    }
    command = [sys.executable, str(program), json.dumps(vars(settings))]
    with ExitStack() as cleanup:
        ranks = []
        for rank, host in enumerate(hosts):
            process = subprocess.Popen(
                host.command(*command) if host else command,
                env=common | {"RANK": str(rank)},
                stdout=subprocess.PIPE if rank == 0 else None,
            )
            ranks.append(cleanup.enter_context(process))
            cleanup.callback(process.kill)
        output, _ = ranks[0].communicate(timeout=LIMIT_SECONDS)
        if ranks[0].returncode != 0:
            sys.exit("rank 0 has failed")
        return dict(json.loads(output))


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])

"""Times ModelSync with one publisher and several receivers, beside Gloo's broadcast and torch RPC.

The ranks are processes on this machine. With --megabits, each is a host of its own behind a capped link,
which needs root, `ip` and `tc`.
"""

import argparse
import json
import os
import secrets
import socket
import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from hosts import INTERFACE, make_hosts

RANK_PROGRAM = Path(__file__).with_name("sync_weights_rank.py")
LIMIT_SECONDS = 1800


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def measure(settings: argparse.Namespace) -> dict[str, list[dict[str, float]]]:
    """Returns the rounds of each contender."""
    size = 1 + settings.receivers
    interface = INTERFACE if settings.megabits else "lo"
    variables = {name: value for name, value in os.environ.items() if not name.startswith("TENSORCALL_")} | {
        "WORLD_SIZE": str(size),
        "MASTER_PORT": str(free_port()),
        "TENSORCALL_TOKEN": secrets.token_hex(16),
        "GLOO_SOCKET_IFNAME": interface,
        "TP_SOCKET_IFNAME": interface,
        "OMP_NUM_THREADS": "1",
    }
    if settings.transports:
        variables["TENSORCALL_TRANSPORTS"] = settings.transports
    command = [sys.executable, str(RANK_PROGRAM), json.dumps(vars(settings))]
    with ExitStack() as cleanup:
        hosts = cleanup.enter_context(make_hosts(size, settings.megabits)) if settings.megabits else []
        ranks = []
        for rank in range(size):
            process = subprocess.Popen(
                hosts[rank].command(*command) if hosts else command,
                env=variables
                | {"RANK": str(rank), "MASTER_ADDR": hosts[0].address if hosts else "127.0.0.1"},
                stdout=subprocess.PIPE if rank == 0 else None,
            )
            ranks.append(cleanup.enter_context(process))
            cleanup.callback(process.kill)
        output, _ = ranks[0].communicate(timeout=LIMIT_SECONDS)
        if ranks[0].returncode != 0:
            sys.exit("rank 0 has failed")
        return dict(json.loads(output))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--receivers", type=int, default=6)
    parser.add_argument("--mebibytes", type=int, default=512, help="the size of the model, in bfloat16")
    parser.add_argument("--tensors", type=int, nargs="+", default=[300], help="the same bytes in so many")
    parser.add_argument(
        "--changed", type=float, default=0.02, help="the share of elements that a step changes"
    )
    parser.add_argument("--megabits", type=int, help="each link's rate, in each direction")
    parser.add_argument("--transports", help="such as tcp, in place of the default")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peers", nargs="*", default=["gloo", "rpc"], choices=["gloo", "rpc"])
    parser.add_argument("--json", action="store_true", help="print every round, and no table")
    settings = parser.parse_args()
    results = measure(settings)
    if settings.json:
        print(json.dumps(results))
        return
    columns = {
        "seconds": ("seconds", "{:.3f}"),
        "publish": ("of which publish", "{:.3f}"),
        "sent": ("the publisher sends", "{:.3f}x"),
        "publisher_memory": ("its extra memory", "{:.2f}x"),
        "receiver_memory": ("a receiver's", "{:.2f}x"),
    }
    print("| | " + " | ".join(title for title, _ in columns.values()) + " |")
    print("|---|" + "--:|" * len(columns))
    for name, rounds in results.items():
        cells = (
            form.format(statistics.median(each[key] for each in rounds)) if key in rounds[0] else ""
            for key, (_, form) in columns.items()
        )
        print(f"| {name} | " + " | ".join(cells) + " |")


if __name__ == "__main__":
    main()

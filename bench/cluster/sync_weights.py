"""Times ModelSync with one publisher and several receivers, beside Gloo's broadcast and torch RPC.

The ranks are processes on this machine. With --megabits, each is a host of its own behind a capped link,
which needs root, `ip` and `tc`.
"""

import argparse
import json
import statistics
from pathlib import Path

from hosts import make_hosts
from ranks import Results, run_ranks

RANK_PROGRAM = Path(__file__).with_name("sync_weights_rank.py")


def measure(settings: argparse.Namespace) -> Results:
    size = 1 + settings.receivers
    variables = {"TENSORCALL_TRANSPORTS": settings.transports} if settings.transports else {}
    if not settings.megabits:
        return run_ranks(RANK_PROGRAM, settings, [None] * size, variables)
    with make_hosts(size, settings.megabits) as hosts:
        return run_ranks(RANK_PROGRAM, settings, hosts, variables)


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

"""Times `broadcast` and `call_all` on capped links, beside one plain transfer and Gloo's broadcast.

The hosts are network namespaces on one bridge, so this needs root, `ip` and `tc`. Keep the rate so low that
the links are the limit, and not this machine's cores.
"""

import argparse
import json
import statistics
from pathlib import Path

from hosts import MOST_HOSTS, make_hosts
from ranks import Results, run_ranks

RANK_PROGRAM = Path(__file__).with_name("broadcast_rank.py")


def measure(settings: argparse.Namespace) -> Results:
    with make_hosts(settings.hosts, settings.megabits) as hosts:
        places = [host for host in hosts for _ in range(settings.ranks_per_host)]
        return run_ranks(RANK_PROGRAM, settings, places, {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=8, choices=range(2, MOST_HOSTS + 1), metavar="N")
    parser.add_argument("--ranks-per-host", type=int, default=1)
    parser.add_argument("--megabits", type=int, default=200, help="each link's rate, in each direction")
    parser.add_argument("--mebibytes", type=int, default=32, help="the size of the value")
    parser.add_argument("--rounds", type=int, default=5, help="after one that opens the connections")
    parser.add_argument("--no-gloo", action="store_true")
    parser.add_argument("--faults", action="store_true", help="then kill one relay and freeze another")
    parser.add_argument("--json", action="store_true", help="print every round, and no table")
    settings = parser.parse_args()
    if settings.faults and settings.hosts < 5:
        parser.error("--faults needs 5 hosts")
    results = measure(settings)
    if settings.json:
        print(json.dumps(results))
        return
    medians = {
        name: {key: statistics.median(each[key] for each in rounds) for key in rounds[0]}
        for name, rounds in results.items()
    }
    print("| | seconds | to one transfer | the root's host sends | the most that a host receives |")
    print("|---|---|---|---|---|")
    for name, row in medians.items():
        ratio = row["seconds"] / medians["one transfer"]["seconds"]
        print(
            f"| {name} | {row['seconds']:.3f} | {ratio:.2f}x | {row['sent']:.2f}x | {row['received']:.2f}x |"
        )


if __name__ == "__main__":
    main()

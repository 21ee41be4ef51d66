"""Sends 64 MiB tensors between two network namespaces, beside iperf3 and UCX. It needs root.

Usage: .venv/bin/python bench/cluster/lanes.py [--cap MBIT] [--rounds N]
"""

import argparse
import json
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from hosts import INTERFACE, Host, make_hosts

import tensorcall as tc

SIZE = 64 << 20
# The sender dials from these ports, and each has a class of its own.
SOURCE_PORTS = range(40000, 40256)

Figures = dict[str, float]


def cap_each_flow(sender: Host, megabits: int) -> None:
    rules = [f"qdisc add dev {INTERFACE} root handle 1: htb"]
    limits = f"rate {megabits}mbit burst 128k cburst 128k quantum 200000"
    for number, port in enumerate(SOURCE_PORTS, 1):
        place = f"dev {INTERFACE} parent 1:"
        rules.append(f"class add {place} classid 1:{number} htb {limits}")
        rules.append(f"filter add {place} prio 1 u32 match ip sport {port} 0xffff flowid 1:{number}")
    sender.run("tc", "-batch", "-", stdin="\n".join(rules))
    sender.run("tee", "/proc/sys/net/ipv4/ip_local_port_range", stdin=f"{SOURCE_PORTS[0]} {SOURCE_PORTS[-1]}")


def between(hosts: list[Host], server: list[object], client: list[object], port: int | None = None) -> str:
    """What the client prints. With a port, it starts once the server listens there."""
    with hosts[1].start(*server, stdout=subprocess.DEVNULL) as process:
        while port and process.poll() is None and not hosts[1].run("ss", "-Hltn", f"sport = {port}"):
            time.sleep(0.02)
        return hosts[0].run(*client)


def iperf(hosts: list[Host], flows: int) -> Figures:
    client: list[object] = ["iperf3", "-c", hosts[1].address, "-P", flows, "-t", 1, "-l", "1M", "-J"]
    report = between(hosts, ["iperf3", "-s", "-1"], client, 5201)
    return {"Gb/s": json.loads(report)["end"]["sum_received"]["bits_per_second"] / 1e9}


def ucx(hosts: list[Host]) -> Figures:
    segments = [f"UCX_TCP_{way}_SEG_SIZE=256K" for way in ("TX", "RX")]
    program = ["env", "UCX_TLS=tcp", f"UCX_NET_DEVICES={INTERFACE}", *segments, "ucx_perftest"]
    client = [*program, hosts[1].address, "-t", "tag_bw", "-s", SIZE, "-n", 30, "-w", 3, "-f", "-v"]
    report = between(hosts, [*program], client, 13337)
    return {"Gb/s": float(report.split()[-1].split(",")[5]) * (1 << 20) * 8 / 1e9}


def tensorcall(hosts: list[Host], tls: bool, has_lanes: bool) -> Figures:
    program = [
        "env",
        "WORLD_SIZE=2",
        f"MASTER_ADDR={hosts[0].address}",
        *([] if tls else ["TENSORCALL_TLS=0"]),
    ]
    program += [sys.executable, __file__, "--rank"]
    figures: Figures = json.loads(
        between(hosts, [*program, 1], [*program, 0, *([] if has_lanes else ["--no-lanes"])])
    )
    return figures


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def ping_until(agent: tc.ProcessGroupAgent, is_over: Callable[[], bool]) -> float:
    times = []
    while not is_over():
        times.append(seconds_of(lambda: agent.call(1, "last", b"12345678")))
        time.sleep(0.002)
    return statistics.median(times) * 1e6


def measure(agent: tc.ProcessGroupAgent, has_lanes: bool) -> Figures:
    """Without lanes means that a firewall refuses further connections, so that the first carries it all."""
    tensor = np.arange(SIZE // 8)
    agent.call(1, "last", b"1")

    def send() -> None:
        if agent.call(1, "last", tensor) != tensor[-1]:
            raise RuntimeError("the tensor did not arrive")

    if not has_lanes:
        run_here = partial(subprocess.run, check=True)
        chain = "chain out { type filter hook output priority 0; tcp flags syn reject with tcp reset; }"
        run_here(["nft", f"table ip lanes {{ {chain}; }}"])
        send()
        time.sleep(2)
        run_here(["nft", "delete table ip lanes"])
    send()
    times = [seconds_of(send)]
    while sum(times) < 1:
        times.append(seconds_of(send))
    sender = threading.Thread(target=lambda: [seconds_of(send) for _ in range(len(times) // 2 + 1)])
    sender.start()
    beside = ping_until(agent, lambda: not sender.is_alive())
    lanes = len(agent.stats(1).lanes)
    end = time.monotonic() + 0.2
    return {
        "Gb/s": SIZE * 8 / statistics.median(times) / 1e9,
        "lanes": lanes,
        "µs of a small call beside it": beside,
        "µs alone": ping_until(agent, lambda: time.monotonic() > end),
    }


def compare(cap: int | None, rounds: int) -> None:
    contenders: dict[str, Callable[[list[Host]], Figures]] = {
        "iperf3, 1 flow": partial(iperf, flows=1),
        "iperf3, 8 flows": partial(iperf, flows=8),
        "tensorcall": partial(tensorcall, tls=True, has_lanes=True),
    }
    if not cap:
        contenders |= {
            "tensorcall, no lanes": partial(tensorcall, tls=True, has_lanes=False),
            "tensorcall, no TLS": partial(tensorcall, tls=False, has_lanes=True),
            "tensorcall, no TLS or lanes": partial(tensorcall, tls=False, has_lanes=False),
            "UCX over TCP": ucx,
        }
    with make_hosts(2) as hosts:
        if cap:
            cap_each_flow(hosts[0], cap)
        results = [{name: contender(hosts) for name, contender in contenders.items()} for _ in range(rounds)]
    for name, units in results[0].items():
        medians = (f"{statistics.median(each[name][unit] for each in results):.4g} {unit}" for unit in units)
        print(f"{name:28} {', '.join(medians)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cap", type=int, help="of each flow, in Mb/s (default: none)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--no-lanes", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rank is None:
        compare(arguments.cap, arguments.rounds)
        return
    agent = tc.ProcessGroupAgent(rank=arguments.rank)
    agent.serve(lambda items: int(items[-1]), name="last")
    with agent:
        if agent.rank == 0:
            print(json.dumps(measure(agent, not arguments.no_lanes)))


if __name__ == "__main__":
    main()

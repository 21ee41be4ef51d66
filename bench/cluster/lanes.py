"""Sends 64 MiB tensors between two network namespaces, beside iperf3 and UCX. It needs root.

Usage: .venv/bin/python bench/cluster/lanes.py [--cap MBIT] [--rounds N]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np

import tensorcall as tc

SIZE = 64 << 20
HOSTS = ["10.77.0.1", "10.77.0.2"]
NAMESPACES = [f"tensorcall-lanes-{os.getpid()}-{side}" for side in range(2)]
# The sender dials from these ports, and each has a class of its own.
SOURCE_PORTS = range(40000, 40256)

Figures = dict[str, float]


def command(side: int, *words: object) -> list[str]:
    return ["ip", "netns", "exec", NAMESPACES[side], *map(str, words)]


def run(side: int, *words: object, stdin: str | None = None) -> str:
    return subprocess.run(
        command(side, *words), input=stdin, check=True, capture_output=True, text=True
    ).stdout


@contextmanager
def network(cap: int | None) -> Iterator[None]:
    with ExitStack() as cleanup:
        for name in NAMESPACES:
            subprocess.run(["ip", "netns", "add", name], check=True)
            cleanup.callback(subprocess.run, ["ip", "netns", "delete", name], check=True)
        run(0, *f"ip link add eth0 type veth peer name eth0 netns {NAMESPACES[1]}".split())
        for side, host in enumerate(HOSTS):
            run(
                side,
                "ip",
                "-batch",
                "-",
                stdin=f"link set lo up\naddress add {host}/24 dev eth0\nlink set eth0 up",
            )
        if cap:
            rules = ["qdisc add dev eth0 root handle 1: htb"]
            for number, port in enumerate(SOURCE_PORTS, 1):
                rules.append(
                    f"class add dev eth0 parent 1: classid 1:{number} htb rate {cap}mbit burst 128k cburst 128k"
                )
                rules.append(
                    f"filter add dev eth0 parent 1: prio 1 u32 match ip sport {port} 0xffff flowid 1:{number}"
                )
            run(0, "tc", "-batch", "-", stdin="\n".join(rules))
            run(
                0,
                "tee",
                "/proc/sys/net/ipv4/ip_local_port_range",
                stdin=f"{SOURCE_PORTS[0]} {SOURCE_PORTS[-1]}",
            )
        yield


def between(server: list[object], client: list[object], port: int | None = None) -> str:
    """What the client prints. With a port, it starts once the server listens there."""
    with subprocess.Popen(command(1, *server), stdout=subprocess.DEVNULL) as process:
        try:
            while port and process.poll() is None and not run(1, "ss", "-Hltn", f"sport = {port}"):
                time.sleep(0.02)
            return run(0, *client)
        finally:
            process.kill()


def iperf(flows: int) -> Figures:
    report = between(
        ["iperf3", "-s", "-1"], ["iperf3", "-c", HOSTS[1], "-P", flows, "-t", 1, "-l", "1M", "-J"], 5201
    )
    return {"Gb/s": json.loads(report)["end"]["sum_received"]["bits_per_second"] / 1e9}


def ucx() -> Figures:
    program = ["env", "UCX_TLS=tcp", "UCX_NET_DEVICES=eth0", "ucx_perftest"]
    report = between(
        [*program], [*program, HOSTS[1], "-t", "tag_bw", "-s", SIZE, "-n", 30, "-w", 3, "-f", "-v"], 13337
    )
    return {"Gb/s": float(report.split()[-1].split(",")[5]) * (1 << 20) * 8 / 1e9}


def tensorcall(tls: bool, has_lanes: bool) -> Figures:
    program = ["env", "WORLD_SIZE=2", f"MASTER_ADDR={HOSTS[0]}", *([] if tls else ["TENSORCALL_TLS=0"])]
    program += [sys.executable, __file__, "--rank"]
    figures: Figures = json.loads(
        between([*program, 1], [*program, 0, *([] if has_lanes else ["--no-lanes"])])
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
    sender = threading.Thread(target=lambda: [send() for _ in range(len(times) // 2 + 1)])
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
    contenders: dict[str, Callable[[], Figures]] = {
        "iperf3, 1 flow": partial(iperf, 1),
        "iperf3, 8 flows": partial(iperf, 8),
        "tensorcall": partial(tensorcall, tls=True, has_lanes=True),
    }
    if not cap:
        contenders |= {
            "tensorcall, no lanes": partial(tensorcall, tls=True, has_lanes=False),
            "tensorcall, no TLS": partial(tensorcall, tls=False, has_lanes=True),
            "tensorcall, no TLS or lanes": partial(tensorcall, tls=False, has_lanes=False),
            "UCX over TCP": ucx,
        }
    with network(cap):
        results = [{name: contender() for name, contender in contenders.items()} for _ in range(rounds)]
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
        return compare(arguments.cap, arguments.rounds)
    agent = tc.ProcessGroupAgent(rank=arguments.rank)
    agent.serve(lambda items: int(items[-1]), name="last")
    with agent:
        if agent.rank == 0:
            print(json.dumps(measure(agent, not arguments.no_lanes)))


if __name__ == "__main__":
    main()

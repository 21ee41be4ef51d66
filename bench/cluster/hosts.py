"""Hosts for a benchmark between machines: network namespaces on one bridge. It needs root, `ip` and `tc`."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

INTERFACE = "eth0"
MOST_HOSTS = 254


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str

    def command(self, *words: object) -> list[str]:
        return ["ip", "netns", "exec", self.namespace, *map(str, words)]

    def run(self, *words: object, stdin: str | None = None) -> str:
        """Returns what the command prints."""
        return subprocess.run(
            self.command(*words), input=stdin, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    @contextmanager
    def start(self, *words: object, **options: Any) -> Iterator["subprocess.Popen[str]"]:
        """The options are those of `Popen`. The process is killed at the end, if it still runs."""
        with subprocess.Popen(self.command(*words), text=True, **options) as process:
            try:
                yield process
            finally:
                process.kill()

    def sent_bytes(self) -> int:
        return int(self.run("cat", counter_path("tx")))

    def received_bytes(self) -> int:
        return int(self.run("cat", counter_path("rx")))


def counter_path(direction: str) -> str:
    """Where a process on a host reads the bytes of its link, with their headers. It is "tx" or "rx"."""
    return f"/sys/class/net/{INTERFACE}/statistics/{direction}_bytes"


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)


@contextmanager
def make_hosts(count: int, megabits: int | None = None) -> Iterator[list[Host]]:
    """Host N has the address 10.9.0.N+1, and may send and receive at that rate.

    Two hosts with no cap are joined directly, which saves the processor time that a bridge takes.
    """
    if not 2 <= count <= MOST_HOSTS:
        raise ValueError(f"there can be 2 to {MOST_HOSTS} hosts, and not {count}")
    prefix = f"tensorcall-{os.getpid()}"
    switch = f"{prefix}-switch"
    hosts = [Host(f"{prefix}-{number}", f"10.9.0.{number + 1}") for number in range(count)]
    with ExitStack() as cleanup:
        for namespace in switch, *(host.namespace for host in hosts):
            _run(f"ip netns add {namespace}")
            cleanup.callback(_run, f"ip netns delete {namespace}")
        cable = f"type veth peer name {INTERFACE} netns"
        if count == 2 and not megabits:
            _run(f"ip -n {hosts[0].namespace} link add {INTERFACE} {cable} {hosts[1].namespace}")
        else:
            _run(f"ip -n {switch} link add br0 up type bridge")
            for number, host in enumerate(hosts):
                _run(f"ip -n {switch} link add port{number} up master br0 {cable} {host.namespace}")
        for number, host in enumerate(hosts):
            _run(f"ip -n {host.namespace} address add {host.address}/24 dev {INTERFACE}")
            _run(f"ip -n {host.namespace} link set {INTERFACE} up")
            _run(f"ip -n {host.namespace} link set lo up")
            if megabits:
                cap = f"root tbf rate {megabits}mbit burst {max(128, megabits // 4)}kb latency 20ms"
                _run(f"tc -n {host.namespace} qdisc add dev {INTERFACE} {cap}")
                _run(f"tc -n {switch} qdisc add dev port{number} {cap}")
        yield hosts

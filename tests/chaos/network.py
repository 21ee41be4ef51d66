"""Hosts in network namespaces on one bridge, and what can go wrong between them. For use in the sandbox."""

import itertools
import subprocess
from collections.abc import Callable, Iterable
from dataclasses import dataclass

Heal = Callable[[], object]

serial_numbers = itertools.count()


@dataclass
class Host:
    namespace: str
    address: str

    @classmethod
    def create(cls, address: str = "") -> "Host":
        host = cls(f"host{next(serial_numbers)}", address)
        subprocess.run(["ip", "netns", "add", host.namespace], check=True)
        host.ip("link set lo up")
        return host

    def command(self, *words: str) -> list[str]:
        return ["nsenter", f"--net=/run/netns/{self.namespace}", *words]

    def run(self, *words: str, stdin: str = "") -> str:
        return subprocess.check_output(self.command(*words), input=stdin, text=True)

    def ip(self, *commands: str) -> None:
        self.run("ip", "-batch", "-", stdin="\n".join(commands))

    def attach(self, other: "Host", settings: str = "") -> None:
        """Wires the other's eth0 to an interface here, which is named after it."""
        self.ip(
            f"link add name {other.namespace} type veth peer name eth0 netns {other.namespace}",
            f"link set {other.namespace} up {settings}",
        )
        other.ip(f"address add {other.address}/24 dev eth0", "link set eth0 up")

    def add_rules(self, family: str, kind: str, hook: str, *rules: str) -> Heal:
        table = f"table {family} rules{next(serial_numbers)}"
        chain = f"chain only {{ type {kind} hook {hook} priority 0; {'; '.join(rules)}; }}"
        self.run("nft", f"{table} {{ {chain}; }}")
        return lambda: self.run("nft", f"delete {table}")

    def reset_connections(self, to: "Host | None" = None) -> int:
        """Both ends see an error. Returns how many there were."""
        only = ["dst", to.address] if to else []
        return len(self.run("ss", "-HKtn", "state", "established", *only).splitlines())


def any_of(hosts: Iterable[Host]) -> str:
    return f"{{ {', '.join(host.address for host in hosts)} }}"


class Network:
    """Packets are dropped on the bridge, so that their senders get no sign of it."""

    def __init__(self, size: int) -> None:
        self.switch = Host.create()
        self.switch.ip("link add name bridge0 type bridge", "link set bridge0 up")
        self.hosts: list[Host] = []
        for _ in range(size):
            self.add_host()

    def add_host(self) -> Host:
        host = Host.create(f"10.0.0.{len(self.hosts) + 1}")
        self.switch.attach(host, "master bridge0")
        self.hosts.append(host)
        return host

    def add_host_behind_nat(self) -> Host:
        """What the others send to its own address reaches its router, which drops it."""
        router, host = self.add_host(), Host.create("10.0.1.2")
        router.attach(host)
        router.ip(f"address add 10.0.1.1/24 dev {host.namespace}")
        router.run("tee", "/proc/sys/net/ipv4/ip_forward", stdin="1")
        router.add_rules("ip", "nat", "postrouting", "oifname eth0 masquerade")
        router.add_rules("ip", "filter", "forward", "iifname eth0 ct state != { established, related } drop")
        host.ip("route add default via 10.0.1.1")
        for outsider in self.hosts[:-1]:
            outsider.ip(f"route add 10.0.1.0/24 via {router.address}")
        return host

    def drop(self, these: list[Host], those: list[Host], percent: int = 100, one_way: bool = False) -> Heal:
        chance = f"numgen random mod 100 < {percent}" if percent < 100 else ""
        ways = [(these, those)] if one_way else [(these, those), (those, these)]
        rules = [f"ip saddr {any_of(a)} ip daddr {any_of(b)} {chance} drop" for a, b in ways]
        return self.switch.add_rules("bridge", "filter", "forward", *rules)

    def throttle(self, bytes_per_second: int) -> None:
        """Limits what each host receives."""
        for host in self.hosts:
            bucket = f"tbf rate {bytes_per_second}bps burst 16kb latency 50ms"
            self.switch.run("tc", *f"qdisc add dev {host.namespace} root {bucket}".split())

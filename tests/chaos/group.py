"""The processes of one group, each a chaos_rank on a host of a test network."""

import os
import select
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from check import NO_MEMBER
from journal import Life
from network import Host

# For anything that must happen, however slow the machine.
WAIT_LIMIT = 60


class StuckError(Exception):
    pass


def eventually(obstacle: Callable[[], str | None]) -> None:
    """Asks what is still wrong, until nothing is."""
    deadline = time.monotonic() + WAIT_LIMIT
    while problem := obstacle():
        if time.monotonic() > deadline:
            raise StuckError(f"after {WAIT_LIMIT} s, {problem}")
        time.sleep(0.05)


class Rank:
    """One process. rank.cpp lists what it can be asked."""

    def __init__(self, life: Life, journal: Path, command: list[str], environment: dict[str, str]) -> None:
        self.life, self.name, self.journal = life, life.name, journal
        # NAME:RANK:INCARNATION, once it has joined.
        self.member = ""
        with journal.open("ab") as file:
            pipe = subprocess.PIPE
            self.process = subprocess.Popen(command, 0, env=environment, stdin=pipe, stdout=pipe, stderr=file)

    def is_running(self) -> bool:
        return self.process.poll() is None

    def has_joined(self) -> bool:
        if not self.member and select.select([self.process.stdout], [], [], 0)[0]:
            self.member = self.process.stdout.readline().decode().strip()
        return bool(self.member)

    def ask(self, *words: object) -> str:
        question = " ".join(map(str, words))
        try:
            self.process.stdin.write(f"{question}\n".encode())
            ready = select.select([self.process.stdout], [], [], 2 * WAIT_LIMIT)[0]
        except BrokenPipeError:
            ready = []
        if not ready or not (answer := self.process.stdout.readline()):
            raise StuckError(f"{self.life} did not answer '{question}'")
        return answer.decode().strip()

    def call(
        self, peer: "Rank", size: int = 0, reply_size: int = 0, timeout: float = WAIT_LIMIT
    ) -> str | None:
        """Returns what went wrong, if anything did."""
        outcome = self.ask("call", peer.name, size, reply_size, timeout)
        worked = outcome.startswith("outcome=result") and f" from={peer.life.number} " in outcome
        return None if worked else f"{self.life} cannot call {peer.life}: {outcome}"

    def freeze(self) -> None:
        self.life.freezes.append((time.monotonic(), float("inf")))
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self.process.send_signal(signal.SIGCONT)
        self.life.freezes[-1] = (self.life.freezes[-1][0], time.monotonic())

    def kill(self) -> None:
        self.life.killed_at = time.monotonic()
        self.process.kill()
        self.process.wait()

    def shut_down(self) -> None:
        self.process.stdin.close()

    def bury(self) -> Life:
        self.process.stdin.close()
        self.process.stdout.close()
        self.life.status = self.process.returncode
        return self.life.read(self.journal.read_text(errors="replace"))


class Group:
    """A seat for each of `hosts`. In an elastic group, only seat 0 asks for its rank."""

    def __init__(
        self,
        hosts: list[Host],
        folder: Path,
        *,
        elastic: bool,
        seed: int = 0,
        rate: float = 0,
        **settings: object,
    ) -> None:
        self.hosts, self.folder, self.elastic, self.traffic = hosts, folder, elastic, [str(seed), str(rate)]
        self.names = [f"w{seat}" for seat in range(len(hosts))]
        self.settings = {"elastic": elastic, "token": os.urandom(16).hex(), **settings}
        # By seat, beyond those of all.
        self.own_settings: dict[int, dict[str, object]] = {}
        # The latest process of each seat that has had one.
        self.ranks: dict[int, Rank] = {}
        # Seats that are to stay without a new process.
        self.vacant: set[int] = set()
        self.started: list[Rank] = []

    def add_seat(self, host: Host) -> None:
        self.hosts.append(host)
        self.names.append(f"w{len(self.names)}")

    def tend(self) -> None:
        """Starts those that are missing, as a job's supervisor would. Raises StuckError after a crash."""
        for seat in range(len(self.hosts)):
            if rank := self.ranks.get(seat):
                if rank.is_running():
                    continue
                if not rank.life.killed_at and rank.process.returncode not in (0, NO_MEMBER):
                    raise StuckError(f"{rank.life} has exited")
            if seat not in self.vacant:
                self.start(seat)

    def start(self, seat: int) -> None:
        life = Life(len(self.started) + 1, self.names[seat])
        ours = ("TENSORCALL_", "MASTER_", "RANK", "WORLD_SIZE", "SLURM_", "OMPI_", "PMI_")
        environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        environment |= {"MASTER_ADDR": self.hosts[0].address, "WORLD_SIZE": str(len(self.hosts))}
        if seat == 0 or not self.elastic:
            environment["RANK"] = str(seat)
        for name, value in (self.settings | self.own_settings.get(seat, {})).items():
            environment[f"TENSORCALL_{name.upper()}"] = str(value)
        words = [os.environ["CHAOS_RANK"], life.name, str(life.number), *self.traffic, *self.names]
        journal = self.folder / f"{life.name}-{life.number}.log"
        self.ranks[seat] = Rank(life, journal, self.hosts[seat].command(*words), environment)
        self.started.append(self.ranks[seat])

    def present(self) -> list[Rank]:
        return [rank for seat, rank in self.ranks.items() if seat not in self.vacant]

    def disagreement(self) -> str | None:
        self.tend()
        for rank in self.present():
            if rank.process.stdin.closed:
                return f"{rank.life} has not shut down"
            if not rank.has_joined():
                return f"{rank.life} has not joined"
        truth = sorted(rank.member for rank in self.present())
        for rank in self.present():
            for view in ("members", "watched"):
                if (seen := rank.ask(view).split()) != truth:
                    return f"'{view}' on {rank.life} is wrong about {sorted(set(seen) ^ set(truth))}"
        return None

    def broken_pair(self) -> str | None:
        calls = (one.call(other, timeout=10) for one in self.present() for other in self.present())
        return next(filter(None, calls), None)

    def settle(self) -> None:
        """Waits until all agree on the members, and each can call each."""
        eventually(lambda: self.disagreement() or self.broken_pair())

    def shut_down(self) -> None:
        """Has all begin."""
        for rank in self.present():
            rank.shut_down()
        self.vacant = set(self.ranks)

    def straggler(self) -> str | None:
        return next((f"{rank.life} has not shut down" for rank in self.started if rank.is_running()), None)

    def bury(self) -> list[Life]:
        """Kills what still runs."""
        for rank in filter(Rank.is_running, self.started):
            rank.kill()
        return [rank.bury() for rank in self.started]

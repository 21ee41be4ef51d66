"""Which faults happen when. It depends on the seed and the options alone."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass

RANKS = 8
HEARTBEAT_TIMEOUT = 1.0
EVICTION_TIMEOUT = 1.5
# Shorter than the heartbeat timeout, longer than that, and long enough for an eviction.
DURATIONS = [(0.05, 0.7), (1.3, 2.3), (3.0, 4.0)]
MEAN_GAP = 0.6
# After each round, all must be well again before further faults can hide what is not.
ROUND = 10
LASTING_KILLS = 3

OF_A_PROCESS = ["kill", "kill", "leave", "freeze", "freeze"]
OF_THE_NETWORK = ["reset", "loss", "partition", "one-way partition", "cut between two hosts"]


@dataclass(frozen=True)
class Fault:
    kind: str
    # In seconds, from the start of its round.
    start: float
    end: float
    seat: int = -1
    # Hosts on the two sides.
    these: tuple[int, ...] = ()
    those: tuple[int, ...] = ()
    percent: int = 100

    def __str__(self) -> str:
        where = f"w{self.seat}" if self.seat >= 0 else f"hosts {self.these} to {self.those}"
        return f"{self.kind}: {where}" + (f", {self.percent}%" if self.kind == "loss" else "")


class Schedule:
    def __init__(self, seed: int, faults: int, hosts: int, elastic: bool) -> None:
        self.random, self.hosts = random.Random(seed), hosts
        self.alive = set(range(RANKS))
        self.kinds = self.deal(
            [kind for kind in OF_A_PROCESS if elastic or kind == "freeze"] + OF_THE_NETWORK
        )
        # Nobody comes back to a group of fixed size, so it has only a few kills. Rank 0's is the first.
        lasting = self.random.sample(range(faults), 0 if elastic else min(LASTING_KILLS, (faults + 2) // 3))
        self.is_lasting_kill = (index in lasting for index in itertools.count())

    def deal(self, deck: list[str]) -> Iterator[str]:
        """Even a short run has every kind."""
        while True:
            yield from self.random.sample(deck, len(deck))

    def next_round(self, size: int) -> list[Fault]:
        faults: list[Fault] = []
        start = 0.0
        while len(faults) < min(size, ROUND):
            start += self.random.expovariate(1 / MEAN_GAP)
            if free := sorted(self.alive - {fault.seat for fault in faults if fault.end >= start}):
                faults.append(self.draw(start, free))
        return faults

    def draw(self, start: float, free: list[int]) -> Fault:
        end = start + self.random.uniform(*self.random.choice(DURATIONS))
        # More hangs on rank 0 than on any other.
        seat = self.random.choices(free, [3 if seat == 0 else 1 for seat in free])[0]
        if next(self.is_lasting_kill):
            seat = 0 if 0 in free else seat
            self.alive.remove(seat)
            return Fault("kill", start, start, seat)
        if (kind := next(self.kinds)) in OF_A_PROCESS:
            return Fault(kind, start, end, seat)
        hosts = tuple(self.random.sample(range(self.hosts), self.hosts))
        if kind == "cut between two hosts":
            return Fault(kind, start, end, these=hosts[:1], those=hosts[1:2])
        split = 1 if kind == "reset" else self.random.randrange(1, self.hosts)
        percent = self.random.choice([2, 10, 30]) if kind == "loss" else 100
        return Fault(kind, start, end, these=hosts[:split], those=hosts[split:], percent=percent)

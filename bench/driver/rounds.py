"""Repeats measurements in interleaved rounds, so that a noisy spell hits every contender alike."""

import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Sequence

from driver.programs import PYTHON_SECTIONS, Benchmark, Case, Counters, ProgramError

# These take seconds each and measure no times, so a second round would tell nothing new.
SINGLE_ROUND = {"idle", "instructions", "memory"}
# Their processes take many seconds to start, so they are sampled once and for longer.
SINGLE_ROUND_CONTENDERS = {"monarch", "ray"}
# After the first round, only so many of a contender's settings are measured: the fastest so far.
FINALISTS = 2


class Results:
    def __init__(self) -> None:
        self.rounds: dict[Case, list[Counters]] = defaultdict(list)
        self.failures: dict[str, str] = {}

    def cases(self, section: str) -> list[Case]:
        return [case for case in self.rounds if case.section == section]

    def median(self, case: Case, counter: str) -> float | None:
        rounds = self.rounds.get(case)
        return (
            statistics.median(each[counter] for each in rounds) if rounds and counter in rounds[0] else None
        )

    def ranked(self, section: str, contender: str, size: int) -> list[Case]:
        """A contender's case with each setting that has figures, the fastest first."""
        cases = [case for case in self.cases(section) if (case.contender, case.bytes) == (contender, size)]
        return sorted(
            cases, key=lambda case: self.median(case, "p50_us") or -(self.median(case, "per_s") or 0)
        )

    def outpaced(self, case: Case) -> bool:
        if case.section not in PYTHON_SECTIONS:
            return False
        return case in self.ranked(case.section, case.contender, case.bytes)[FINALISTS:]


class Progress:
    """One line that rewrites itself on a terminal, and elsewhere a line every few seconds."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.step = 0
        self.began = self.shown = time.monotonic()
        self.live = sys.stderr.isatty()

    def advance(self, label: str) -> None:
        self.step += 1
        now = time.monotonic()
        line = f"[{self.step}/{self.steps}, {now - self.began:.0f} s] {label}"
        if self.live:
            print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
        elif self.step == 1 or now - self.shown >= 10:
            self.shown = now
            print(line, file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self.live:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def is_repeated(case: Case) -> bool:
    return case.section not in SINGLE_ROUND and case.contender not in SINGLE_ROUND_CONTENDERS


def place(case: Case) -> tuple[str, int, str]:
    return case.section, case.bytes, "" if case.section in PYTHON_SECTIONS else case.transport


def schedule(benchmarks: Sequence[Benchmark], rounds: int) -> list[Benchmark]:
    """Puts the cases that are compared next to each other, and reverses their order every other round."""
    ordered = sorted(benchmarks, key=lambda each: place(each.result))
    timed = [each for each in ordered if is_repeated(each.result)]
    steps = [each for number in range(rounds) for each in (reversed(timed) if number % 2 else timed)]
    return steps + [each for each in ordered if not is_repeated(each.result)]


def measure(steps: Sequence[Benchmark], seconds: float, results: Results, progress: Progress) -> None:
    """A case that fails is not tried again, and has no figures."""
    for benchmark in steps:
        case = benchmark.result
        progress.advance(str(case))
        if str(case) in results.failures or results.outpaced(case):
            continue
        try:
            counters = benchmark.run(seconds)
        except ProgramError as error:
            results.failures[str(case)] = str(error)
            results.rounds.pop(case, None)
        else:
            results.rounds[case].append(counters)

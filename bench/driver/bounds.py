"""The targets that are about what tensorcall takes from a machine, or from other calls."""

import statistics
from collections.abc import Iterator

from driver.programs import Case
from driver.rounds import Results
from driver.units import format_size
from driver.verdict import Verdict, at_most, not_measured, slowdown, times, under


def warm(results: Results) -> Iterator[Verdict]:
    for case in results.cases("warm"):
        for what, name in ("heap", "allocate"), ("kernel", "make a system call"):
            share, side = max(
                (statistics.median(each[f"{side}_{what}_percent"] for each in results.rounds[case]), side)
                for side in ("client", "server")
            )
            yield under(f"shm, warm 8 B: calls that {name}", share, 1, f"the {side}'s thread")


def instructions(results: Results) -> Iterator[Verdict]:
    goal = 1500
    for case in results.cases("instructions"):
        for side in "client", "server":
            target = f"shm, 8 B: instructions of the {side}"
            if count := results.median(case, f"{side}_instructions"):
                yield at_most(target, count, goal, "a warm call", "")
            else:
                yield not_measured(target, f"at most {goal}", "it takes a perf counter or valgrind")


def pinned(results: Results) -> Iterator[Verdict]:
    for case in results.cases("pinned"):
        ours = results.median(case, "p50_us")
        floor = results.median(Case("pinned", "tcp", "floor_blocking", case.bytes), "p50_us")
        if case.contender == "tensorcall" and ours and floor:
            yield slowdown(f"{case.transport}, one core: time against a blocking socket", ours, floor, 2)


def overtaking(results: Results) -> Iterator[Verdict]:
    for case in results.cases("overtaking"):
        small, large = results.median(case, "p99_us"), results.median(case, "transfer_us")
        if small and large:
            target = f"{case.transport}, beside each {format_size(case.bytes)} {direction(case)}: small p99"
            yield under(target, 100 * small / large, 20, times(small, large))


def unattended(results: Results) -> Iterator[Verdict]:
    for case in results.cases("unattended"):
        if wait := results.median(case, "p99_us"):
            target = f"{case.transport}, a request behind an absent {direction(case)}"
            yield at_most(target, wait / 1000, 2, "p99", " ms")


def idle(results: Results) -> Iterator[Verdict]:
    for case in results.cases("idle"):
        busiest = max(
            each[side] for each in results.rounds[case] for side in ("client_percent", "server_percent")
        )
        yield under(f"{case.transport}, idle: share of a core", busiest, 1, "the busier agent")


def memory(results: Results) -> Iterator[Verdict]:
    cases = results.cases("memory")
    for transport in sorted({case.transport for case in cases}):
        worst, basis = max(
            (each[f"{which}_percent"], f"{which} {direction(case)}, {format_size(case.bytes)}")
            for case in cases
            if case.transport == transport
            for each in results.rounds[case]
            for which in ("first", "later")
        )
        yield at_most(f"{transport}: memory beyond the tensors", worst, 10, f"worst: {basis}", "%")
    for case in results.cases("sparse"):
        if share := results.median(case, "server_memory"):
            yield at_most("sparse: server's memory", share, 1.15, "the table")


def direction(case: Case) -> str:
    return case.contender.removeprefix("tensorcall_")


JUDGES = warm, instructions, pinned, overtaking, unattended, idle, memory

"""The tables of a run, and what tensorcall has to reach in it."""

from collections.abc import Callable, Iterator

from driver.programs import Case
from driver.rounds import Results
from driver.tables import print_table
from driver.units import GIB, MIB, format_size, format_time
from driver.verdict import Verdict, speedup

from gpu_transfer.contenders import CONTENDERS
from gpu_transfer.trial import SECTION

TARGET_SIZE = 256 * MIB
HAND_OVER_SIZE = GIB
LEAST_PERCENT_OF_COPY = 40.0
# Each contender's name in a target, and how many times faster tensorcall must be.
SPEEDUPS = {"host_staging": ("host staging", 20.0), "torch_rpc": ("torch RPC", 1.5)}
# Room for noise. A copy of the largest size would take ten times as long as a call, or more.
MOST_HAND_OVER_GROWTH = 2.0


def sizes_of(results: Results) -> list[int]:
    return sorted({case.bytes for case in results.cases(SECTION)})


def fastest(results: Results, contender: str, size: int) -> Case | None:
    return next(iter(results.ranked(SECTION, contender, size)), None)


def p50(results: Results, contender: str, size: int) -> float | None:
    case = fastest(results, contender, size)
    return results.median(case, "p50_us") if case else None


def verdicts(results: Results) -> list[Verdict]:
    """Leaves out a target whose figures this run does not have."""
    return [*rates(results), *hand_overs(results)]


def rates(results: Results) -> Iterator[Verdict]:
    ours = p50(results, "tensorcall", TARGET_SIZE)
    if not ours:
        return
    prefix = f"GPU, {format_size(TARGET_SIZE)}"
    if floor := p50(results, "floor_copy", TARGET_SIZE):
        percent = 100 * floor / ours
        goal, basis = (
            f"at least {LEAST_PERCENT_OF_COPY:g}%",
            f"{format_time(ours)} against {format_time(floor)}",
        )
        met = percent >= LEAST_PERCENT_OF_COPY
        yield Verdict(f"{prefix}: share of a plain copy's rate", goal, percent, "%", basis, met)
    for contender, (name, least) in SPEEDUPS.items():
        case = fastest(results, contender, TARGET_SIZE)
        if case and (theirs := results.median(case, "p50_us")):
            # A win says little if only the peer's slowest setting worked.
            setting = f" ({case.transport})" if CONTENDERS[contender].is_peer else ""
            yield speedup(f"{prefix}: speed against {name}{setting}", ours, theirs, least)


def hand_overs(results: Results) -> Iterator[Verdict]:
    for name in (name for name, contender in CONTENDERS.items() if contender.hands_over):
        times = {size: time for size in sizes_of(results) if (time := p50(results, name, size))}
        # Only beside a small size would a copy stand out.
        if HAND_OVER_SIZE in times and min(times) <= MIB:
            smallest, *larger = times
            slowest = max(larger, key=times.__getitem__)
            growth = times[slowest] / times[smallest]
            basis = " against ".join(
                f"{format_time(times[size])} at {format_size(size)}" for size in (slowest, smallest)
            )
            target = f"GPU, {name.removeprefix('tensorcall_')}: time as the size grows"
            goal = f"at most {MOST_HAND_OVER_GROWTH:g}x"
            yield Verdict(target, goal, growth, "x", basis, growth <= MOST_HAND_OVER_GROWTH)


def print_figures(results: Results) -> None:
    sizes = sizes_of(results)

    def table(title: str, show: Callable[[Case], str], *, copying_only: bool = False) -> None:
        rows = [
            [name, *(show(case) if (case := fastest(results, name, size)) else "" for size in sizes)]
            for name, contender in CONTENDERS.items()
            if not (copying_only and contender.hands_over)
        ]
        measured = [row for row in rows if any(row[1:])]
        print_table(f"One way on a GPU, {title}", ["", *map(format_size, sizes)], measured)

    def median(case: Case, counter: str) -> float:
        return results.median(case, counter) or 0

    table("p50", lambda case: format_time(median(case, "p50_us")))
    table("p99", lambda case: format_time(median(case, "p99_us")))
    table("the first call at each size", lambda case: format_time(median(case, "first_us")))
    table(
        "rate at p50", lambda case: f"{case.bytes / median(case, 'p50_us') / 1e3:.2f} GB/s", copying_only=True
    )
    table("the path, or the setting that was fastest", lambda case: case.transport)

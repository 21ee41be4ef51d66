"""Chooses, measures and reports. A failure sets the exit status; a missed target does not."""

import json
import os
import platform
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from fnmatch import fnmatchcase

from driver.arguments import Arguments, parse_arguments
from driver.programs import PROGRAMS, Benchmark, ProgramError, list_benchmarks
from driver.rounds import Progress, Results, measure, schedule
from driver.tables import print_results, print_verdicts
from driver.targets import Verdict, verdicts

PINNED_CONTENDERS = {"tensorcall", "floor_blocking"}
PINNED_BYTES = 8


def offered(arguments: Arguments) -> Iterator[Benchmark]:
    for name, remedy in PROGRAMS.items():
        program = arguments.bin / name
        if not program.exists():
            print(f"Skipping {name}, which is not in {arguments.bin}: {remedy}.", file=sys.stderr)
            continue
        for each in list_benchmarks(program, arguments.sizes):
            if each.case.section != "echo" or each.case.bytes in arguments.sizes:
                yield each
        for each in list_benchmarks(program, [PINNED_BYTES]):
            if each.case.section == "echo" and each.case.contender in PINNED_CONTENDERS:
                yield replace(each, pinned=True)


def wanted(benchmark: Benchmark, arguments: Arguments) -> bool:
    case = benchmark.result
    names = case.contender, f"{case.transport}/{case.contender}"
    matches = any(fnmatchcase(name, pattern) for name in names for pattern in arguments.only)
    return matches and case.section in arguments.sections


def records(results: Results, judged: Sequence[Verdict]) -> Iterator[dict[str, object]]:
    for case, rounds in results.rounds.items():
        yield asdict(case) | {name: results.median(case, name) for name in rounds[0]} | {"rounds": rounds}
    for verdict in judged:
        yield {"section": "target"} | asdict(verdict)
    for name, error in results.failures.items():
        yield {"section": "failure", "name": name, "error": error}


def run(arguments: Arguments) -> int:
    benchmarks = list(offered(arguments))
    steps = schedule([each for each in benchmarks if wanted(each, arguments)], arguments.rounds)
    if not steps:
        known = sorted({f"{each.case.transport}/{each.case.contender}" for each in benchmarks})
        print(f"Nothing to measure. The contenders are: {', '.join(known) or 'none'}", file=sys.stderr)
        return 2

    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    cores, load = len(os.sched_getaffinity(0)), os.getloadavg()[0]
    results = Results()
    progress = Progress(len(steps))
    measure(steps, arguments.seconds, results, progress)
    progress.clear()

    judged = verdicts(results)
    print(f"Linux {platform.release()}, {cores} cores, load {load:.2f} at the start.")
    print_results(results)
    print_verdicts(judged)
    arguments.output.write_text("".join(json.dumps(record) + "\n" for record in records(results, judged)))
    print(f"\nEvery round's figures are in {arguments.output}.", flush=True)
    for name, error in results.failures.items():
        print(f"\n{name} failed: {error}", file=sys.stderr)
    return 1 if results.failures else 0


def main() -> int:
    try:
        return run(parse_arguments())
    except (ProgramError, OSError) as error:
        print(f"bench: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130

"""Chooses, measures and reports. A failure sets the exit status; a missed target does not."""

import json
import os
import platform
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from fnmatch import fnmatchcase
from pathlib import Path

from gpu_transfer.gpu import NoGpuError, find_gpu

from driver.arguments import Arguments, parse_arguments
from driver.codec import Cost, measure_codecs, print_codecs
from driver.programs import BUILD_IT, PROGRAMS, PYTHON_SECTIONS, Benchmark, ProgramError, list_benchmarks
from driver.python import Interpreter, python_benchmarks
from driver.rounds import Progress, Results, measure, schedule
from driver.sparse import sparse_benchmarks
from driver.tables import print_results, print_verdicts
from driver.targets import verdicts
from driver.ucx import ucx_benchmarks
from driver.verdict import Verdict

PINNED_CONTENDERS = {"tensorcall", "floor_blocking"}
PINNED_BYTES = 8
OPTIONAL_TRANSPORTS = {"tensorpipe", "ucx"}
NOT_SWEPT = {"tensorcall_give", "floor_blocking"}


def is_built(program: Path, remedy: str) -> bool:
    if not program.exists():
        print(f"Skipping {program.name}, which is not in {program.parent}: {remedy}.", file=sys.stderr)
    return program.exists()


def offered(arguments: Arguments, interpreter: Interpreter) -> Iterator[Benchmark]:
    if set(arguments.sections) - {*PYTHON_SECTIONS, "sparse", "gpu"}:
        yield from offered_by_programs(arguments)
    if "echo" in arguments.sections:
        yield from ucx_benchmarks(arguments.sizes)
    if "sparse" in arguments.sections and is_built(interpreter.python, "run ./dev bench"):
        yield from sparse_benchmarks(arguments.bin / "tensorcall", interpreter, arguments.rows)
    if set(arguments.sections) & set(PYTHON_SECTIONS) and is_built(interpreter.python, "run ./dev bench"):
        layout = arguments.bin / "mobilenet_layout"
        yield from python_benchmarks(
            interpreter, arguments.python_sizes, layout if is_built(layout, BUILD_IT) else None
        )


def offered_by_programs(arguments: Arguments) -> Iterator[Benchmark]:
    for name, remedy in PROGRAMS.items():
        program = arguments.bin / name
        if not is_built(program, remedy):
            continue
        for each in list_benchmarks(program, arguments.sizes):
            case = each.case
            is_swept = case.contender not in NOT_SWEPT and case.transport not in OPTIONAL_TRANSPORTS
            if case.section != "echo" or case.bytes in (arguments.sizes if is_swept else arguments.few_sizes):
                yield each
        for each in list_benchmarks(program, [PINNED_BYTES]):
            case = each.case
            if (
                case.section == "echo"
                and case.contender in PINNED_CONTENDERS
                and case.transport not in OPTIONAL_TRANSPORTS
            ):
                yield replace(each, pinned=True)


def wanted(benchmark: Benchmark, arguments: Arguments) -> bool:
    case = benchmark.result
    names = case.contender, f"{case.transport}/{case.contender}"
    matches = any(fnmatchcase(name, pattern) for name in names for pattern in arguments.only)
    return matches and case.section in arguments.sections


def records(
    results: Results, costs: dict[str, Cost], judged: Sequence[Verdict]
) -> Iterator[dict[str, object]]:
    for case, rounds in results.rounds.items():
        yield asdict(case) | {name: results.median(case, name) for name in rounds[0]} | {"rounds": rounds}
    for name, cost in costs.items():
        yield {"section": "codec", "name": name} | asdict(cost)
    for verdict in judged:
        yield {"section": "target"} | asdict(verdict)
    for name, error in results.failures.items():
        yield {"section": "failure", "name": name, "error": error}


def draw(arguments: Arguments, results: Results) -> None:
    run = arguments.output.absolute()
    picture = run.with_suffix(".png")
    command = [str(arguments.python), "-m", "driver.plot", str(run), str(picture)]
    if subprocess.run(command, cwd=Path(__file__).parents[1]).returncode == 0:
        print(f"The echoes are drawn in {picture}.", flush=True)
    else:
        results.failures["the plot"] = "see above"


def run(arguments: Arguments, interpreter: Interpreter) -> int:
    benchmarks = list(offered(arguments, interpreter))
    steps = schedule([each for each in benchmarks if wanted(each, arguments)], arguments.rounds)
    codec_bench = arguments.bin / "codec_bench"
    with_codecs = "codec" in arguments.sections and is_built(codec_bench, BUILD_IT)
    if not steps and not with_codecs:
        known = sorted({f"{each.result.transport}/{each.result.contender}" for each in benchmarks})
        print(f"Nothing to measure. The contenders are: {', '.join(known) or 'none'}", file=sys.stderr)
        return 2

    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    cores, load = len(os.sched_getaffinity(0)), os.getloadavg()[0]
    results = Results()
    progress = Progress(len(steps) + with_codecs)
    measure(steps, arguments.seconds, results, progress)
    costs = {}
    if with_codecs:
        progress.advance("codec")
        try:
            costs = measure_codecs(codec_bench, arguments.rounds, arguments.seconds)
        except ProgramError as error:
            results.failures["codec"] = str(error)
    progress.clear()

    judged = verdicts(results)
    print(f"Linux {platform.release()}, {cores} cores, load {load:.2f} at the start.")
    print_results(results)
    print_codecs(costs)
    print_verdicts(judged)
    arguments.output.write_text("".join(json.dumps(each) + "\n" for each in records(results, costs, judged)))
    print(f"\nEvery round's figures are in {arguments.output}.", flush=True)
    if len({case.bytes for case in results.cases("echo")}) > 1 and is_built(
        arguments.python, "run ./dev bench"
    ):
        draw(arguments, results)
    for name, reason in results.failures.items():
        print(f"\n{name} failed: {reason}", file=sys.stderr)
    return 1 if results.failures else 0


def run_on_gpu(arguments: Arguments) -> int | None:
    """Returns None if the section is skipped."""
    try:
        find_gpu()
    except NoGpuError as error:
        print(f"Skipping the gpu section, because {error}.", file=sys.stderr)
        return None
    if not is_built(arguments.python, "run ./dev bench"):
        return None
    command = [str(arguments.python), "-m", "gpu_transfer", *arguments.gpu_options]
    return subprocess.run(command, cwd=Path(__file__).parents[1]).returncode


def preload_unpaced(programs: Path) -> None:
    library = programs.parent / "lib/libunpaced.so"
    if is_built(library, BUILD_IT):
        # By name, since LD_PRELOAD splits a path at its spaces.
        for name, first in ("LD_LIBRARY_PATH", str(library.parent)), ("LD_PRELOAD", library.name):
            os.environ[name] = ":".join(filter(None, [first, os.environ.get(name)]))


def run_sections(arguments: Arguments) -> int:
    statuses = []
    if set(arguments.sections) != {"gpu"}:
        preload_unpaced(arguments.bin)
        with Interpreter(arguments.python) as interpreter:
            statuses.append(run(arguments, interpreter))
    if "gpu" in arguments.sections and (status := run_on_gpu(arguments)) is not None:
        statuses.append(status)
    # 2 says that there was nothing to measure, which is no failure if another section had something.
    return max((abs(status) for status in statuses if status != 2), default=2)


def main() -> int:
    arguments = parse_arguments()
    try:
        return run_sections(arguments)
    except (ProgramError, OSError) as error:
        print(f"bench: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130

"""Asks the benchmark programs what they measure, and runs one measurement at a time."""

import json
import os
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

PYTHON_ECHOES = ("python_echo", "python_state_dict", "python_step", "python_replay")
# In these sections a case's transport is one of several settings, of which a contender's best counts.
PYTHON_SECTIONS = (*PYTHON_ECHOES, "python_stream", "python_tensor_stream", "python_batch")

BUILD_IT = "build the target `benchmarks`, as ./dev bench does"

# Each program, and what to do if it is missing.
PROGRAMS = {
    "agent_bench": BUILD_IT,
    "tensorpipe_bench": "install libtensorpipe-dev",
    "thrift_bench": BUILD_IT,
    "grpc_bench": "install libgrpc++-dev, libprotobuf-dev and protobuf-compiler-grpc",
    "floors_bench": BUILD_IT,
}

# Far more than any measurement needs, beyond the time it is told to sample for.
TIMEOUT_S = 120

# Beside its counters, Google Benchmark reports these numbers about every run.
BOOKKEEPING = {
    *("family_index", "per_family_instance_index", "repetitions", "repetition_index"),
    *("threads", "iterations", "real_time", "cpu_time"),
}

Counters = dict[str, float]


class ProgramError(Exception):
    """A program failed, or a benchmark in it did."""


@dataclass(frozen=True)
class Case:
    section: str
    transport: str
    contender: str
    bytes: int

    def __str__(self) -> str:
        return f"{self.section}/{self.transport}/{self.contender}/{self.bytes}"


class Benchmark(Protocol):
    """How to measure a case."""

    @property
    def result(self) -> Case:
        """The case that its figures are reported as."""

    def run(self, seconds: float) -> Counters: ...


@dataclass(frozen=True)
class ProgramBenchmark:
    program: Path
    case: Case
    pinned: bool = False

    @property
    def result(self) -> Case:
        case = self.case
        return Case("pinned", case.transport, case.contender, case.bytes) if self.pinned else case

    def run(self, seconds: float) -> Counters:
        flags = [f"--benchmark_filter=^{self.case}/", f"--bytes={self.case.bytes}", f"--seconds={seconds}"]
        (run,) = run_benchmarks(self.program, flags, TIMEOUT_S + 2 * seconds, pinned=self.pinned)
        return counters_of(run)


def list_benchmarks(program: Path, sizes: Sequence[int]) -> Iterator[ProgramBenchmark]:
    listing = output_of([str(program), "--benchmark_list_tests", f"--bytes={','.join(map(str, sizes))}"])
    for name in listing.split():
        section, transport, contender, size = name.split("/")[:4]
        yield ProgramBenchmark(program, Case(section, transport, contender, int(size)))


def run_benchmarks(
    program: Path, flags: Sequence[str], timeout_s: float, *, pinned: bool = False
) -> list[dict[str, Any]]:
    """Returns the runs of Google Benchmark's JSON report."""
    done = execute([str(program), "--benchmark_format=json", *flags], timeout_s, pinned=pinned)
    try:
        runs: list[dict[str, Any]] = json.loads(done.stdout)["benchmarks"]
    except json.JSONDecodeError:
        raise ProgramError(describe_failure(done)) from None
    errors = [run["error_message"] for run in runs if run.get("error_occurred")]
    if errors or done.returncode != 0:
        raise ProgramError("\n".join([*errors, describe_failure(done)]))
    return runs


def counters_of(run: dict[str, Any]) -> Counters:
    return {
        name: value for name, value in run.items() if isinstance(value, float) and name not in BOOKKEEPING
    }


def output_of(command: Sequence[str]) -> str:
    done = execute(command)
    if done.returncode != 0:
        raise ProgramError(describe_failure(done))
    return done.stdout


def execute(
    command: Sequence[str], timeout_s: float = TIMEOUT_S, *, pinned: bool = False
) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, capture_output=True, text=True, timeout=timeout_s, preexec_fn=pin if pinned else None
        )
    except subprocess.TimeoutExpired:
        raise ProgramError(f"it did not end within {timeout_s:.0f} s") from None


def pin() -> None:
    """Confines this process, and so the server that it starts, to one core."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def describe_failure(done: subprocess.CompletedProcess[str]) -> str:
    return f"{Path(done.args[0]).name} ended with status {done.returncode}\n{done.stderr}".strip()

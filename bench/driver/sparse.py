"""Offers the cases of the sparse step. Each has its contender's setting as the transport."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from driver.programs import TIMEOUT_S, Benchmark, Case, Counters, output_of
from driver.python import Interpreter

ROW_BYTES = 32
# A step takes thousands of times as long as an echo.
LONGER = 20
# The modules python_echo/sparse_*.py say what they mean.
SETTINGS = {
    "tensorcall": ("table", "module"),
    "torch_rpc": ("default", "shm+basic", "uv+cma"),
    "gloo": ("distinct", "repeats"),
}


@dataclass(frozen=True)
class CommandBenchmark:
    command: Path
    result: Case

    def run(self, seconds: float) -> Counters:
        options = [f"--rows={self.result.bytes // ROW_BYTES}", f"--seconds={LONGER * seconds}", "--json"]
        report = json.loads(output_of([str(self.command), "bench", "sparse", *options]))
        memory = report["server_peak_bytes"] / report["table_bytes"]
        return {"steps_per_s": report["steps_per_s"], "server_memory": memory}


@dataclass(frozen=True)
class ScriptBenchmark:
    interpreter: Interpreter
    result: Case

    def run(self, seconds: float) -> Counters:
        return self.interpreter.measure(
            section="sparse",
            contender=self.result.contender,
            setting=self.result.transport,
            layout=[("", "float32", [self.result.bytes // ROW_BYTES, 8])],
            seconds=LONGER * seconds,
            timeout_s=TIMEOUT_S + 2 * LONGER * seconds,
        )


def sparse_benchmarks(command: Path, interpreter: Interpreter, rows: int) -> Iterator[Benchmark]:
    yield CommandBenchmark(command, Case("sparse", "c++", "tensorcall", rows * ROW_BYTES))
    for contender, settings in SETTINGS.items():
        for setting in settings:
            yield ScriptBenchmark(interpreter, Case("sparse", setting, contender, rows * ROW_BYTES))

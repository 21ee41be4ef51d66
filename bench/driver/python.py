"""Offers the cases of the Python sections, and has python_echo measure them."""

import json
import math
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, cast

from python_echo import loopback_only
from python_echo.contenders import CONTENDERS, SERVICES

from driver.programs import TIMEOUT_S, Case, Counters, ProgramError, execute, output_of
from driver.rounds import SINGLE_ROUND_CONTENDERS
from driver.units import MIB

# Each tensor's name, dtype and shape. A lone tensor has an empty name.
Layout = list[tuple[str, str, list[int]]]

FIND_MODULES = "import importlib.util, sys; print(*filter(importlib.util.find_spec, sys.argv[1:]))"
PACKAGES = {"grpc": "grpcio", "monarch": "torchmonarch", "zmq": "pyzmq"}
# The steps in a sample and the numbers in an observation, as in TorchRL's own benchmark. A step has two.
REPLAY_SHAPE = [256, 3 * 86 * 86]
# Such a sample takes tens of milliseconds.
REPLAY_LONGER = 10
# For a rate, which includes filling and emptying a pipeline, and for a contender that has only one round.
LONGER = 5
# The bytes of an item or an observation.
SERVICE_SIZES = {"python_stream": 8, "python_tensor_stream": MIB, "python_batch": 4 * 64}


class Interpreter(ExitStack):
    """One process of python_echo, from the first trial to the end of the `with` block."""

    def __init__(self, python: Path) -> None:
        super().__init__()
        self.python = python

    @cached_property
    def process(self) -> subprocess.Popen[str]:
        process = subprocess.Popen(
            [self.python, "-m", "python_echo", str(os.getpid())],
            cwd=Path(__file__).parents[1],
            # torch's intra-op threads would speed up the floor, and spin on the cores of everyone else.
            env=os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            # Ctrl-C is for the driver alone, which then ends the others.
            start_new_session=True,
        )
        self.callback(process.communicate)
        self.callback(process.terminate)
        return process

    def measure(self, **trial: object) -> Counters:
        with suppress(BrokenPipeError):
            print(json.dumps(trial), file=self.process.stdin, flush=True)
        line = cast(IO[str], self.process.stdout).readline()
        if not line:
            raise ProgramError(f"python_echo ended with status {self.process.wait()}")
        answer = json.loads(line)
        if "error" in answer:
            raise ProgramError(answer["error"])
        return cast(Counters, answer["counters"])


@dataclass(frozen=True)
class PythonBenchmark:
    """Its case has the contender's setting as the transport."""

    interpreter: Interpreter
    result: Case
    layout: Layout

    def run(self, seconds: float) -> Counters:
        if self.result.section == "python_replay":
            seconds *= REPLAY_LONGER
        elif self.result.section in SERVICES or self.result.contender in SINGLE_ROUND_CONTENDERS:
            seconds *= LONGER
        return self.interpreter.measure(
            section=self.result.section,
            contender=self.result.contender,
            setting=self.result.transport,
            layout=self.layout,
            seconds=seconds,
            timeout_s=TIMEOUT_S + 2 * seconds,
        )


def installed_contenders(python: Path) -> Iterator[str]:
    """A name stands for the same library in every section."""
    contenders = {name: each for group in (CONTENDERS, *SERVICES.values()) for name, each in group.items()}
    needs = {name: {"torch", "numpy", contender.needs} for name, contender in contenders.items()}
    found = set(output_of([str(python), "-c", FIND_MODULES, *set.union(*needs.values())]).split())
    for name, modules in needs.items():
        if missing := sorted(PACKAGES.get(module, module) for module in modules - found):
            print(f"Skipping {name} in Python: install {', '.join(missing)} for {python}.", file=sys.stderr)
        elif contenders[name].loopback_only and execute([str(python), loopback_only.__file__]).returncode:
            print(f"Skipping {name} in Python: allow this user to make network namespaces.", file=sys.stderr)
        else:
            yield name


def python_benchmarks(
    interpreter: Interpreter, sizes: Sequence[int], layout_program: Path | None
) -> Iterator[PythonBenchmark]:
    payloads: list[tuple[str, int, Layout]] = [
        ("python_echo", size, [("", "uint8", [size])]) for size in sizes
    ]
    if layout_program:
        rows = [line.split() for line in output_of([str(layout_program)]).splitlines()]
        layout = [(name, dtype, list(map(int, shape))) for name, dtype, _, *shape in rows]
        payloads.append(("python_state_dict", sum(int(row[2]) for row in rows), layout))
    payloads.append(("python_step", 4 * 16 * 32, [("", "float32", [16, 32])]))
    if output_of([str(interpreter.python), "-c", FIND_MODULES, "torchrl"]).strip():
        payloads.append(("python_replay", 2 * 4 * math.prod(REPLAY_SHAPE), [("", "float32", REPLAY_SHAPE)]))
    else:
        print(f"Skipping python_replay: install torchrl for {interpreter.python}.", file=sys.stderr)
    installed = list(installed_contenders(interpreter.python))
    for name in filter(installed.__contains__, CONTENDERS):
        for setting in CONTENDERS[name].settings:
            for section, size, layout in payloads:
                if section not in ("python_step", "python_replay") or CONTENDERS[name].steps:
                    yield PythonBenchmark(interpreter, Case(section, setting, name, size), layout)
    for section, size in SERVICE_SIZES.items():
        for name in filter(installed.__contains__, SERVICES[section]):
            for setting in SERVICES[section][name].settings:
                yield PythonBenchmark(
                    interpreter, Case(section, setting, name, size), [("", "uint8", [size])]
                )

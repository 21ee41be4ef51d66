#!/usr/bin/env python3
"""Runs tensorcall's GPU tests and benchmarks. It needs the driver and PyTorch, and installs nothing."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

BUNDLE = Path(__file__).resolve().parent
# Each step's share of the time. What one leaves goes to the next.
SHARES = {"gpu": 30, "versions": 30, "cpp": 100, "python": 145, "benchmark": 165, "weight_sync": 100}
# Each one's step, and its package.
BENCHMARKS = {"benchmark": "gpu_transfer", "weight_sync": "gpu_weight_sync"}
PARTS = ("cpp", "python", *BENCHMARKS)
# A benchmark's own limit leaves out importing torch and reporting.
BENCHMARK_OVERHEAD_S = 15
# How long a step that is out of time has to report.
GRACE_S = 3
TAIL_LINES, FAILED_TAIL_LINES = 5, 30

SHOW_GPU = """
import sys
from gpu_transfer.gpu import NoGpuError, find_gpu

try:
    gpu = find_gpu()
except NoGpuError as error:
    sys.exit(f"Nothing can run, because {error}. --stand-in rehearses without a GPU.")
print(gpu)
if gpu.is_stand_in and sys.argv[1] != "True":
    sys.exit("That is no GPU. Take it off LD_LIBRARY_PATH, or pass --stand-in.")
"""

SHOW_VERSIONS = """
import pathlib, platform, sys
import numpy, tensorcall, torch

for driver in pathlib.Path("/proc/driver/nvidia").glob("version"):
    print(driver.read_text().splitlines()[0])
print(platform.platform())
print(f"Python {platform.python_version()}, NumPy {numpy.__version__}, tensorcall {tensorcall.__version__}")
print(f"PyTorch {torch.__version__} for CUDA {torch.version.cuda}, with {torch.cuda.device_count()} GPU(s)")
# Otherwise its tests would be skipped, and seem to pass.
if not torch.cuda.is_available():
    sys.exit("This PyTorch cannot use the GPU.")
"""


@dataclass
class Steps:
    output: Path
    variables: dict[str, str]
    # When each must have ended, by time.monotonic().
    deadlines: dict[str, float]
    outcomes: dict[str, tuple[str, float]] = field(default_factory=dict)

    def left(self, name: str) -> float:
        return self.deadlines[name] - time.monotonic()

    def run(self, name: str, command: list[str], *, show_all: bool = False) -> bool:
        print(f"\n=== {name}, for at most {self.left(name):.0f} s", flush=True)
        began, log = time.monotonic(), self.output / f"{name}.log"
        problem = self.execute(name, command, log)
        outcome = f"FAILED: {problem}" if problem else "passed"
        self.outcomes[name] = outcome, round(time.monotonic() - began, 1)
        lines = log.read_text(errors="replace").splitlines()
        tail = FAILED_TAIL_LINES if problem else TAIL_LINES
        print(*(lines if show_all else lines[-tail:]), sep="\n", flush=True)
        return not problem

    def execute(self, name: str, command: list[str], log: Path) -> str | None:
        """Returns what went wrong. Its descendants end with it, so that none holds the GPU."""
        try:
            with log.open("w") as output:
                process = subprocess.Popen(
                    command,
                    cwd=BUNDLE,
                    env=self.variables,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
        except OSError as error:
            return str(error)
        try:
            status = process.wait(self.left(name))
        except subprocess.TimeoutExpired:
            # pytest then prints the failures so far, and where it was.
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_S)
            return "out of time"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        return f"status {status}" if status else None


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("output", nargs="?", type=Path, default=BUNDLE / "results", help="the folder for logs and JSON")
    add("--stand-in", action="store_true", help="rehearse with the tests' stand-in for the driver")
    add(
        "--only", action="append", choices=PARTS, help="run this part, with the others' time; may be repeated"
    )
    add("--limit", type=int, default=570, help="seconds for everything (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.limit <= 0:
        parser.error("--limit takes a positive number of seconds")
    return arguments


def deadlines(parts: list[str], limit_s: float) -> dict[str, float]:
    shares = {name: share for name, share in SHARES.items() if name in parts or name not in PARTS}
    moment, moments = time.monotonic(), {}
    for name, share in shares.items():
        moment += limit_s * share / sum(shares.values())
        moments[name] = moment
    return moments


def unpack_wheels(folder: Path) -> None:
    """The machine may have no pip."""
    for wheel in BUNDLE.glob("wheels/*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            for member in archive.infolist():
                # zipfile drops the permissions, and the package has a program.
                Path(archive.extract(member, folder)).chmod(0o755)


def environment(packages: Path, stand_in: bool) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if name != "STAND_IN_CUDA"}
    folders = filter(None, [packages, BUNDLE / "bench", variables.get("PYTHONPATH")])
    variables["PYTHONPATH"] = os.pathsep.join(map(str, folders))
    if stand_in:
        variables["STAND_IN_CUDA"] = "1"
    # The machine's plugins are for its own pytest. A log must be whole when a step is killed.
    return variables | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONUNBUFFERED": "1"}


def run_steps(steps: Steps, stand_in: bool) -> None:
    with_driver = [sys.executable, "tests/cuda/stand_in/with_driver"]
    # Only PyTorch gets the runtime. It loads the driver, and the C++ suite checks when that happens.
    python = [*with_driver, "--runtime", "stand_in", sys.executable] if stand_in else [sys.executable]
    suite = [*with_driver, "stand_in", "bin/cuda_test"] if stand_in else ["bin/cuda_test"]
    if not steps.run("gpu", [*python, "-c", SHOW_GPU, str(stand_in)]):
        return
    steps.run("versions", [*python, "-c", SHOW_VERSIONS])
    if "cpp" in steps.deadlines:
        steps.run("cpp", suite)
    if "python" in steps.deadlines:
        steps.run("python", [*python, "-m", "pytest", "--verbose", "-p", "no:cacheprovider", "tests/python"])
    for name, package in BENCHMARKS.items():
        if name in steps.deadlines:
            limit = max(steps.left(name) - BENCHMARK_OVERHEAD_S, 1)
            options = [f"--limit={limit:.0f}", f"--output={steps.output / name}.jsonl"]
            steps.run(name, [*python, "-m", package, *options], show_all=True)


def summarise(steps: Steps, stand_in: bool) -> bool:
    print(f"\n=== summary{', of a rehearsal with no GPU' if stand_in else ''}")
    for name, (outcome, seconds) in steps.outcomes.items():
        print(f"{name:11} {seconds:4.0f} s  {outcome}")
    passed = all(outcome == "passed" for outcome, _ in steps.outcomes.values())
    details = {
        name: {"outcome": outcome, "seconds": took} for name, (outcome, took) in steps.outcomes.items()
    }
    summary = {"passed": passed, "stand_in": stand_in, "steps": details}
    (steps.output / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")
    print(f"The logs are in {steps.output}.")
    return passed


def main() -> int:
    arguments = parse_arguments()
    packed, running = (BUNDLE / "python-version").read_text().strip(), "{}.{}".format(*sys.version_info)
    if packed != running:
        sys.exit(
            f"This bundle is for Python {packed}, and {sys.executable} is {running}. Start it as "
            f"`python{packed} {sys.argv[0]}`, or pack another with `./dev gpu-bundle --python {running}`."
        )
    output = arguments.output.resolve()
    output.mkdir(parents=True, exist_ok=True)
    # An earlier run's results must not pass for this one's.
    for name in (
        *(f"{step}.log" for step in SHARES),
        *(f"{step}.jsonl" for step in BENCHMARKS),
        "summary.json",
    ):
        (output / name).unlink(missing_ok=True)
    # A shell has its background jobs ignore Ctrl-C, which the steps would inherit and some tests need.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # As an exception, so that the running step ends too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with tempfile.TemporaryDirectory() as packages:
        variables = environment(Path(packages), arguments.stand_in)
        steps = Steps(output, variables, deadlines(arguments.only or list(PARTS), arguments.limit))
        unpack_wheels(Path(packages))
        run_steps(steps, arguments.stand_in)
    return 0 if summarise(steps, arguments.stand_in) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except OSError as error:
        sys.exit(f"run: {error}")
    except KeyboardInterrupt:
        sys.exit(130)

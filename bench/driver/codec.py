"""Runs codec_bench, whose opening comment explains the names used here, and sums it up."""

import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from driver.programs import TIMEOUT_S, run_benchmarks
from driver.tables import print_table
from driver.units import format_time

MICROSECONDS = {"ns": 1e-3, "us": 1.0, "ms": 1e3, "s": 1e6}


@dataclass(frozen=True)
class Cost:
    time_us: float
    wire_bytes: int | None


def measure_codecs(program: Path, rounds: int, seconds: float) -> dict[str, Cost]:
    # One process has no wake-ups to average out, so far less time than an echo's will do.
    flags = [f"--benchmark_min_time={seconds / 10}", f"--benchmark_repetitions={rounds}"]
    flags.append("--benchmark_enable_random_interleaving=true")
    runs = defaultdict(list)
    report = run_benchmarks(program, flags, TIMEOUT_S + 50 * rounds * seconds)
    for run in sorted(report, key=lambda run: run["family_index"]):
        if run["run_type"] == "iteration":
            runs[run["run_name"]].append(run)
    return {
        name: Cost(
            statistics.median(run["real_time"] * MICROSECONDS[run["time_unit"]] for run in each),
            int(each[0]["wire_bytes"]) if "wire_bytes" in each[0] else None,
        )
        for name, each in runs.items()
    }


def print_codecs(costs: dict[str, Cost]) -> None:
    print_modes(costs)
    print_savings(costs)


def print_modes(costs: dict[str, Cost]) -> None:
    rows = []
    for name, cost in costs.items():
        step, message, mode, *crc = name.split("/")
        if step == "encode" and not crc:
            names = (f"{each}/{message}/{mode}{end}" for end in ("", "/crc") for each in ("encode", "decode"))
            rows.append(
                [message, mode, str(cost.wire_bytes), *(format_time(costs[n].time_us) for n in names)]
            )
    heading = ["message", "mode", "wire bytes", "encode", "decode", "encode with CRC", "decode with CRC"]
    print_table("Each mode's cost", heading, rows, labels=2)


def print_savings(costs: dict[str, Cost]) -> None:
    rows = []
    for name, baseline in costs.items():
        step, message, way, *crc = name.split("/")
        if way == "zip_with_id":
            times = (costs["/".join([step, message, better, *crc])].time_us for better in ("zip", "chosen"))
            saved = (f"{format_time(time)} ({time / baseline.time_us - 1:+.0%})" for time in times)
            rows.append([message, "yes" if crc else "no", format_time(baseline.time_us), *saved])
    heading = ["message", "CRC", "zip, id as a tensor", "zip, id in the preamble", "chosen mode"]
    print_table("Encode, copy and decode, against zipping everything", heading, rows, labels=2)

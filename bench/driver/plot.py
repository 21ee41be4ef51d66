"""Draws a run's echoes against size: python -m driver.plot RUN.jsonl PICTURE. Needs Matplotlib."""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from driver.rivals import RIVALS
from driver.units import format_size

TITLES = {"shm": "Shared memory", "tcp": "TCP on loopback"}
STYLES: dict[str, dict[str, Any]] = {
    "tensorcall": {"color": "#d55e00", "linewidth": 2.5, "zorder": 3},
    "TensorPipe": {"color": "#0072b2"},
    "Thrift": {"color": "#009e73"},
    "gRPC": {"color": "#cc79a7"},
    "UCX": {"color": "#56b4e9"},
    "two memcpy": {"color": "black", "linestyle": ":"},
    "a spinning socket": {"color": "black", "linestyle": ":"},
}


def best_times(records: list[dict[str, Any]], transport: str, name: str) -> dict[int, float]:
    ways = RIVALS.get(name, (name,))
    points = [
        (each["bytes"], each["p50_us"])
        for each in records
        if each["section"] == "echo" and each["transport"] == transport and each["contender"] in ways
    ]
    # The last at each size stays.
    return dict(sorted(points, reverse=True))


def label(axes: Axes, title: str, unit: str) -> None:
    ticks = [8, 256, 8 << 10, 256 << 10, 8 << 20]
    axes.set(title=title, ylabel=unit)
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, list(map(format_size, ticks)))
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)


def draw(records: list[dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(10, 7), layout="constrained")
    for column, (transport, title) in enumerate(TITLES.items(), 1):
        latency, bandwidth = figure.add_subplot(2, 2, column), figure.add_subplot(2, 2, 2 + column)
        for name, style in STYLES.items():
            if times := best_times(records, transport, name):
                sizes = list(times)
                latency.plot(sizes, list(times.values()), label=name, marker=".", **style)
                bandwidth.plot(sizes, [2e-3 * size / times[size] for size in sizes], marker=".", **style)
        label(latency, f"{title}: round trip, lower is better", "median, µs")
        label(bandwidth, f"{title}: bandwidth, higher is better", "both ways, GB/s")
        if latency.lines:
            latency.legend()
    return figure


if __name__ == "__main__":
    run, picture = map(Path, sys.argv[1:])
    draw(list(map(json.loads, run.read_text().splitlines()))).savefig(picture, dpi=110)

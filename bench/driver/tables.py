"""Prints a run's figures as Markdown tables."""

from collections.abc import Callable, Sequence
from functools import partial

from python_echo.contenders import CONTENDERS

from driver.programs import PYTHON_ECHOES, PYTHON_SECTIONS, Case
from driver.rounds import Results
from driver.units import format_rate, format_size, format_time, payload_name
from driver.verdict import Verdict

Column = tuple[str, str, Callable[[float], str]]

LATENCY: list[Column] = [("p50", "p50_us", format_time), ("p99", "p99_us", format_time)]
RATE: Column = ("calls", "calls_per_s", format_rate)
FAIRNESS: Column = ("least served, of the mean", "least_percent", "{:.0f}%".format)
SWITCHES: Column = ("context switches a call", "switches_per_call", "{:.2f}".format)
PERCENT = "{:.2f}%".format

# The title of each section with a row for each case, and each column's heading, counter and format.
LISTS: dict[str, tuple[str, list[Column]]] = {
    "state_dict": ("Echo of a state dict", LATENCY),
    "capture": ("Echo with call_async, of tensors that their sender keeps or borrows", LATENCY),
    "first": (
        "The first large echoes of two processes",
        [("first", "first_us", format_time), ("slowest of 8", "slowest_us", format_time), LATENCY[0]],
    ),
    "pipelined": ("64 calls in flight", [RATE]),
    "crowd": ("16 clients of one server", [RATE, FAIRNESS]),
    "sleeping": (
        "8 callers of a handler that sleeps",
        [RATE, ("handlers at once", "handlers_at_once", "{:.2f}".format), FAIRNESS],
    ),
    "computing": (
        "2 callers of a handler that computes for 200 µs",
        [RATE, ("cores in handlers", "handler_cores", "{:.2f}".format), FAIRNESS],
    ),
    "silence": ("Echo after 10 ms of silence", [*LATENCY, SWITCHES]),
    "silence_1ms": ("Echo after 10 ms of silence, with a handler of 1 ms", [*LATENCY, SWITCHES]),
    "instructions": (
        "Instructions of a warm call",
        [(side, f"{side}_instructions", "{:.0f}".format) for side in ("client", "server")],
    ),
    "scaling": ("Echo of so many tensors, and join of so many ranks", LATENCY[:1]),
    "warm": (
        "Warm calls in which a thread allocates or makes a system call",
        [
            (f"{side}, {what}", f"{side}_{what}_percent", PERCENT)
            for what in ("heap", "kernel")
            for side in ("client", "server")
        ],
    ),
    "pinned": ("Echo with both processes on one core", LATENCY),
    "overtaking": (
        "A small call beside large transfers",
        [*LATENCY, ("one transfer alone", "transfer_us", format_time)],
    ),
    "unattended": ("A request to a thread that has gone away after quick calls", LATENCY),
    "idle": (
        "Idle CPU, as a share of one core",
        [("client", "client_percent", PERCENT), ("server", "server_percent", PERCENT)],
    ),
    "python_stream": ("A stream of small items in Python", [("items", "per_s", format_rate)]),
    "python_tensor_stream": (
        "A stream of tensors in Python",
        [("items", "per_s", format_rate), ("bytes", "bytes_per_s", lambda rate: f"{rate / 1e9:.1f} GB/s")],
    ),
    "python_batch": ("64 callers of a small MLP in Python", [("calls", "per_s", format_rate)]),
    "sparse": (
        "Steps of an embedding table",
        [
            ("steps a second", "steps_per_s", "{:.0f}".format),
            ("server's memory", "server_memory", "{:.3f}x".format),
        ],
    ),
    "memory": (
        "Peak memory beyond the tensors, as a share of one tensor",
        [
            ("first transfer", "first_percent", PERCENT),
            ("later transfers", "later_percent", PERCENT),
            ("left in pools", "pooled_percent", PERCENT),
        ],
    ),
}


def print_table(
    title: str, heading: Sequence[str], rows: Sequence[Sequence[str]], *, labels: int = 1
) -> None:
    """The first `labels` columns are aligned left and the rest right. An empty table prints nothing."""
    if not rows:
        return
    widths = [max(3, *map(len, column)) for column in zip(heading, *rows, strict=True)]
    rule = ["-" * width if i < labels else "-" * (width - 1) + ":" for i, width in enumerate(widths)]
    print(f"\n## {title}\n")
    for row in heading, rule, *rows:
        cells = (cell.ljust(widths[i]) if i < labels else cell.rjust(widths[i]) for i, cell in enumerate(row))
        print(f"| {' | '.join(cells)} |")


def cell(results: Results, case: Case, column: Column) -> str:
    _, counter, show = column
    value = results.median(case, counter)
    return "" if value is None else show(value)


def print_echoes(results: Results) -> None:
    for transport in sorted({case.transport for case in results.cases("echo")}):
        cases = [case for case in results.cases("echo") if case.transport == transport]
        sizes = sorted({case.bytes for case in cases})
        contenders = dict.fromkeys(case.contender for case in cases)
        for column in LATENCY:
            cells = {
                name: [cell(results, Case("echo", transport, name, size), column) for size in sizes]
                for name in contenders
            }
            cells = {name: each for name, each in cells.items() if any(each)}
            rows = list(zip(map(format_size, sizes), *cells.values(), strict=True)) if cells else []
            print_table(f"Echo over {transport}, {column[0]}", ["", *cells], rows)


def print_python_echoes(results: Results) -> None:
    cases = [case for section in PYTHON_ECHOES for case in results.cases(section)]
    payloads = sorted({(case.section, case.bytes) for case in cases})
    heading = ["", *(payload_name(section, size) for section, size in payloads)]

    def row(name: str, show: Callable[[Case], str]) -> list[str]:
        rankings = (results.ranked(section, name, size) for section, size in payloads)
        return [name, *(show(ranked[0]) if ranked else "" for ranked in rankings)]

    names = [name for name in CONTENDERS if any(case.contender == name for case in cases)]
    for column in LATENCY:
        rows = [row(name, partial(cell, results, column=column)) for name in names]
        print_table(f"Echo in Python, {column[0]}", heading, rows)
    rows = [row(name, lambda case: case.transport) for name in names if len(CONTENDERS[name].settings) > 1]
    print_table("Echo in Python, the setting that was fastest", heading, rows)


def print_results(results: Results) -> None:
    print_echoes(results)
    for section, (title, columns) in LISTS.items():
        rows = [
            [case.transport, case.contender, (str if section == "scaling" else format_size)(case.bytes)]
            + [cell(results, case, column) for column in columns]
            for case in results.cases(section)
        ]
        first = "setting" if section in ("sparse", *PYTHON_SECTIONS) else "transport"
        print_table(title, [first, "", "size", *(column[0] for column in columns)], rows, labels=2)
    print_python_echoes(results)


def outcome(verdict: Verdict) -> tuple[str, str]:
    if verdict.value is None:
        return "", "not measured"
    return f"{verdict.value:.2f}{verdict.unit}", "met" if verdict.met else "MISSED"


def print_verdicts(verdicts: Sequence[Verdict]) -> None:
    rows = [[each.target, each.goal, each.basis, *outcome(each)] for each in verdicts]
    print_table("Targets", ["target", "goal", "from", "measured", ""], rows, labels=3)

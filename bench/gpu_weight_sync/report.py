"""The tables of a run, and what ModelSync has to reach in it."""

from collections.abc import Iterator

from driver.programs import Counters
from driver.tables import print_table
from driver.units import MIB, format_time
from driver.verdict import Verdict, at_least, at_most, slowdown, times

from gpu_weight_sync.contenders import LIVE
from gpu_weight_sync.model import STEP_SHARE
from gpu_weight_sync.trial import FLOOR

# By the trial's name and number of tensors, and then by kind.
Figures = dict[tuple[str, int], dict[str, Counters]]

LEAST_PERCENT_OF_COPY = 40.0
MOST_SLOWDOWN_BY_TENSORS = 1.3
MOST_RECEIVER_MEMORY = 0.3

TITLES = {
    "first": "The first version",
    "full": "A full copy",
    "step": f"A step that changes {STEP_SHARE:.0%} of the elements",
}
COLUMNS = {
    "total_us": "time",
    "publish_us": "publish",
    "pause_us": "receiver's pause",
    "sent_bytes": "sent",
    "publisher_peak_bytes": "publisher's extra GPU memory",
    "receiver_peak_bytes": "receiver's",
}


def cell(counters: Counters, name: str) -> str:
    if name not in counters:
        return ""
    return format_time(counters[name]) if name.endswith("_us") else f"{counters[name] / MIB:.1f} MiB"


def print_figures(figures: Figures) -> None:
    for kind, title in TITLES.items():
        rows = [
            [contender, str(tensors), *(cell(by_kind[kind], name) for name in COLUMNS)]
            for (contender, tensors), by_kind in figures.items()
        ]
        print_table(title, ["", "tensors", *COLUMNS.values()], rows)


def rates_of_live(figures: Figures) -> Iterator[Verdict]:
    """For each size of the model, with the fewest tensors. The other paths are bound by PCIe."""
    for name in sorted({name for name, _ in figures if name.startswith(LIVE)}):
        few = min(tensors for each, tensors in figures if each == name)
        if floor := figures.get((name.replace(LIVE, FLOOR), 1)):
            took, copy = figures[name, few]["full"]["total_us"], floor["full"]["total_us"]
            target = f"{name}, {few} tensors: share of a plain copy's rate"
            yield at_least(target, 100 * copy / took, LEAST_PERCENT_OF_COPY, times(took, copy), "%")


def verdicts(figures: Figures, size: int) -> Iterator[Verdict]:
    """Leaves out a target whose figures this run does not have."""
    yield from rates_of_live(figures)
    ours = {tensors: by_kind for (name, tensors), by_kind in figures.items() if name == "model_sync"}
    if not ours:
        return
    few, many = min(ours), max(ours)
    for kind in "full", "step":
        took = ours[few][kind]["total_us"]
        if many != few:
            target = f"{kind}: time of {many} tensors against {few}"
            yield slowdown(target, ours[many][kind]["total_us"], took, MOST_SLOWDOWN_BY_TENSORS)
    peak = max(each["receiver_peak_bytes"] for by_kind in ours.values() for each in by_kind.values())
    basis = f"{peak / MIB:.1f} of {size / MIB:g} MiB"
    yield at_most("the receiver's extra GPU memory", peak / size, MOST_RECEIVER_MEMORY, basis)

"""A target, held against the figures of one run."""

from dataclasses import dataclass

from driver.units import format_rate, format_time


@dataclass(frozen=True)
class Verdict:
    target: str
    goal: str
    # None if this machine has no way to measure it.
    value: float | None
    unit: str
    basis: str
    met: bool


def at_least(target: str, value: float, goal: float, basis: str, unit: str = "x") -> Verdict:
    return Verdict(target, f"at least {goal:g}{unit}", value, unit, basis, value >= goal)


def at_most(target: str, value: float, goal: float, basis: str, unit: str = "x") -> Verdict:
    return Verdict(target, f"at most {goal:g}{unit}", value, unit, basis, value <= goal)


def under(target: str, percent: float, goal: float, basis: str) -> Verdict:
    return Verdict(target, f"under {goal:g}%", percent, "%", basis, percent < goal)


def not_measured(target: str, goal: str, reason: str) -> Verdict:
    return Verdict(target, goal, None, "", reason, False)


def times(ours: float, theirs: float) -> str:
    return f"{format_time(ours)} against {format_time(theirs)}"


def rates(ours: float, theirs: float) -> str:
    return f"{format_rate(ours)} against {format_rate(theirs)}"


def speedup(target: str, ours: float, theirs: float, goal: float) -> Verdict:
    return at_least(target, theirs / ours, goal, times(ours, theirs))


def slowdown(target: str, ours: float, theirs: float, goal: float) -> Verdict:
    return at_most(target, ours / theirs, goal, times(ours, theirs))

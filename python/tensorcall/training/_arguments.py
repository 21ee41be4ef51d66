"""Checks of arguments, so that a wrong one is named before the extension module sees it."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from .._errors import UsageError


def integer(value: Any, name: str, *, least: int = -(2**63), end: int = 2**63) -> int:
    # As in rows=30e6.
    whole = int(value) if isinstance(value, float) and value.is_integer() else value
    try:
        number = operator.index(whole)
    except TypeError:
        raise UsageError(f"{name} is {value!r}, but must be an integer") from None
    if not least <= number < end:
        raise UsageError(f"{name} is {number}, but must be from {least} to {end - 1}")
    return number


def number(value: Any, name: str) -> float:
    if isinstance(value, str) or not hasattr(value, "__float__"):
        raise UsageError(f"{name} is {value!r}, but must be a number")
    return float(value)


def optional_number(value: Any, name: str) -> float | None:
    return None if value is None else number(value, name)


def rank(value: Any, name: str) -> int:
    return integer(value, name, least=0, end=2**31)


def ranks(values: Any, name: str) -> list[int]:
    """One rank counts as a list of one."""
    is_many = isinstance(values, Iterable) and not isinstance(values, str)
    return [rank(each, f"a rank in {name}") for each in (values if is_many else [values])]


def extents(values: Any, name: str) -> list[int]:
    if not isinstance(values, Iterable):
        raise UsageError(f"{name} is {values!r}, but must have an integer for each axis")
    return [integer(each, f"an entry of {name}", least=0) for each in values]


def choice(value: Any, name: str, choices: Sequence[str | None]) -> int:
    """Its place among the choices, which are in the order of the C++ enum."""
    key = value.lower() if isinstance(value, str) else value
    if key not in choices:
        raise UsageError(f"{name} is {value!r}, but must be one of {', '.join(map(repr, choices))}")
    return choices.index(key)

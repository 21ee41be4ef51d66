"""Turns a user's choice of each tensor's part, which is an index such as `[:, 512:1024]`, into a region."""

from collections.abc import Callable
from types import EllipsisType
from typing import Any, Literal

from .._errors import UsageError

Index = slice | EllipsisType | tuple[slice | EllipsisType, ...]
ChooseSlice = Callable[[str, tuple[int, ...]], Index | Literal[False] | None]
# An offset and a shape.
Region = tuple[list[int], list[int]]


def region_chooser(choose: ChooseSlice | None) -> Callable[[str, list[int]], Region | None] | None:
    if choose is None:
        return None
    if not callable(choose):
        raise UsageError(
            f"slices is a {type(choose).__name__}, but must be a function of a tensor's name and full shape"
        )
    return lambda name, shape: _region_of(choose(name, tuple(shape)), name, shape)


def _region_of(index: object, name: str, shape: list[int]) -> Region | None:
    if index is False:
        return None
    axes: list[Any] = [] if index is None else list(index) if isinstance(index, tuple) else [index]
    dots = next((at for at, each in enumerate(axes) if each is ...), len(axes))
    del axes[dots : dots + 1]
    if len(axes) > len(shape) or not all(isinstance(each, slice) and each.step in (None, 1) for each in axes):
        raise UsageError(
            f"slices has returned {index!r} for {name!r} of shape {tuple(shape)}, but must return None, "
            "False, or at most one slice without a step for each axis"
        )
    axes[dots:dots] = [slice(None)] * (len(shape) - len(axes))
    ranges = [range(extent)[axis] for extent, axis in zip(shape, axes, strict=True)]
    return [each.start for each in ranges], [len(each) for each in ranges]

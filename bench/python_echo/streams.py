"""The streams that a server produces, and how they are timed and checked."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import TypeVar

import torch

from python_echo.echo import check

T = TypeVar("T")
# What a contender provides: given a count, a stream of so many items from the server.
Open = Callable[[int], Iterable[T]]

# More than one, so that a stream in the wrong order is noticed.
KEPT_TENSORS = 4


def numbers(count: int) -> Iterator[int]:
    # Not `yield from`, since Ray calls the generator's `send`, which a range does not have.
    for number in range(count):  # noqa: UP028
        yield number


@cache
def kept_tensors(size: int) -> list[torch.Tensor]:
    source = torch.Generator().manual_seed(0)
    return [torch.randint(256, [size], dtype=torch.uint8, generator=source) for _ in range(KEPT_TENSORS)]


def tensor_at(size: int, index: int) -> torch.Tensor:
    return kept_tensors(size)[index % KEPT_TENSORS]


def tensors(size: int, count: int) -> Iterator[torch.Tensor]:
    for index in range(count):
        yield tensor_at(size, index)


def rate_of(seconds_for: Callable[[int], float], seconds: float) -> float:
    """Doubles the count until one stream lasts for `seconds`. The shorter ones are the warm-up."""
    count = 2 * KEPT_TENSORS
    # The first stream may connect, or wait for a server that is still starting.
    seconds_for(count)
    while (taken := seconds_for(count)) < seconds:
        count *= 2
    return count / taken


def measure_numbers(stream: Open[int], seconds: float) -> dict[str, float]:
    def seconds_for(count: int) -> float:
        began = time.perf_counter()
        items = list(stream(count))
        taken = time.perf_counter() - began
        if items != list(range(count)):
            raise RuntimeError("the stream's items are not those that were sent")
        return taken

    return {"per_s": rate_of(seconds_for, seconds)}


def measure_tensors(stream: Open[torch.Tensor], size: int, seconds: float) -> dict[str, float]:
    for got, expected in zip(stream(2 * KEPT_TENSORS), tensors(size, 2 * KEPT_TENSORS), strict=True):
        check(got, expected)

    def seconds_for(count: int) -> float:
        began = time.perf_counter()
        [(arrived, last)] = deque(enumerate(stream(count), start=1), maxlen=1)
        taken = time.perf_counter() - began
        if arrived != count:
            raise RuntimeError(f"the stream had {arrived} items instead of {count}")
        check(last, tensor_at(size, count - 1))
        return taken

    rate = rate_of(seconds_for, seconds)
    return {"per_s": rate, "bytes_per_s": rate * size}

"""The echo for a contender that carries no tensors. It sends as many bytes as the tensors have."""

import math
import os
from collections.abc import Callable
from functools import partial

import torch

from python_echo.echo import MIN_CALLS, MIN_WARM_UP_CALLS, Layout, summary, timed

# A contender may return any object with the buffer protocol.
EchoBytes = Callable[[bytes], bytes | memoryview]


def size_of(layout: Layout) -> int:
    return sum(int(getattr(torch, dtype).itemsize) * math.prod(shape) for _, dtype, shape in layout)


def measure_bytes(call: EchoBytes, size: int, seconds: float) -> dict[str, float]:
    """The server must reverse the first request, which shows that it got there, and echo the others."""
    request = os.urandom(size)

    def check(expected: bytes) -> None:
        if bytes(call(request)) != expected:
            raise RuntimeError("the reply is not what was expected")

    check(request[::-1])
    list(timed(partial(call, request), MIN_WARM_UP_CALLS, seconds / 3))
    counters = summary(timed(partial(call, request), MIN_CALLS, seconds))
    check(request)
    return counters

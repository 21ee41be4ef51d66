"""The work that every contender does, and how it is timed and checked."""

import math
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence

import numpy
import torch

Payload = torch.Tensor | OrderedDict[str, torch.Tensor]
Handler = Callable[[Payload], Payload]
# What a contender provides: given one of HANDLERS, a function that calls it in the server.
Remote = Callable[[Handler], Handler]
# Each tensor's name, dtype and shape. A lone tensor has an empty name.
Layout = Sequence[tuple[str, str, Sequence[int]]]

# As in cli/bench/sampler.h.
MIN_WARM_UP_CALLS = 4
MIN_CALLS = 7


def named(payload: Payload) -> OrderedDict[str, torch.Tensor]:
    return payload if isinstance(payload, OrderedDict) else OrderedDict({"": payload})


def payload_of(tensors: OrderedDict[str, torch.Tensor]) -> Payload:
    return tensors.get("", tensors)


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)


def echo(payload: Payload) -> Payload:
    return payload


def invert(payload: Payload) -> Payload:
    """Flips every bit, with methods that only torch's tensors have."""
    tensors = named(payload).items()
    return payload_of(
        OrderedDict((name, bytes_of(t).bitwise_not().view(t.dtype).view(t.shape)) for name, t in tensors)
    )


HANDLERS: tuple[Handler, ...] = (echo, invert)


def measure(remote: Remote, layout: Layout, seconds: float) -> dict[str, float]:
    request = payload_of(
        OrderedDict((name, torch.empty(shape, dtype=getattr(torch, dtype))) for name, dtype, shape in layout)
    )
    # An echo alone cannot show that the tensors ever reached the server.
    scramble(request)
    check(remote(invert)(request), invert(request))

    call = remote(echo)
    scramble(request)
    list(timed_echoes(call, request, MIN_WARM_UP_CALLS, seconds / 3))
    return summary(timed_echoes(call, request, MIN_CALLS, seconds))


def summary(microseconds: Iterator[float]) -> dict[str, float]:
    times = sorted(microseconds)
    return {"p50_us": percentile(times, 50), "p99_us": percentile(times, 99), "calls": len(times)}


def timed(call: Callable[[], object], calls: int, seconds: float) -> Iterator[float]:
    """Yields each call's microseconds, for at least so many calls and seconds."""
    clock = time.perf_counter
    ended = clock()
    deadline = ended + seconds
    while calls > 0 or ended < deadline:
        began = clock()
        call()
        ended = clock()
        calls -= 1
        yield (ended - began) * 1e6


def timed_echoes(call: Handler, request: Payload, calls: int, seconds: float) -> Iterator[float]:
    """Like `timed`, with no wrapper around calls of a few microseconds. Checks the last reply."""
    clock = time.perf_counter
    reply = None
    ended = clock()
    deadline = ended + seconds
    while calls > 0 or ended < deadline:
        began = clock()
        reply = None
        reply = call(request)
        ended = clock()
        calls -= 1
        yield (ended - began) * 1e6
    check(reply, request)


def percentile(ordered: Sequence[float], percent: int) -> float:
    """By nearest rank, so the figure is a call that happened."""
    return ordered[(len(ordered) * percent - 1) // 100]


def scramble(payload: Payload) -> None:
    source = numpy.random.PCG64()
    for tensor in named(payload).values():
        words = source.random_raw(math.ceil(tensor.nbytes / 8))
        bytes_of(tensor).numpy()[:] = words.view(numpy.uint8)[: tensor.nbytes]


def check(reply: Payload | None, expected: Payload) -> None:
    if reply is None or type(reply) is not type(expected) or list(named(reply)) != list(named(expected)):
        raise RuntimeError(f"the reply, of type {type(reply).__name__}, is not shaped like the request")
    for (name, got), wanted in zip(named(reply).items(), named(expected).values(), strict=True):
        alike = (type(got), got.dtype, got.shape) == (torch.Tensor, wanted.dtype, wanted.shape)
        if not alike or not torch.equal(bytes_of(got), bytes_of(wanted)):
            raise RuntimeError(f"{name or 'the tensor'} in the reply is not what was expected")

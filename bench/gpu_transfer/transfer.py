"""The work that every contender does, and how it is timed and checked.

It launches no kernel, so it runs on the tests' stand-in driver too.
"""

import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy
import torch
from python_echo.echo import MIN_CALLS, MIN_WARM_UP_CALLS, percentile, timed

# A tensor repeats so many random bytes. The number is prime, so a chunk in the wrong place does not match.
PERIOD = 4_194_301

Handler = Callable[..., object]


def ordinary_tensor(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def create_context() -> None:
    """It takes about a second, which no call is to pay. Fork the receiver before this."""
    ordinary_tensor(1)


@dataclass(frozen=True)
class Sender:
    """What a contender provides."""

    # send(handler, tensor, *rest) has the receiver call one of HANDLERS, and returns its result.
    send: Callable[..., object]
    allocate: Callable[[int], torch.Tensor] = ordinary_tensor
    # Each call takes a new tensor, whose allocation is timed.
    spends_tensor: bool = False


def pattern(size: int, seed: int) -> torch.Tensor:
    data = numpy.random.default_rng(seed).bytes(min(size, PERIOD))
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def periods_of(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    return (tensor[start : start + PERIOD] for start in range(0, len(tensor), PERIOD))


def fill(tensor: torch.Tensor, seed: int) -> None:
    data = pattern(len(tensor), seed)
    for piece in periods_of(tensor):
        piece.copy_(data[: len(piece)])


def accept(tensor: torch.Tensor) -> None:
    """Returns once work on the current stream could start on the tensor."""
    torch.cuda.current_stream().synchronize()


def is_intact(tensor: torch.Tensor, size: int, seed: int) -> bool:
    if (tensor.is_cuda, tensor.dtype, tensor.shape) != (True, torch.uint8, (size,)):
        return False
    wanted = pattern(size, seed).numpy()
    return all(numpy.array_equal(piece.cpu().numpy(), wanted[: len(piece)]) for piece in periods_of(tensor))


HANDLERS: tuple[Handler, ...] = (accept, is_intact)


def measure(sender: Sender, size: int, seconds: float) -> dict[str, float]:
    kept = None if sender.spends_tensor else sender.allocate(size)

    def source() -> torch.Tensor:
        return sender.allocate(size) if kept is None else kept

    def call() -> None:
        sender.send(accept, source())

    [first] = timed(call, 1, 0)
    check(sender, source())
    list(timed(call, MIN_WARM_UP_CALLS, seconds / 3))
    times = sorted(timed(call, MIN_CALLS, seconds))
    check(sender, source())
    return {
        "p50_us": percentile(times, 50),
        "p99_us": percentile(times, 99),
        "first_us": first,
        "calls": len(times),
    }


def check(sender: Sender, tensor: torch.Tensor) -> None:
    """With new bytes each time, since reused memory still holds the last ones."""
    size, seed = len(tensor), secrets.randbits(63)
    fill(tensor, seed)
    if sender.send(is_intact, tensor, size, seed) is not True:
        raise RuntimeError(f"the tensor of {size} bytes did not arrive intact on the GPU")

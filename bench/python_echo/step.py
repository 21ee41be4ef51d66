"""A forward and a backward pass through a small model in two halves, and how that is timed and checked."""

import time
from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import nn

from python_echo.echo import MIN_CALLS, MIN_WARM_UP_CALLS, summary

Gradients = list[torch.Tensor]
# What a contender provides. If the step is checked, it returns the gradients of both halves.
Step = Callable[[torch.Tensor, bool], Gradients]


@cache
def front_half() -> nn.Module:
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(32, 32), nn.ReLU())


@cache
def back_half() -> nn.Module:
    torch.manual_seed(2)
    return nn.Linear(32, 8)


def loss_of(output: torch.Tensor) -> torch.Tensor:
    return output.square().mean()


def local_step(batch: torch.Tensor, checked: bool) -> Gradients:
    parameters = [*front_half().parameters(), *back_half().parameters()]
    return list(torch.autograd.grad(loss_of(back_half()(front_half()(batch))), parameters))


def measure_steps(step: Step, shape: list[int], seconds: float) -> dict[str, float]:
    batch = torch.randn(shape)
    torch.testing.assert_close(step(batch, True), local_step(batch, True))
    list(timed(step, batch, MIN_WARM_UP_CALLS, seconds / 3))
    return summary(timed(step, batch, MIN_CALLS, seconds))


def timed(step: Step, batch: torch.Tensor, calls: int, seconds: float) -> Iterator[float]:
    deadline = time.perf_counter() + seconds
    while calls > 0 or time.perf_counter() < deadline:
        began = time.perf_counter()
        step(batch, False)
        calls -= 1
        yield (time.perf_counter() - began) * 1e6

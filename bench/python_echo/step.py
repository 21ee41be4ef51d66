"""A forward and a backward pass through a small model in two halves, and how that is timed and checked."""

from collections.abc import Callable
from functools import cache

import torch
from torch import nn

from python_echo.echo import MIN_CALLS, MIN_WARM_UP_CALLS, summary, timed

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
    list(timed(lambda: step(batch, False), MIN_WARM_UP_CALLS, seconds / 3))
    return summary(timed(lambda: step(batch, False), MIN_CALLS, seconds))

"""Many callers of a small policy, and how they are timed and checked."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import nn

CALLERS = 64
OBSERVATION, HIDDEN, ACTION = 64, 256, 8
# A caller's observations differ from one request to the next, so that a stale reply is noticed.
OBSERVATIONS_EACH = 7


@dataclass(frozen=True)
class Callers:
    """What a contender provides. The conversions are not timed."""

    # For each caller, a function that starts a request and returns something with `result()`.
    submits: Sequence[Callable[[Any], Any]]
    to_request: Callable[[torch.Tensor], Any] = lambda observation: observation
    to_action: Callable[[Any], torch.Tensor] = lambda reply: reply


@cache
def policy() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(OBSERVATION, HIDDEN),
        nn.ReLU(),
        nn.Linear(HIDDEN, HIDDEN),
        nn.ReLU(),
        nn.Linear(HIDDEN, ACTION),
    ).requires_grad_(False)


def measure_callers(callers: Callers, seconds: float) -> dict[str, float]:
    observations = torch.randn(OBSERVATIONS_EACH, CALLERS, OBSERVATION)
    requests = [[callers.to_request(each.clone()) for each in lap] for lap in observations]

    def run(duration: float) -> float:
        """Each caller makes its next request once it has the reply to its last. The last lap is checked."""
        began = time.perf_counter()
        futures = [submit(request) for submit, request in zip(callers.submits, requests[0], strict=True)]
        lap = 0
        while time.perf_counter() < began + duration:
            lap += 1
            for caller, request in enumerate(requests[lap % OBSERVATIONS_EACH]):
                futures[caller].result()
                futures[caller] = callers.submits[caller](request)
        replies = [future.result() for future in futures]
        taken = time.perf_counter() - began
        actions = torch.stack([callers.to_action(reply) for reply in replies])
        torch.testing.assert_close(actions, policy()(observations[lap % OBSERVATIONS_EACH]))
        return (lap + 1) * CALLERS / taken

    # The first requests may wait for a server that is still starting.
    run(0)
    run(seconds / 3)
    return {"per_s": run(seconds)}

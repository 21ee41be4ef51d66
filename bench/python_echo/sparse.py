"""The work of `tensorcall bench sparse`, for contenders in Python: two synchronous trainers and a large
table."""

import importlib
import signal
import time
from collections.abc import Callable
from pathlib import Path

import numpy
import torch
from torch import Tensor

from python_echo.processes import Tell, forked, keep_freed_memory

DIM, SAMPLES, FIELDS = 8, 4096, 26
EXPONENT, SCATTER = 1.1, 2_654_435_761
BATCHES, CHECKED_STEPS, WARM_UP = 64, 3, 10
RATE = 0.01
TRAINERS = 2

# Takes a batch of ids, and returns the loss. The table starts at zero.
Step = Callable[[Tensor], float]


def draw_batches(rows: int, trainer: int, count: int) -> list[Tensor]:
    random = numpy.random.default_rng(trainer)
    return [
        torch.from_numpy(random.zipf(EXPONENT, (SAMPLES, FIELDS)) % rows * SCATTER % rows)
        for _ in range(count)
    ]


def loss_and_gradient(sums: Tensor) -> tuple[float, Tensor]:
    """Every sample's rows should sum to 1. The gradient has a row for each sample."""
    errors = sums - 1
    return errors.square().sum().item() / 2 / SAMPLES, errors / SAMPLES


def expected_losses(rows: int) -> list[float]:
    """Those of trainer 0, from one process."""
    batches = torch.stack(
        [torch.stack(draw_batches(rows, each, CHECKED_STEPS)) for each in range(TRAINERS)], 1
    )
    distinct, places = torch.unique(batches, return_inverse=True)
    table = torch.zeros(len(distinct), DIM, requires_grad=True)
    losses = []
    for ids in places:
        loss = (table[ids].sum(2) - 1).square().sum((1, 2)) / 2 / SAMPLES
        table = (table - RATE * torch.autograd.grad(loss.sum(), table)[0]).detach().requires_grad_()
        losses.append(loss[0].item())
    return losses


def measure_sparse(contender: str, setting: str, rows: int, folder: Path, seconds: float) -> dict[str, float]:
    """The contender's module has `serve`, which returns at once if it needs no server, and `trainer`."""
    if contender != "tensorcall":
        keep_freed_memory()
    module = importlib.import_module(f"python_echo.sparse_{contender.partition('_')[0]}")

    def serve(tell: Tell) -> None:
        kept = module.serve(setting, rows, folder)  # noqa: F841
        signal.pause()

    def follow(tell: Tell) -> None:
        batches, step = draw_batches(rows, 1, BATCHES), module.trainer(setting, rows, folder, 1)
        # Steps are synchronous, so this ends when the other does.
        while True:
            for batch in batches:
                step(batch)

    with forked(serve), forked(follow):
        batches, step = draw_batches(rows, 0, BATCHES), module.trainer(setting, rows, folder, 0)
        losses = [step(batch) for batch in batches[:WARM_UP]]
        steps, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds or steps == 0:
            step(batches[(WARM_UP + steps) % BATCHES])
            steps += 1
    numpy.testing.assert_allclose(losses[:CHECKED_STEPS], expected_losses(rows), rtol=1e-4)
    return {"steps_per_s": steps / elapsed}

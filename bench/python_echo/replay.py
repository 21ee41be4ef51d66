"""A trainer samples from TorchRL's remote replay buffer, and reads the sample. It is one script for
PyTorch's RPC, which the drop-in runs after `install()`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict
from torch.distributed import rpc
from torchrl.data import LazyTensorStorage, RemoteTensorDictReplayBuffer  # type: ignore[import-untyped]

from python_echo.echo import MIN_CALLS, MIN_WARM_UP_CALLS, summary, timed
from python_echo.rpc_script import joined

KEYS = ("observation", "next_observation")
STORED_STEPS = 1001

# What a contender provides: given a count, so many steps from the buffer.
Sample = Callable[[int], Any]


def steps_at(indices: torch.Tensor, width: int) -> dict[str, torch.Tensor]:
    """Each number depends on its key, step and place, so a sample can be checked from its indices."""
    numbers = indices[:, None] + torch.arange(width) / width
    return dict(zip(KEYS, (numbers, -numbers), strict=True))


def filled_buffer(width: int) -> Any:
    buffer = RemoteTensorDictReplayBuffer(storage=LazyTensorStorage(STORED_STEPS))
    buffer.extend(TensorDict(steps_at(torch.arange(STORED_STEPS), width), [STORED_STEPS]))
    return buffer


@contextmanager
def remote_buffer(width: int, folder: Path, options: dict[str, Any]) -> Iterator[Sample]:
    with joined(rpc, folder, options) as server:
        buffer = rpc.remote(server, filled_buffer, (width,))
        yield lambda count: rpc.rpc_sync(server, RemoteTensorDictReplayBuffer.sample, (buffer, count))


class Trainer:
    """As in TorchRL's benchmark, it copies each sample into one that it keeps, and computes on that."""

    def __init__(self, sample: Callable[[], Any]) -> None:
        self.sample = sample
        self.kept = sample()

    def step(self) -> None:
        self.kept.update_(self.sample())
        for key in KEYS:
            self.kept[key].add(1)


def measure_samples(sample: Sample, count: int, width: int, seconds: float) -> dict[str, float]:
    trainer = Trainer(partial(sample, count))
    list(timed(trainer.step, MIN_WARM_UP_CALLS, seconds / 3))
    counters = summary(timed(trainer.step, MIN_CALLS, seconds))
    unread = summary(timed(trainer.sample, MIN_CALLS, seconds / 3))
    expected = steps_at(trainer.kept["index"], width)
    if len(trainer.kept) != count or not all(torch.equal(trainer.kept[key], expected[key]) for key in KEYS):
        raise RuntimeError("the last sample does not hold the steps that it names")
    return {**counters, "unread_p50_us": unread["p50_us"]}

"""The work in one process: there and back with `copy_`, into warm memory, and steps with no calls."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from python_echo.echo import Handler, Payload, Remote, named, payload_of
from python_echo.processes import keep_freed_memory
from python_echo.step import Step, local_step


class Copier:
    """Copies payloads of one layout into the same tensors every time."""

    def __init__(self) -> None:
        self.tensors: OrderedDict[str, torch.Tensor] = OrderedDict()

    def __call__(self, payload: Payload) -> Payload:
        if isinstance(payload, torch.Tensor) and self.tensors:
            return self.tensors[""].copy_(payload)
        sources = named(payload)
        if not self.tensors:
            self.tensors.update((name, torch.empty_like(source)) for name, source in sources.items())
        for target, source in zip(self.tensors.values(), sources.values(), strict=True):
            target.copy_(source)
        return payload_of(self.tensors)


@contextmanager
def pair(setting: str, folder: Path) -> Iterator[Remote]:
    there, back = Copier(), Copier()

    def remote(handler: Handler) -> Handler:
        return lambda payload: back(handler(there(payload)))

    yield remote


@contextmanager
def halves(setting: str, folder: Path) -> Iterator[Step]:
    yield local_step


@contextmanager
def replay_buffer(setting: str, width: int, folder: Path) -> Iterator[Callable[[int], Any]]:
    from python_echo.replay import filled_buffer

    # TorchRL allocates for each sample, and fresh pages would take most of the time.
    keep_freed_memory()
    yield filled_buffer(width).sample

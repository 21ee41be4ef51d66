"""The state of a thread that goes with a call to its future's callbacks, as it does in PyTorch."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from .._torch_modes import AutogradModes
from ._contexts import this_thread

_C: Any = torch._C
# The stacks of TorchFunctionMode, which holds the default device, and of TorchDispatchMode. None if empty.
Overrides = tuple[list[object], list[object]] | None


class Modes(AutogradModes):
    """Those of the current thread."""

    def __init__(self) -> None:
        super().__init__()
        self._context = this_thread.context
        self._overrides = _overrides()

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, this_thread, "context", this_thread.context)
            this_thread.context = self._context
            self.enter(stack)
            yield

    @contextlib.contextmanager
    def overriding_operators(self) -> Iterator[None]:
        """Apart from the rest, since they are not to act on the reading of a reply."""
        own = _overrides()
        if not (own or self._overrides):
            yield
            return
        _set_overrides(self._overrides)
        try:
            yield
        finally:
            _set_overrides(own)


def _overrides() -> Overrides:
    functions, dispatches = _C._len_torch_function_stack(), _C._len_torch_dispatch_stack()
    if not (functions or dispatches):
        return None
    return [*map(_C._get_function_stack_at, range(functions))], [
        *map(_C._get_dispatch_stack_at, range(dispatches))
    ]


def _set_overrides(overrides: Overrides) -> None:
    while _C._len_torch_function_stack():
        _C._pop_torch_function_stack()
    while _C._len_torch_dispatch_stack():
        _C._pop_torch_dispatch_stack(None)
    functions, dispatches = overrides or ([], [])
    for mode in dispatches:
        _C._push_on_torch_dispatch_stack(mode)
    for mode in functions:
        _C._push_on_torch_function_stack(mode)

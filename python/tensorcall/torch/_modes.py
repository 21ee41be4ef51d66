"""The state of a thread that goes with a call to its future's callbacks, as it does in PyTorch."""

import contextlib
from collections.abc import Iterator

from .._torch_modes import AutogradModes
from ._contexts import this_thread


class Modes(AutogradModes):
    """Those of the current thread."""

    def __init__(self) -> None:
        super().__init__()
        self._context = this_thread.context

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, this_thread, "context", this_thread.context)
            this_thread.context = self._context
            self.enter(stack)
            yield

"""A handler's coroutine shares its thread with others, so what belongs to the call comes and goes with each
step."""

import sys
from collections.abc import Awaitable, Callable, Generator
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING

from . import _native

if TYPE_CHECKING:
    from ._torch_modes import Modes


class Steps:
    """Enters a scope for each stretch that an awaitable runs for. The last one ends with an exception."""

    def __init__(self, scope: AbstractContextManager[None], awaitable: Awaitable[object]) -> None:
        self._scope = scope
        self._steps = awaitable.__await__()

    def __await__(self) -> Generator[object, object, object]:
        step: Callable[[], object] = partial(self._steps.send, None)
        while True:
            try:
                with self._scope:
                    awaited = step()
            except StopIteration as end:
                return end.value
            try:
                step = partial(self._steps.send, (yield awaited))
            except BaseException as error:
                step = partial(self._steps.throw, error)


class OwnModes:
    """A scope that gives a coroutine PyTorch modes of its own, so that `with torch.no_grad()` around an
    `await` reaches no other call. They start as the defaults, on the GPU and the streams of the loop's
    thread."""

    def __init__(self) -> None:
        self._own: Modes | None = None
        self._outer: Modes | None = None

    def __enter__(self) -> None:
        if not sys.modules.get("torch"):
            return
        from ._torch_modes import take

        _native.follow_thread_count()
        self._outer = take()
        if self._own:
            self._own.restore()
        elif self._outer:
            self._outer.use_gpu()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not sys.modules.get("torch"):
            return
        from ._torch_modes import has_defaults, reset, take

        if kind is None:
            self._own = take()
        elif not has_defaults():
            reset()
        if self._outer:
            self._outer.restore()
            self._outer = None

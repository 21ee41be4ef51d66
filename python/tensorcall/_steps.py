"""Coroutines share their thread, so what belongs to one of them comes and goes with each of its steps."""

import sys
from collections.abc import Awaitable, Coroutine, Generator
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import TYPE_CHECKING, Any

from . import _native

if TYPE_CHECKING:
    from ._torch_modes import Inherited, Modes


class Steps(Coroutine[Any, Any, Any]):
    """Enters a scope for each stretch that an awaitable runs for. The last one ends with an exception."""

    def __init__(self, scope: AbstractContextManager[None], awaitable: Awaitable[object]) -> None:
        self._scope = scope
        self._steps: Any = (
            awaitable if isinstance(awaitable, Coroutine | Generator) else awaitable.__await__()
        )

    def send(self, value: object = None) -> Any:
        with self._scope:
            return self._steps.send(value)

    def throw(self, *error: Any) -> Any:
        with self._scope:
            return self._steps.throw(*error)

    def close(self) -> None:
        with suppress(GeneratorExit, StopIteration):
            self.throw(GeneratorExit)

    __next__ = send

    def __await__(self) -> Any:
        return self

    # For what asyncio shows of a task, such as its name and its stack.
    def __getattr__(self, name: str) -> Any:
        return getattr(self._steps, name)


class OwnModes:
    """A scope that gives a coroutine PyTorch modes of its own, so that `with torch.no_grad()` around an
    `await` reaches no other. They start as the defaults, on the GPU and the streams of the loop's thread."""

    def __init__(self, *, inherits: bool = False) -> None:
        """With `inherits`, they start as those that are current now."""
        self._inherited: Inherited | None = None
        if inherits and sys.modules.get("torch"):
            from . import _torch_modes

            self._inherited = None if _torch_modes.has_defaults() else _torch_modes.Inherited()
        self._entered = ExitStack()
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
        elif self._inherited:
            self._inherited.enter(self._entered)
            self._inherited = None
        elif self._outer:
            self._outer.use_gpu()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not sys.modules.get("torch"):
            return
        from ._torch_modes import has_defaults, reset, take

        self._own = take() if kind is None else None
        if kind is not None:
            self._entered.close()
            if not has_defaults():
                reset()
        if self._outer:
            self._outer.restore()
            self._outer = None

"""What `concurrent.futures` and `asyncio` need of a future in order to wait for it."""

from __future__ import annotations

import concurrent.futures
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import _base
from functools import partial
from typing import Any, NoReturn, TypeVar

from . import _native
from ._errors import UsageError

T = TypeVar("T")


def on_loop(function: Callable[[], object]) -> Callable[[], None]:
    """A function for any thread, which has the running loop call that one."""
    # Importing it takes longer than importing all the rest.
    import asyncio

    loop = asyncio.get_running_loop()

    def post() -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(function)

    return post


async def until_ready(pending: _native.Pending) -> None:
    import asyncio

    if not pending.wait(0.0):
        ready = asyncio.Event()
        pending.on_ready(on_loop(ready.set), urgent=True)
        pending.mark_awaited(True)
        try:
            await ready.wait()
        finally:
            pending.mark_awaited(False)


def _call_each(callbacks: dict[object, Callable[[], None]]) -> None:
    """Once, whichever threads come here."""
    with contextlib.suppress(KeyError):
        while True:
            callbacks.popitem()[1]()


class _Waiters(list[Any]):
    """`concurrent.futures.wait` is in this list while it waits. One that any future can end is not reported
    as waiting for this one."""

    def __init__(self, pending: _native.Pending) -> None:
        self._pending = pending

    def append(self, waiter: Any) -> None:
        super().append(waiter)
        self._pending.mark_blocked(type(waiter).__name__ != "_FirstCompletedWaiter")

    def remove(self, waiter: Any) -> None:
        super().remove(waiter)
        self._pending.mark_blocked(False)


class _Waiting:
    """The state that `concurrent.futures.wait` reads. It changes only under the condition."""

    def __init__(self, pending: _native.Pending) -> None:
        self.condition = threading.Condition()
        self.state = _base.PENDING
        self.waiters = _Waiters(pending)


class Waitable(concurrent.futures.Future[T]):
    """Most futures are never waited for in these ways, so the base's state is made only when it is first
    read."""

    __slots__ = ("_pending",)
    _pending: _native.Pending

    def running(self) -> bool:
        return not self.done()

    def set_result(self, result: T) -> NoReturn:
        raise UsageError("only its call can end a tensorcall.Future")

    def set_exception(self, exception: BaseException | None) -> NoReturn:
        raise UsageError("only its call can end a tensorcall.Future")

    def remove_done_callback(self, callback: object) -> int:
        """For `asyncio.wait`, whose callbacks alone can be removed."""
        self._pending.mark_awaited(False)
        return 0 if vars(self).get("_for_asyncio", {}).pop(callback, None) is None else 1

    def __repr__(self) -> str:
        return f"<tensorcall.Future, {'done' if self.done() else 'pending'}>"

    def _add_for_asyncio(self, callback: Callable[[Any], object]) -> bool:
        """`asyncio.wait` takes any future for one of its own loop's. Returns whether the callback is from
        there."""
        if getattr(callback, "__module__", None) != "asyncio.tasks":
            return False
        fresh: dict[object, Callable[[], None]] = {}
        callbacks = vars(self).setdefault("_for_asyncio", fresh)
        callbacks[callback] = on_loop(partial(callback, self))
        self._pending.mark_awaited(True)
        if self.done():
            _call_each(callbacks)
        elif callbacks is fresh:
            self._pending.on_ready(partial(_call_each, callbacks), urgent=True)
        return True

    @property
    def _condition(self) -> threading.Condition:  # type: ignore[override]
        fresh = None if "_waiting" in vars(self) else _Waiting(self._pending)
        waiting: _Waiting = vars(self).setdefault("_waiting", fresh)
        if self.done():
            self._notify()
        elif waiting is fresh:
            self._pending.on_ready(self._notify, urgent=True)
        return waiting.condition

    @property
    def _state(self) -> str:  # type: ignore[override]
        return str(vars(self)["_waiting"].state)

    @property
    def _waiters(self) -> list[Any]:  # type: ignore[override]
        waiting: _Waiting = vars(self)["_waiting"]
        return waiting.waiters

    def _notify(self) -> None:
        waiting: _Waiting = vars(self)["_waiting"]
        with waiting.condition:
            if waiting.state == _base.FINISHED:
                return
            waiting.state = _base.FINISHED
            for waiter in waiting.waiters:
                # Finding out decodes the result, which is otherwise left to the thread that wants it.
                if getattr(waiter, "stop_on_exception", False) and not self.cancelled() and self.exception():
                    waiter.add_exception(self)
                else:
                    waiter.add_result(self)

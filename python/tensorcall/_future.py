"""A result that is on its way."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, Generic, TypeVar, cast, overload

from . import _native
from ._errors import TimeoutError
from ._log import logger
from ._streams import Streams, arrival_streams, on_current_streams, wait_for

T = TypeVar("T")
U = TypeVar("U")


class Future(Generic[T]):
    """Block for it, chain a function to it, or await it, from any threads and any number of times.

    Dropping it does not cancel its call.
    """

    __slots__ = ("__weakref__", "_lock", "_outcome", "_pending", "_streams")

    def __init__(self, pending: _native.Pending) -> None:
        self._pending = pending
        self._lock = threading.Lock()
        # The result and the error. A reply is decoded by the first thread that wants it.
        self._outcome: tuple[object, BaseException | None] | None = None
        # Those on which the result's CUDA tensors are ready.
        self._streams: Streams = {}

    def done(self) -> bool:
        return self._pending.wait(0.0)

    def wait(self, timeout: float | None = None) -> bool:
        """Returns whether the result is ready. The call goes on either way."""
        return self._pending.wait(timeout)

    def result(self, timeout: float | None = None) -> T:
        """Waits, then returns the result or raises the call's error. CUDA tensors are ready on the current
        stream."""
        value, error = self._await_outcome(timeout)
        if error is not None:
            raise error
        if self._streams:
            wait_for(self._streams)
        return cast(T, value)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Waits, then returns the call's error, if it has one."""
        return self._await_outcome(timeout)[1]

    @overload
    def then(self, function: Callable[[T], Future[U]]) -> Future[U]: ...
    @overload
    def then(self, function: Callable[[T], U]) -> Future[U]: ...
    def then(self, function: Callable[[T], Any]) -> Future[Any]:
        """Calls `function` with the result, on one of the agent's threads and on the CUDA streams that are
        current now. Returns a future of what it returns, or of that future's result. An error skips the
        function, and passes on."""
        step: Future[Any] = Future(self._pending.next_step())
        self._when_done(partial(step._finish_with, lambda: function(self.result())))
        return step

    def add_done_callback(self, callback: Callable[[Future[T]], object]) -> None:
        """Calls `callback` with this future once it is done, where `then` would."""

        def run() -> None:
            try:
                callback(self)
            except Exception:
                logger.exception("a future's callback raised an exception")

        self._when_done(run)

    def __await__(self) -> Generator[Any, None, T]:
        # Importing it takes longer than importing all the rest.
        import asyncio

        if not self.done():
            loop = asyncio.get_running_loop()
            done = asyncio.Event()

            def wake() -> None:
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(done.set)

            self._pending.on_ready(wake, urgent=True)
            yield from done.wait().__await__()
        return self.result()

    def _when_done(self, function: Callable[[], object]) -> None:
        self._pending.on_ready(on_current_streams(function))

    def _await_outcome(self, timeout: float | None) -> tuple[object, BaseException | None]:
        if not self._pending.wait(timeout):
            raise TimeoutError(f"the result was not ready after {timeout:g} s, and the call goes on")
        with self._lock:
            if self._outcome is None:
                try:
                    self._outcome = self._pending.take(), None
                    self._streams = arrival_streams()
                except Exception as error:
                    self._outcome = None, error
            return self._outcome

    def _finish_with(self, produce: Callable[[], object]) -> None:
        try:
            value = produce()
            if isinstance(value, Future):
                value._when_done(partial(self._finish_with, value.result))
                return
            self._outcome = value, None
            self._streams = arrival_streams()
        except BaseException as error:
            self._outcome = None, error
        self._pending.finish()

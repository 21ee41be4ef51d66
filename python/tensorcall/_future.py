"""A result that is on its way."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, NoReturn, TypeVar, overload

from . import _frames, _native
from ._errors import CancelledError, TimeoutError, UsageError
from ._exceptions import raise_a_copy
from ._log import logger
from ._streams import Streams, arrival_streams, arrived_on, on_current_streams, wait_for
from ._waiting import Waitable, until_ready

T = TypeVar("T")
U = TypeVar("U")


class Future(Waitable[T]):
    """The result of a call that may not have ended yet. You can block on it, chain a function to it or await
    it, from any thread and any number of times.

    It is a `concurrent.futures.Future`, and `asyncio.wait` accepts it too. Dropping it does not cancel the
    call, nor does cancelling a task that awaits it.
    """

    __slots__ = (
        "_captures",
        "_is_decoding",
        "_lock",
        "_outcome",
        "_source",
        "_streams",
    )

    def __init__(self, pending: _native.Pending) -> None:
        self._pending = pending
        # Re-entrant, since a finalizer may run on the thread that holds it, and use this future.
        self._lock = threading.RLock()
        self._is_decoding = False
        # The result and the error. A reply is decoded by the first thread that wants it.
        self._outcome: tuple[Any, BaseException | None] | None = None
        # Those on which the result's CUDA tensors are ready.
        self._streams: Streams = {}
        # For a step of `then`, the future that it waits for. That one's callback keeps it until then.
        self._source: weakref.ref[Future[Any]] | None = None
        # For the calls that a step answers.
        self._captures: list[Callable[[object], None]] = []

    def done(self) -> bool:
        """Returns whether the call has ended, with a result or an error."""
        return self._pending.wait(0.0)

    def cancel(self) -> bool:
        """Ends the call with a CancelledError and returns True, unless it has already ended.

        If the callee learns of it in time, the handler does not start. A running handler sees it in
        `current_call().cancelled`. On a future from `then`, this cancels the call that the chain is waiting
        for.
        """
        steps = []
        call: Future[Any] | None = self
        while call and call._source:
            steps.append(call)
            call = call._source()
        if not (call and call._pending.cancel()):
            return False
        # Their callbacks would pass the error on too, but not by the time this returns.
        for step in steps:
            step._finish(*call._await_outcome(None))
        return self.wait()

    def cancelled(self) -> bool:
        """Returns whether the call has ended with a CancelledError."""
        return self.done() and isinstance(self._await_outcome(None)[1], CancelledError)

    def wait(self, timeout: float | None = None) -> bool:
        """Waits for up to `timeout` seconds, and returns whether the call has ended. A timeout does not end
        the call."""
        return self._pending.wait(timeout)

    def result(self, timeout: float | None = None) -> T:
        """Waits, then returns the result or raises the call's error. CUDA tensors are ready on the current
        stream."""
        value: T
        value, error = self._await_outcome(timeout)
        if error is not None:
            _raise(error)
        if self._streams:
            wait_for(self._streams)
        return value

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Waits, then returns the call's error, if it has one. As with Python's futures, a CancelledError is
        raised instead."""
        error = self._await_outcome(timeout)[1]
        if isinstance(error, CancelledError):
            _raise(error)
        return error

    @overload
    def then(self, function: Callable[[T], Future[U]]) -> Future[U]: ...
    @overload
    def then(self, function: Callable[[T], U]) -> Future[U]: ...
    def then(self, function: Callable[[T], Any]) -> Future[Any]:
        """Calls `function` with the result, on one of the agent's threads and on the CUDA streams that are
        current now. Returns a future of what it returns, or of that future's result. An error skips the
        function, and passes on."""
        step: Future[Any] = Future(self._pending.next_step())
        step._follow(self, lambda: _call(function, self.result()))
        return step

    def add_done_callback(self, callback: Callable[[Future[T]], object]) -> None:
        """Calls `callback` with this future once it is done, on one of the agent's threads. The callbacks
        that asyncio itself adds run on their event loop."""
        if self._add_for_asyncio(callback):
            return

        def run() -> None:
            try:
                callback(self)
            except Exception:
                logger.exception("a future's callback raised an exception")

        self._when_done(run)

    def __await__(self) -> Generator[Any, None, T]:
        yield from until_ready(self._pending).__await__()
        return self.result()

    def _capture_with(self, capture: Callable[[object], None]) -> None:
        """Has a step of `then` pass on its value before another thread can change that."""
        with self._lock:
            if self._source and self._outcome is None:
                self._captures.append(capture)

    def _when_done(self, function: Callable[[], object]) -> None:
        self._pending.on_ready(on_current_streams(function))

    def _await_outcome(self, timeout: float | None) -> tuple[Any, BaseException | None]:
        if not self._pending.wait(timeout):
            raise TimeoutError(
                f"the result was not ready after {timeout:g} s, and the call goes on", may_have_run=True
            )
        with self._lock:
            if self._is_decoding and self._outcome is None:
                raise UsageError(
                    "this thread is decoding that result, so a finalizer or signal handler that has "
                    "interrupted it cannot wait for it: use add_done_callback",
                    may_have_run=True,
                )
            try:
                self._is_decoding = True
                if self._outcome is None:
                    self._outcome = self._pending.take(), None
                    if arrived_on:
                        self._streams = arrival_streams()
            except Exception as error:
                self._outcome = None, _without_frames(error)
            finally:
                self._is_decoding = False
            return self._outcome

    def _follow(self, source: Future[Any], produce: Callable[[], object]) -> None:
        self._source = weakref.ref(source)
        source._when_done(partial(self._finish_with, produce))

    def _finish_with(self, produce: Callable[[], object]) -> None:
        try:
            value = produce()
            if isinstance(value, Future):
                return self._follow(value, value.result)
            self._streams = arrival_streams()
        except BaseException as error:
            self._finish(None, error)
            # The error's traceback has this frame.
            del self, produce
        else:
            for capture in self._captures:
                capture(value)
            self._finish(value, None)
        finally:
            _frames.take_variables()

    def _finish(self, value: object, error: BaseException | None) -> None:
        with self._lock:
            if self._outcome is not None:
                return
            self._outcome, self._captures = (value, error), []
        self._pending.finish()


def _call(function: Callable[[T], object], argument: T) -> object:
    """What it returns may be a handler's result."""
    if code := _frames.code_to_watch(function):
        _frames.watch(code)
    return function(argument)


def _raise(error: BaseException) -> NoReturn:
    """Only a call's own errors are known to survive a copy."""
    if hasattr(error, "may_have_run"):
        raise_a_copy(error)
    raise error


def _without_frames(error: BaseException) -> BaseException:
    """They would lead to the frames of whoever took the result first."""
    error.__context__ = None
    if error.__cause__ is not None:
        _without_frames(error.__cause__)
    return error.with_traceback(None)

"""What happens when a handler does anything but return a value."""

from __future__ import annotations

import inspect
import threading
import traceback
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from . import _frames, _native
from ._future import Future
from ._pickling import name_of
from ._steps import Steps
from ._streams import Streams, arrival_streams, wait_for

if TYPE_CHECKING:
    import asyncio

    from ._loop import HandlerLoop


def current_call() -> _native.ServedCall:
    """The call whose handler runs here. A coroutine's is also that of the tasks that it starts, and of
    `asyncio.to_thread`. Raises UsageError if there is none."""
    return _native.current_call()


class Handlers:
    """The event loop of one agent's handlers, which starts when the first coroutine needs it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: HandlerLoop | None = None
        self._stopped = False

    def wrap(self, function: Callable[..., object], loop: asyncio.AbstractEventLoop | None) -> Served:
        return Served(function, (lambda: loop) if loop else self.own_loop)

    def run_on(self, thread: threading.Thread) -> bool:
        return self._loop is not None and self._loop.thread is thread

    def stop(self) -> None:
        # Without the lock, which a forked child may have inherited. `own_loop` looks again instead.
        self._stopped = True
        if self._loop:
            self._loop.stop()

    def own_loop(self) -> asyncio.AbstractEventLoop:
        from ._loop import HandlerLoop

        with self._lock:
            self._loop = self._loop or HandlerLoop()
        if self._stopped:
            self._loop.stop()
        return self._loop.loop


class Served:
    """One served function. The extension module calls it, and turns to these methods for the rest."""

    # Whether its blocking calls end by its own deadline.
    passes_deadline_on = True

    def __init__(
        self, function: Callable[..., object], loop: Callable[[], asyncio.AbstractEventLoop]
    ) -> None:
        self.function = function
        self._loop = loop
        # The extension module calls one before the function, and the other after it.
        code = _frames.code_to_watch(function)
        self.watch = code and partial(_frames.watch, code)
        self.take_variables = code and _frames.take_variables
        self.may_lock = _frames.code_that_may_lock(function) is not None

    def on_error(
        self, answer: _native.Answer, error: BaseException, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        # With no frame in its traceback, it may come from the call itself.
        if type(error) is TypeError and error.__traceback__ is None and not self._accepts(args, kwargs):
            answer.refuse_arguments(str(error))
        else:
            fail(answer, error)

    def on_awaitable(self, answer: _native.Answer, awaitable: Awaitable[object]) -> None:
        if isinstance(awaitable, Future):
            awaitable._capture_with(answer.capture)
            awaitable.add_done_callback(partial(_answer_with, answer))
            return
        from ._loop import spawn

        answer.run_on_loop()
        try:
            spawn(self._loop(), partial(_await, answer, awaitable, current_call(), arrival_streams()))
        except RuntimeError as error:  # The loop has closed.
            fail(answer, error)
            if inspect.iscoroutine(awaitable):
                awaitable.close()

    def _accepts(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        try:
            inspect.signature(self.function).bind(*args, **kwargs)
        except TypeError:
            return False
        except ValueError:  # It has no signature.
            pass
        return True


def _answer_with(answer: _native.Answer, future: Future[Any]) -> None:
    try:
        result = future.result()
    except BaseException as error:
        fail(answer, error)
    else:
        answer.reply(result)


async def _await(
    answer: _native.Answer,
    awaitable: Awaitable[object],
    call: _native.ServedCall,
    streams: Streams,
) -> None:
    # It keeps the coroutine's variables until the result has been copied.
    frame = [getattr(awaitable, "cr_frame", None)]
    _native.enter_context(call)
    try:
        wait_for(streams)  # The arguments arrived on another thread's.
        result = [await (Steps(answer, awaitable) if answer.is_traced else awaitable)]
        if isinstance(result[0], Future):
            result[0]._capture_with(answer.capture)
            result[0] = await result[0]
    except BaseException as error:  # Even SystemExit fails this call alone, as it does in any handler.
        frame.clear()
        fail(answer, error)
    else:
        # With no names of their own here, a new result is seen to need no copy.
        answer.reply(result.pop(), _frames.variables_of(frame.pop()))


def fail(answer: _native.Answer, error: BaseException) -> None:
    try:
        text = str(error)
    except Exception:
        text = "<its __str__ failed>"
    answer.fail(name_of(type(error)), text, "".join(traceback.format_exception(error)).rstrip())

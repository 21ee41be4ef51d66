"""Served functions, and what happens when one does anything but return a value."""

from __future__ import annotations

import concurrent.futures
import copy
import enum
import inspect
import sys
import threading
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from . import _frames, _native
from ._actors import public_methods
from ._future import Future
from ._pickling import name_of
from ._steps import Steps
from ._streams import Streams, arrival_streams, wait_for

if TYPE_CHECKING:
    import asyncio

    from ._loop import HandlerLoop


def current_call() -> _native.ServedCall:
    """Returns the call that this handler is serving, or raises UsageError outside a handler. It also works in
    the tasks that a coroutine handler starts, and in `asyncio.to_thread`."""
    return _native.current_call()


class Role(enum.IntEnum):
    """As in the core's Handler."""

    FUNCTION = 0
    METHOD = 1
    CONCURRENT_METHOD = 2


def _class_of_method(function: Callable[..., object]) -> str | None:
    """The qualified name of the class, if it is a plain method that is not bound."""
    if not inspect.isfunction(function):
        return None
    owner, _, name = function.__qualname__.rpartition(".")
    is_in_class = owner and not owner.endswith("<locals>") and name == function.__name__
    return (
        owner if is_in_class and next(iter(inspect.signature(function).parameters), None) == "self" else None
    )


class Handlers:
    """The event loop of one agent's handlers, which starts when the first coroutine needs it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: HandlerLoop | None = None
        self._stopped = False
        self._methods: set[tuple[object, ...]] = set()

    def wrap(self, function: Callable[..., object], loop: asyncio.AbstractEventLoop | None) -> Served:
        served = Served(function, (lambda: loop) if loop else self.own_loop)
        if owner := _class_of_method(function):
            served.class_id, served.method = _native.class_id(function.__module__, owner), function.__name__
        return served

    def wrap_methods(
        self, cls: type, is_concurrent: bool, loop: asyncio.AbstractEventLoop | None
    ) -> Iterator[tuple[str, Served]]:
        for name in public_methods(cls):
            # Classes of one name, as from a factory, share a handler, which asks the object for its method.
            key = (_native.class_id(cls), name, is_concurrent, loop)
            if key in self._methods:
                continue
            self._methods.add(key)
            # One that is not a plain function is found through its object, as an override is.
            served = self.wrap(getattr(cls, name), loop)
            served.class_id, served.method = _native.class_id(cls), name
            served.role = Role.CONCURRENT_METHOD if is_concurrent else Role.METHOD
            yield name, served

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
    # For a method: its class, and the name by which an object has it.
    role = Role.FUNCTION
    class_id = 0
    method: str | None = None

    def __init__(
        self, function: Callable[..., object], loop: Callable[[], asyncio.AbstractEventLoop]
    ) -> None:
        self.function = function
        self._loop = loop
        self._inspect(function)

    def override(self, instance: object, bound: Callable[..., object]) -> Served | None:
        """For an object whose method is not the very function that was served. None if that is to run all the
        same, because it is what the program has wrapped around that method."""
        if self.role is Role.FUNCTION and self.method not in getattr(instance, "__dict__", ()):
            definer = next((cls for cls in type(instance).__mro__ if self.method in vars(cls)), None)
            if definer is None or _native.class_id(definer) == self.class_id:
                return None
        other = copy.copy(self)
        other.function = bound
        other._inspect(bound)
        return other

    def _inspect(self, function: Callable[..., object]) -> None:
        # The extension module calls one before the function, and the other after it.
        code = _frames.code_to_watch(function)
        self.watch = code and partial(_frames.watch, code)
        self.take_variables = code and _frames.take_variables
        self.may_lock = _frames.code_that_may_lock(function) is not None

    def on_error(
        self,
        responder: _native.Responder,
        error: BaseException,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        # With no frame in its traceback, it may come from the call itself.
        if type(error) is TypeError and error.__traceback__ is None and not self._accepts(args, kwargs):
            responder.refuse_arguments(str(error))
        else:
            fail(responder, error)

    def fail(self, responder: _native.Responder, error: BaseException) -> None:
        fail(responder, error)

    def on_async_items(self, responder: _native.Responder, items: AsyncIterator[object]) -> None:
        from ._async_items import send_all

        self._run_on_loop(responder, send_all(responder, items))

    def on_future(self, responder: _native.Responder, future: Any) -> None:
        if isinstance(future, Future):
            future._capture_with(responder.capture)
        if isinstance(future, concurrent.futures.Future):
            # Whichever thread ends another library's future must not wait for the peer.
            if not isinstance(future, Future):
                responder.run_on_loop()
            future.add_done_callback(partial(_answer_with, responder))
        elif (asyncio := sys.modules.get("asyncio")) and asyncio.isfuture(future):
            self._run_on_loop(responder, future, future.get_loop())
        else:
            self._run_on_loop(responder, future)

    def _run_on_loop(
        self,
        responder: _native.Responder,
        awaitable: Awaitable[object],
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        from ._loop import spawn

        try:
            loop = loop or self._loop()
            # A loop that is blocked never starts the coroutine, which would name its thread.
            responder.run_on_loop(getattr(loop, "_thread_id", None) or 0)
            spawn(loop, partial(_await, responder, awaitable, current_call(), arrival_streams()))
        except RuntimeError as error:  # The loop has closed.
            fail(responder, error)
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


def _answer_with(responder: _native.Responder, future: concurrent.futures.Future[Any]) -> None:
    try:
        result = future.result()
    except BaseException as error:
        fail(responder, error)
    else:
        responder.reply(result)


async def _await(
    responder: _native.Responder,
    awaitable: Awaitable[object],
    call: _native.ServedCall,
    streams: Streams,
) -> None:
    # It keeps the coroutine's variables until the result has been copied.
    frame = [getattr(awaitable, "cr_frame", None)]
    _native.enter_context(call)
    try:
        wait_for(streams)  # The arguments arrived on another thread's.
        result: list[Any] = [await (Steps(responder, awaitable) if responder.is_traced else awaitable)]
        if isinstance(result[0], Future):
            result[0]._capture_with(responder.capture)
            result[0] = await result[0]
        elif isinstance(result[0], concurrent.futures.Future):
            result[0] = await sys.modules["asyncio"].wrap_future(result[0])
        if (
            responder.is_for_stream
            and isinstance(result[0], Iterator | AsyncIterator)
            and responder.begin_stream()
        ):
            from ._async_items import send_all

            await send_all(responder, result[0])
            result[0] = None
    except BaseException as error:  # Even SystemExit fails this call alone, as it does in any handler.
        frame.clear()
        fail(responder, error)
    else:
        # With no names of their own here, a new result is seen to need no copy.
        responder.reply(result.pop(), _frames.variables_of(frame.pop()))


def fail(responder: _native.Responder, error: BaseException) -> None:
    try:
        text = str(error)
    except Exception:
        text = "<its __str__ failed>"
    responder.fail(name_of(type(error)), text, "".join(traceback.format_exception(error)).rstrip())

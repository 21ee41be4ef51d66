"""Runs the coroutines of `async def` handlers."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from . import _native
from ._steps import OwnModes, Steps

# Seconds that leaving waits for cancelled handlers.
_JOIN_TIMEOUT = 0.05

# A loop holds its tasks weakly.
_tasks: set[asyncio.Task[None]] = set()


def spawn(loop: asyncio.AbstractEventLoop, coroutine: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """From any thread. Raises RuntimeError if the loop has closed."""

    def start() -> None:
        task = loop.create_task(Steps(OwnModes(), coroutine()))
        _tasks.add(task)
        task.add_done_callback(_tasks.discard)

    loop.call_soon_threadsafe(start)


def _make_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    """A handler may start a task without knowing it, as `wait_for` and `gather` do."""
    if asyncio.iscoroutine(coroutine) and type(coroutine) is not Steps:
        coroutine = Steps(OwnModes(inherits=True), coroutine)
    return asyncio.Task(coroutine, loop=loop, **options)


class _Executor(ThreadPoolExecutor):
    """All handlers share the threads of `asyncio.to_thread`, so each job starts from PyTorch's defaults."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        def job() -> Any:
            _native.follow_thread_count()
            try:
                return function(*args, **kwargs)
            finally:
                if not _native.has_default_modes():
                    from ._torch_modes import reset

                    reset()

        return super().submit(job)


class HandlerLoop:
    """An event loop on a thread of its own, so that handlers run whatever the program's threads wait for."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.loop.set_task_factory(_make_task)
        self.loop.set_default_executor(_Executor(thread_name_prefix="asyncio"))
        self._stopped = asyncio.Event()
        self.thread = threading.Thread(target=self._run, name="tensorcall-asyncio", daemon=True)
        self.thread.start()

    def stop(self) -> None:
        """Cancels the handlers that are still running. Does nothing in a forked child."""
        if not self.thread.is_alive():
            return
        with contextlib.suppress(RuntimeError):  # It has closed meanwhile.
            self.loop.call_soon_threadsafe(self._stopped.set)
        if self.thread is not threading.current_thread():
            self.thread.join(_JOIN_TIMEOUT)

    def _run(self) -> None:
        with contextlib.closing(self.loop):
            self.loop.run_until_complete(self._stopped.wait())
            while tasks := asyncio.all_tasks(self.loop):
                for task in tasks:
                    task.cancel()
                self.loop.run_until_complete(asyncio.wait(tasks))
            self.loop.run_until_complete(self.loop.shutdown_asyncgens())


async def in_own_thread(function: Callable[[], None]) -> None:
    """For a wait that may last as long as the program, and so must take no thread of the loop's pool."""
    pool = ThreadPoolExecutor(1)
    try:
        await asyncio.wrap_future(pool.submit(function))
    finally:
        pool.shutdown(wait=False)

"""The threads of `num_worker_threads`, which run the user's functions and callbacks in order of arrival.

The agent's own threads only queue the work. So the library's calls never wait behind the user's, and a call
that expires in the queue still runs, as it does in PyTorch.
"""

from __future__ import annotations

import atexit
import ctypes
import queue
import threading
import time
import weakref
from collections.abc import Callable

from .._native import follow_thread_count
from .._streams import on_current_streams
from .._torch_modes import has_defaults, reset

Job = Callable[[], object]

# Seconds that exit waits for the functions that still run.
_EXIT_GRACE = 1.0
_pools: weakref.WeakSet[ThreadPool] = weakref.WeakSet()


class ThreadPool:
    """Any thread may use it."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._started: set[threading.Thread] = set()
        self._has_stopped = False
        _pools.add(self)

    def submit(self, job: Job) -> None:
        """The job must not raise. It runs on the CUDA streams that are current now."""
        with self._lock:
            if self._has_stopped:
                return
            if len(self._started) < self._size:
                thread = threading.Thread(target=self._work, name="tc-pool", daemon=True)
                thread.start()
                self._started.add(thread)
            self._jobs.put(on_current_streams(job))

    def owns_current_thread(self) -> bool:
        return threading.current_thread() in self._started

    def stop(self) -> None:
        """Drops the jobs that have not begun, and does not wait for the others."""
        # Without the lock, which a forked child may have inherited.
        self._has_stopped = True
        self._jobs.put(None)

    def _work(self) -> None:
        try:
            while job := self._jobs.get():
                if not self._has_stopped:
                    follow_thread_count()
                    job()
                    if not has_defaults():
                        reset()
                del job
        finally:
            self._jobs.put(None)


# A thread that returns from one of PyTorch's operators to a finalizing interpreter aborts the process. So
# these get a SystemExit first, as the agent's own do.
@atexit.register
def _end_threads() -> None:
    running = []
    for pool in list(_pools):
        pool.stop()
        running += [thread for thread in list(pool._started) if thread.is_alive()]
    for thread in running:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
        )
    deadline = time.monotonic() + _EXIT_GRACE
    for thread in running:
        thread.join(max(deadline - time.monotonic(), 0))

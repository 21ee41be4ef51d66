"""A call's result as a torch Future."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from .._exceptions import raise_a_copy
from .._streams import wait_for
from ._calling import Started
from ._compiling import never_compiled
from ._modes import Modes


class _Failing(torch.futures.Future[Any]):
    error: BaseException | None = None

    def set_exception(self, result: BaseException) -> None:
        # The future hides what it holds from the collector, so that must not get a traceback.
        self.error = result.with_traceback(None)
        self._set_unwrap_func(raise_a_copy)
        self.set_result(result)


class CallFuture(_Failing):
    """Its own `wait` can be interrupted, and reads the reply without the help of another thread."""

    def __init__(self, call: Started) -> None:
        super().__init__()
        self._call = call
        self._modes: Modes | None = Modes()
        self._turn = threading.Lock()
        self._has_callbacks = False
        call.future.add_done_callback(self._complete_in_pool if call.worker.pool else self._complete)

    @never_compiled
    def wait(self) -> Any:
        if not self.done():
            self._call.future.wait()
            # Callbacks may block, so they are left to one of the worker's threads.
            pool = self._call.worker.pool
            if not self._has_callbacks or (pool and pool.owns_current_thread()):
                self._complete()
        value = super().wait()
        wait_for(self._call.future._streams)
        return value

    @never_compiled
    def then(self, callback: Callable[[Any], Any]) -> torch.futures.Future[Any]:
        self._has_callbacks = True
        return super().then(callback)

    @never_compiled
    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        self._has_callbacks = True
        super().add_done_callback(callback)

    def _complete_in_pool(self, _: object) -> None:
        if not self._turn.locked():
            self._call.worker.call_back_in_pool(self._complete)

    def _complete(self, _: object = None) -> None:
        if not self._turn.acquire(blocking=False) or self.done():
            return
        # It holds the autograd context, which the future may long outlive.
        modes, self._modes = self._modes, None
        assert modes
        with modes.restored():
            try:
                value = self._call.finish()
            except BaseException as error:
                with modes.overriding_operators():
                    self.set_exception(error)
            else:
                with modes.overriding_operators():
                    self.set_result(value)


_pytorchs_collect_all = torch._C._collect_all


@never_compiled
def _collect_all(futures: list[Any]) -> Any:
    collected = _pytorchs_collect_all(futures)
    calls = [future for future in futures if isinstance(future, CallFuture)]
    if not calls:
        return collected
    result = _Failing()
    turn = threading.Lock()
    given = list(futures)

    def fail_with(call: CallFuture) -> None:
        if call.error and turn.acquire(blocking=False):
            result.set_exception(call.error)

    def end(done: Any) -> None:
        if not turn.acquire(blocking=False):
            return
        try:
            done.wait()
        except Exception as error:
            result.set_exception(error)
        else:
            result.set_result(given)

    for call in calls:
        call.add_done_callback(fail_with)
    collected.add_done_callback(end)
    return result


def make_collections_fail_early(early: bool) -> None:
    """`wait_all` and `collect_all` end at the first failure only if that was set from C++, where its type is
    lost. So the function behind both is wrapped while RPC is initialized. It treats other futures as
    before."""
    torch._C._collect_all = _collect_all if early else _pytorchs_collect_all

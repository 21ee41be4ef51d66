"""A graceful shutdown that does not wait for ever on a function which waits for a worker that has died."""

import threading

from ..._errors import Error, UsageError
from ..._log import logger
from .._worker import Worker

# How often in a row, a second apart, all must be leaving with no call that anybody waits for.
QUIET_LOOKS = 10


class Leaving:
    """Made before the worker joins."""

    def __init__(self, worker: Worker, is_dynamic: bool) -> None:
        self._worker = worker
        self._is_dynamic = is_dynamic
        self._has_begun = False
        self._has_given_up = False
        self._ended = threading.Event()
        worker.offer(self.is_quiet)
        worker.offer(self.give_up)

    def wait(self, timeout: float | None) -> None:
        self._has_begun = True
        watcher = threading.Thread(target=self._watch, name="tc-leaving", daemon=True)
        watcher.start()
        try:
            self._worker.shutdown(timeout)
        except UsageError:
            if not self._has_given_up:
                raise
        finally:
            self._ended.set()

    def is_quiet(self, own_calls: int = 1) -> bool:
        return self._has_begun and self._worker._agent.awaited_calls() <= own_calls

    # A handler cannot close the worker, since a shutdown that has just succeeded would wait for it.
    def give_up(self) -> None:
        self._has_given_up = True

    def _watch(self) -> None:
        looks = 0
        while not self._ended.wait(1):
            if self._has_given_up:
                logger.warning("%s shuts down without the functions that run for nobody", self._worker.name)
                self._worker.close()
                return
            try:
                others = self._others()
                is_quiet = others is not None and self.is_quiet(0) and all(self._ask(others, "is_quiet"))
                looks = looks + 1 if is_quiet else 0
                if others is not None and looks >= QUIET_LOOKS:
                    self.give_up()
                    self._ask(others, "give_up")
            except Error:
                looks = 0

    def _others(self) -> list[int] | None:
        """Those that this worker watches too. None if nobody has gone, or another one does the watching."""
        if not self._worker.has_lost_a_peer:
            return None
        if self._is_dynamic:
            return []
        first, *others = (member.rank for member in self._worker.members())
        return others if first == self._worker.rank else None

    def _ask(self, ranks: list[int], function: str) -> list[bool]:
        calls = [self._worker.call_async(rank, function) for rank in ranks]
        for call in calls:
            call.wait()
        return [call.result() for call in calls]

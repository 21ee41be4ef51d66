"""What a ModelSync hands out for a version that comes in steps."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from .. import _native
from .._errors import UsageError


class Prefetched:
    """The changes that `ModelSync.prefetch` has fetched, ready to be applied to the model."""

    def __init__(self, fetched: _native.Prefetched, apply: Callable[[], int]) -> None:
        self.version = fetched.number
        """The number of the version that was fetched."""
        self.bytes = fetched.bytes
        """The number of bytes that were fetched. They stay in memory until `apply`."""
        self._apply = apply

    def apply(self) -> int:
        """Writes the changes to the model, and returns the model's version. Nothing else may use the model
        meanwhile.

        This needs no other rank, unless the model has changed since the prefetch. It then does a whole pull,
        which may bring a later version.
        """
        return self._apply()


class WeightStream(Iterator[tuple[str, Any]]):
    """An iterator over the names and tensors of one version, which `ModelSync.stream` returns. It fetches
    them in buckets as you iterate."""

    def __init__(self, buckets: _native.Buckets, on_progress: Callable[[int], None]) -> None:
        self.version = buckets.number
        """The number of that version."""
        self._buckets: _native.Buckets | None = buckets
        self._on_progress = on_progress
        self._ready: deque[tuple[str, Any]] = deque()
        self._in_use = threading.Lock()
        self._has_begun = False
        self._has_failed = False

    def __next__(self) -> tuple[str, Any]:
        if not self._in_use.acquire(blocking=False):
            raise UsageError("another thread is taking from this stream of weights")
        try:
            if self._has_failed:
                raise UsageError("this stream of weights has failed, and the model needs another pull")
            if not self._ready and self._buckets:
                self._take_bucket(self._buckets)
            if len(self._ready) <= 1 and self._buckets and self._buckets.is_at_end():
                self._buckets = None
                self._on_progress(self.version)
            if not self._ready:
                raise StopIteration
            return self._ready.popleft()
        finally:
            self._in_use.release()

    def _take_bucket(self, buckets: _native.Buckets) -> None:
        try:
            bucket = buckets.next()
        except BaseException as error:
            self._buckets, self._has_failed = None, True
            if self._has_begun:
                say_torn(error)
            raise
        self._ready.extend(bucket[0] if bucket else ())
        self._has_begun = True
        self._on_progress(0)


def say_torn(error: BaseException) -> None:
    text = "The model now holds parts of two versions, and needs another pull"
    if text in str(error):
        return
    if type(error).__module__.startswith("tensorcall") and error.args:
        error.args = (f"{error.args[0]}. {text}", *error.args[1:])
    else:
        vars(error).setdefault("__notes__", []).append(text)

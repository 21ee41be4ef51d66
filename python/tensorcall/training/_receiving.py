"""What a ModelSync hands out for a version that comes in steps."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from .. import _native
from .._errors import UsageError


class Prefetched:
    """What a model lacks of a version, fetched while the model goes on serving."""

    def __init__(self, fetched: _native.Prefetched, apply: Callable[[], int]) -> None:
        self.version = fetched.number
        self.bytes = fetched.bytes
        """What it took to fetch, and holds until it is applied."""
        self._apply = apply

    def apply(self) -> int:
        """Writes it to the model, which nothing else may use meanwhile, and returns the model's version.

        This needs no other rank. But if the model has changed since the prefetch, it is a whole pull, which
        may bring a later version.
        """
        return self._apply()


class WeightStream(Iterator[tuple[str, Any]]):
    """The names and tensors of one version. They are fetched in buckets, as they are taken."""

    def __init__(self, buckets: _native.Buckets, on_progress: Callable[[int], None]) -> None:
        self.version = buckets.number
        self._buckets: _native.Buckets | None = buckets
        self._on_progress = on_progress
        self._ready: deque[tuple[str, Any]] = deque()
        self._has_begun = False
        self._has_failed = False

    def __next__(self) -> tuple[str, Any]:
        if not self._ready:
            self._ready.extend(self._next_bucket())
        return self._ready.popleft()

    def _next_bucket(self) -> list[tuple[str, Any]]:
        if self._has_failed:
            raise UsageError("this stream of weights has failed, and the model needs another pull")
        try:
            bucket = self._buckets.next() if self._buckets else None
        except BaseException as error:
            self._buckets, self._has_failed = None, True
            if self._has_begun:
                say_torn(error)
            raise
        if bucket is None:
            if self._buckets:
                self._on_progress(self.version)
            self._buckets = None
            raise StopIteration
        self._has_begun = True
        self._on_progress(0)
        return bucket[0]


def say_torn(error: BaseException) -> None:
    text = "The model now holds parts of two versions, and needs another pull"
    if text in str(error):
        return
    if type(error).__module__.startswith("tensorcall") and error.args:
        error.args = (f"{error.args[0]}. {text}", *error.args[1:])
    else:
        vars(error).setdefault("__notes__", []).append(text)

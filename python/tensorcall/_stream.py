"""The items of a served generator, as its caller takes them."""

from __future__ import annotations

from typing import Generic, TypeVar

from . import _native
from ._into import receive_into
from ._waiting import until_ready

T = TypeVar("T")

_NOTHING_YET = object()


class Stream(Generic[T]):
    """The items of a served generator, as an iterator for `for` and `async for`. If the generator fails, the
    error is raised in place of the next item, and the stream ends.

    Closing the stream stops the generator. So does the end of a `with` block, or dropping the stream.
    """

    __slots__ = ("__weakref__", "_into", "_items")

    def __init__(self, items: _native.Items, into: object) -> None:
        self._items = items
        self._into = into

    def close(self) -> None:
        """Stops the generator, and drops the items that have not been taken. Any thread may call it."""
        self._items.close()

    async def aclose(self) -> None:
        self.close()

    """The same as `close`, for `contextlib.aclosing`."""

    def __iter__(self) -> Stream[T]:
        return self

    def __next__(self) -> T:
        item: T = self._items.next()
        return item if self._into is None else receive_into(self._into, item)

    def __aiter__(self) -> Stream[T]:
        return self

    async def __anext__(self) -> T:
        item: T
        while (item := self._items.next_or(_NOTHING_YET)) is _NOTHING_YET:
            await until_ready(self._items.when_ready())
        return item if self._into is None else receive_into(self._into, item)

    def __enter__(self) -> Stream[T]:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Stream[T]:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

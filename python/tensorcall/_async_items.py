"""Streams the items of an asynchronous generator, on its event loop."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Iterator

from . import _native
from ._waiting import on_loop

# A generator that never awaits, with a consumer that keeps up, would hold its loop for ever.
_ITEMS_IN_A_ROW = 64


async def _as_async(items: Iterator[object]) -> AsyncIterator[object]:
    try:
        for item in items:
            yield item
    finally:
        if close := getattr(items, "close", None):
            close()


async def send_all(responder: _native.Responder, items: AsyncIterator[object] | Iterator[object]) -> None:
    """A plain iterator is one that a coroutine has returned, and runs where that did."""
    items = items if isinstance(items, AsyncIterator) else _as_async(items)
    task = asyncio.current_task()
    is_awaiting_item = False

    def interrupt() -> None:
        if is_awaiting_item and task:
            task.cancel()

    responder.when_closed(on_loop(interrupt))
    call = _native.current_call()
    try:
        for count in itertools.count(1):
            if call.cancelled:
                return
            try:
                is_awaiting_item = True
                after = responder.send_item(await anext(items))
            except StopAsyncIteration:
                return
            finally:
                is_awaiting_item = False
            if after == _native.PAUSE:
                resumed = asyncio.Event()
                responder.pause(on_loop(resumed.set))
                await resumed.wait()
            elif after != _native.GO_ON:
                return
            elif count % _ITEMS_IN_A_ROW == 0:
                await asyncio.sleep(0)
    finally:
        if close := getattr(items, "aclose", None):
            await close()

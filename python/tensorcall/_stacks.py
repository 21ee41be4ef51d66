"""The stacks of threads and of handlers' coroutines, and the locks that they wait for, for `doctor` and
`top`. This runs on a thread of its own, and calls none of the program's code.

A lock does not know its holder, unless it is an RLock. So this reads the source: a stack waits for a lock if
it stands at `with lock:` or `lock.acquire()`, and holds it if one of its frames is within such a `with`.
"""

import gc
import inspect
import linecache
import re
import sys
import threading
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import FrameType, MemberDescriptorType
from typing import Any

# The outermost frame comes first.
Stack = list[FrameType]

_MOST_FRAMES = 40
_OWN_FOLDER = f"{Path(__file__).parent}/"
_WITH = re.compile(r"\s*(?:async\s+)?with\s+([\w.]+)\s*:")
_ACQUIRE = re.compile(r"\s*(?:await\s+)?([\w.]+)\.acquire\(\)")
_LOCK, _RLOCK = type(threading.Lock()), type(threading.RLock())


def read(threads: dict[int, FrameType], owners: list[int], with_frames: bool) -> list[dict[str, object]]:
    """An owner is a thread's id, or the key of a coroutine's call. The holders of their locks are added."""
    stacks = {thread: _of_thread(frame) for thread, frame in threads.items()} | dict(_of_coroutines())
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    holders = cache(lambda: _holders_in(stacks))
    found: dict[int, dict[str, object]] = {}
    if with_frames:
        owners.append(threading.main_thread().ident or 0)
    while owners:
        if (owner := owners.pop()) in found or owner not in stacks:
            continue
        entry = found[owner] = {"owner": str(owner), "name": names.get(owner, "")}
        if awaited := _awaited_lock(stacks[owner]):
            name, lock = awaited
            holder = _owner_of(lock) if type(lock) is _RLOCK else holders().get(lock)
            if holder is not None and (holder != owner or type(lock) is not _RLOCK):
                entry.update(lock=name, holder=str(holder))
                owners.append(holder)
        if with_frames:
            shown = [frame for frame in stacks[owner] if not frame.f_code.co_filename.startswith(_OWN_FOLDER)]
            entry["frames"] = [_describe(frame) for frame in shown[-_MOST_FRAMES:]]
    return list(found.values())


def _describe(frame: FrameType) -> dict[str, object]:
    code, line = frame.f_code, frame.f_lineno or 0
    return {"file": code.co_filename, "line": line, "function": code.co_name, "source": _line(frame).strip()}


def _line(frame: FrameType, number: int | None = None) -> str:
    return linecache.getline(frame.f_code.co_filename, number or frame.f_lineno or 0)


def _of_thread(frame: FrameType | None) -> Stack:
    stack = []
    while frame:
        stack.append(frame)
        frame = frame.f_back
    return stack[::-1]


def _of_coroutines() -> Iterator[tuple[int, Stack]]:
    """One that is running is left out, since its frames are its thread's."""
    for task in list(getattr(sys.modules.get("tensorcall._loop"), "_tasks", ())):
        coroutine = task.get_coro()
        frame = getattr(coroutine, "cr_frame", None)
        if frame and coroutine.cr_await is not None and (responder := frame.f_locals.get("responder")):
            yield responder.key, list(_awaiting(coroutine.cr_await))


def _awaiting(awaitable: Any) -> Iterator[FrameType]:
    while awaitable is not None:
        if type(awaitable).__module__ == "tensorcall._steps":
            awaitable = awaitable._steps
        elif type(awaitable).__name__ in ("async_generator_asend", "coroutine_wrapper"):
            awaitable = gc.get_referents(awaitable)[0]
        else:
            if inspect.iscoroutine(awaitable):
                frame, awaitable = awaitable.cr_frame, awaitable.cr_await
            elif inspect.isasyncgen(awaitable):
                frame, awaitable = awaitable.ag_frame, awaitable.ag_await
            elif inspect.isgenerator(awaitable):
                frame, awaitable = awaitable.gi_frame, awaitable.gi_yieldfrom
            else:
                return
            if frame:
                yield frame


def _awaited_lock(stack: Stack) -> tuple[str, Any] | None:
    """Its name in the source, and the lock."""
    frame = next(
        (each for each in reversed(stack) if each.f_globals.get("__name__") != "asyncio.locks"), None
    )
    if not frame or not (match := _WITH.match(_line(frame)) or _ACQUIRE.match(_line(frame))):
        return None
    lock: Any = _look_up(match[1], frame)
    return (match[1], lock) if type(lock) is _RLOCK or (_is_lock(lock) and lock.locked()) else None


def _is_lock(value: object) -> bool:
    return any(type(value) is kind for kind in (_LOCK, getattr(sys.modules.get("asyncio"), "Lock", None)))


def _owner_of(rlock: object) -> int | None:
    owner = re.search(r"owner=([1-9]\d*)", repr(rlock))
    return int(owner[1]) if owner else None


def _holders_in(stacks: dict[int, Stack]) -> dict[object, int | None]:
    """By lock. It is None if there seem to be two, since a Condition lets go of its lock within the block."""
    holders: dict[object, int | None] = {}
    for owner, stack in stacks.items():
        for lock in filter(_is_lock, (_look_up(name, frame) for frame in stack for name in _entered(frame))):
            holders[lock] = owner if holders.get(lock, owner) == owner else None
    return holders


def _entered(frame: FrameType) -> Iterator[str]:
    """The names in the `with` statements around its current line."""
    indentation = None
    for number in range(frame.f_lineno or 0, frame.f_code.co_firstlineno - 1, -1):
        line = _line(frame, number)
        text = line.lstrip()
        if (
            not text
            or text.startswith("#")
            or (indentation is not None and len(line) - len(text) >= indentation)
        ):
            continue
        if indentation is not None and (match := _WITH.match(line)):
            yield match[1]
        if not (indentation := len(line) - len(text)):
            return


def _look_up(name: str, frame: FrameType) -> object:
    """It runs no property. Reading `f_locals` keeps their values alive, so a global is found without that."""
    first, *attributes = name.split(".")
    code = frame.f_code
    is_local = first in code.co_varnames + code.co_cellvars + code.co_freevars
    value = (frame.f_locals if is_local else frame.f_globals).get(first)
    for attribute in attributes:
        whole, value = value, inspect.getattr_static(value, attribute, None)
        if type(value) is MemberDescriptorType:
            try:
                value = value.__get__(whole)
            except (AttributeError, TypeError):
                return None
    return value

"""Who is in a group."""

import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from ._errors import UsageError
from ._log import logger


@dataclass(frozen=True, kw_only=True)
class Member:
    """A member of a group, as `members` lists it."""

    rank: int
    name: str
    incarnation: int
    """A random number that differs for each agent. A restarted worker has its old name and a new
    incarnation."""


@dataclass(frozen=True, kw_only=True)
class MemberChange:
    """What a `watch_members` callback gets when a member joins or leaves."""

    kind: Literal["joined", "left"]
    """A member has left if it said so, has exited, or has been unreachable for too long."""
    member: Member


def member(rank: int, name: str, incarnation: int) -> Member:
    return Member(rank=rank, name=name, incarnation=incarnation)


class Watcher:
    """One callback of `watch_members`."""

    def __init__(self, callback: Callable[[MemberChange], object]) -> None:
        if not callable(callback):
            raise UsageError(f"watch_members takes a function, and not {callback!r}")
        if inspect.iscoroutinefunction(callback):
            raise UsageError(
                "watch_members takes a plain function, which may use asyncio.run_coroutine_threadsafe, "
                f"and {callback!r} is `async def`"
            )
        self.callback = callback

    def weakly(self) -> Callable[[bool, tuple[int, str, int]], None]:
        """For the extension module. The garbage collector cannot see what that holds, and most callbacks
        refer to their agent."""
        return partial(_tell, weakref.ref(self))


def _tell(reference: weakref.ref[Watcher], has_joined: bool, who: tuple[int, str, int]) -> None:
    try:
        if watcher := reference():
            watcher.callback(MemberChange(kind="joined" if has_joined else "left", member=member(*who)))
    except Exception:
        logger.exception("a callback of watch_members raised an exception")

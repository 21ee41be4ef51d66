"""The agents and clients that are in a group, and what becomes of them when the process forks or exits."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
from typing import TYPE_CHECKING

from . import _native
from ._errors import UsageError

if TYPE_CHECKING:
    from ._agent import ProcessGroupAgent
    from ._caller import Caller
    from ._client import Client

# Each stays until it leaves or is closed, whether or not the program still refers to it.
members: set[ProcessGroupAgent | Client] = set()


def caller_of(reference: _native.Reference) -> Caller:
    """The one that made or received it."""
    for each in list(members):
        if each._agent.holds(reference):
            return each
    raise UsageError("the agent that made or received this reference has left its group")


def _flush_sends() -> None:
    # An interactive interpreter outlives its errors.
    if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1"):
        return
    with contextlib.suppress(KeyboardInterrupt):
        for each in list(members):
            each._agent.flush_sends()


def _at_exit() -> None:
    _flush_sends()
    _native.begin_exit()
    for each in list(members):
        each._leave()
    _native.end_handlers()


atexit.register(_at_exit)
# A process that multiprocessing has forked runs only these.
threading._register_atexit(_flush_sends)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_native.after_fork)

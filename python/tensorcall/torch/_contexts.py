"""Autograd contexts: what one worker knows of each, and which is current on a thread."""

import itertools
import threading
from collections import OrderedDict
from typing import Protocol

from torch import Tensor

from .._errors import UsageError

# An id is its creator's rank, some bits of its incarnation, and a count.
_RANK_SHIFT = 48
_COUNT_BITS = 36
# A call may arrive after the news that its context is over, and must not bring that back.
_REMEMBERED = 1 << 14


class RunningPass(Protocol):
    """What a context and the nodes of messages need of a `Pass`, which is built on them."""

    def collect(self, number: int, place: int) -> Tensor | None: ...
    def deliver(self, sender: int, number: int, gradients: tuple[Tensor | None, ...]) -> None: ...
    def abort(self, failure: str) -> None: ...


class Context:
    """Any thread may use it."""

    def __init__(self, context_id: int, rank: int) -> None:
        self.id = context_id
        self.rank = rank
        self.is_over = False
        # The workers that this one has called in it, and must tell when it is over.
        self.callees: set[int] = set()
        # The ends of the graph of each message that this worker has sent, by its number.
        self.sent: dict[int, list[Tensor]] = {}
        self.passes: dict[int, RunningPass] = {}
        self.gradients: dict[Tensor, Tensor] = {}
        self.lock = threading.Lock()

    def admits_call_to(self, rank: int) -> bool:
        with self.lock:
            if not self.is_over:
                self.callees.add(rank)
            return not self.is_over


class Contexts:
    """Those of one worker. Any thread may use it."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._open: dict[int, Context] = {}
        self._over: OrderedDict[int, None] = OrderedDict()
        self._lock = threading.Lock()
        self._count = itertools.count()

    def create(self, incarnation: int) -> Context:
        serial = (incarnation << _COUNT_BITS) + next(self._count)
        context = Context(self._rank << _RANK_SHIFT | serial % (1 << _RANK_SHIFT), self._rank)
        self._open[context.id] = context
        return context

    def enter(self, context_id: int) -> Context | None:
        """For a call that was made in it. None if it is over."""
        with self._lock:
            if context_id not in self._open and context_id not in self._over:
                self._open[context_id] = Context(context_id, self._rank)
            return self._open.get(context_id)

    def find(self, context_id: int) -> Context:
        if (context := self._open.get(context_id)) is None:
            raise UsageError(
                f"rank {self._rank} has no autograd context {context_id!r}: its block has ended, or none of "
                "its calls came here"
            )
        return context

    def end(self, context_id: int) -> set[int]:
        """Returns the workers to tell."""
        with self._lock:
            context = self._open.pop(context_id, None)
            self._over[context_id] = None
            if len(self._over) > _REMEMBERED:
                self._over.popitem(last=False)
        if context is None:
            return set()
        with context.lock:
            context.is_over = True
        while context.passes:
            context.passes.popitem()[1].abort("its autograd context has ended")
        return context.callees - {self._rank}

    def created_by(self, rank: int, incarnation: int) -> list[int]:
        prefix = (rank << _RANK_SHIFT | (incarnation << _COUNT_BITS) % (1 << _RANK_SHIFT)) >> _COUNT_BITS
        return [each for each in list(self._open) if each >> _COUNT_BITS == prefix]


class _ThisThread(threading.local):
    context: Context | None = None
    running: RunningPass | None = None


this_thread = _ThisThread()

"""Holds back a thread that starts calls faster than its peer ends them.

PyTorch has no flow control, so a program may count on a call getting through while earlier ones block, and
the agent's credit would deadlock it. This window only makes a caller wait while calls go on ending. When none
does, they may be waiting for the very call that is held back, and the window doubles.
"""

import threading

import torch
from torch import Tensor

from .._values import Borrowed

WINDOW_BYTES = 256 << 20
# PyTorch runs this many at once by default, so these are never held back, however large.
ALWAYS_ADMITTED = 16
# Seconds without an ended call before the window doubles. They double too, so that the window stops growing
# for a peer that is merely slow.
FIRST_STALL = 0.5
_LONGEST_STALL = 8.0
# What a call costs besides its arguments: futures here, and perhaps a thread there.
_CALL_BYTES = 16 << 10
# Small calls are charged to the last of a run of this size, so that few need to be followed.
_RUN_BYTES = 256 << 10

_COMPRESSED = torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc


class Window:
    """For the calls to one peer that no thread waits for. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._uncharged = 0
        self._calls = 0
        self._bytes = 0
        self._doublings = 0

    def admit(self, request: tuple[object, ...], timeout: float) -> int:
        """Waits for room. Unless it returns 0, that must be given to `release` when the call ends."""
        size = sum(map(_bytes_of, request), _CALL_BYTES)
        with self._lock:
            self._uncharged += size
            if self._uncharged < _RUN_BYTES:
                return 0
            charge, self._uncharged = self._uncharged, 0
            while self._calls >= ALWAYS_ADMITTED and self._bytes >= WINDOW_BYTES << self._doublings:
                self._wait(timeout)
            self._calls += 1
            self._bytes += charge
        return charge

    def release(self, charge: int) -> None:
        with self._lock:
            self._calls -= 1
            self._bytes -= charge
            if self._calls < ALWAYS_ADMITTED // 2 or self._bytes < WINDOW_BYTES // 2:
                self._doublings = 0
            self._changed.notify_all()

    def _wait(self, timeout: float) -> None:
        doublings = self._doublings
        # The calls that block must not expire meanwhile.
        longest = min(_LONGEST_STALL, timeout / 16) if timeout else _LONGEST_STALL
        if not self._changed.wait(min(FIRST_STALL * 2**doublings, longest)) and doublings == self._doublings:
            self._doublings += 1
            self._changed.notify_all()


def _bytes_of(part: object) -> int:
    if isinstance(part, Tensor):
        if part.is_sparse:
            return part._values().nbytes + part._indices().nbytes
        return (part.detach().values() if part.layout in _COMPRESSED else part).numel() * part.element_size()
    if isinstance(part, tuple):
        return sum(map(_bytes_of, part))
    if isinstance(part, bytes | str):
        return len(part)
    return _bytes_of(part.tensor) if isinstance(part, Borrowed) else getattr(part, "nbytes", 0)

"""Which workers are alive, for those that meet at a file. Each holds a lock on one byte of it, and the kernel
ends that with the process. The file's length says how far to look."""

import contextlib
import fcntl
import os
from collections.abc import Iterator

from ..._errors import JoinError

_TURN, _STATIC, _RANK_ZERO = range(3)


class LockFile:
    def __init__(self, path: str) -> None:
        try:
            self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        except OSError as error:
            raise JoinError(f"cannot meet at that file: {error}") from None

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Workers join one at a time."""
        self._lock(fcntl.LOCK_EX, _TURN)
        try:
            yield
        finally:
            self._lock(fcntl.LOCK_UN, _TURN)

    def take_last_turn(self) -> None:
        """It lasts until `close`."""
        self._lock(fcntl.LOCK_EX, _TURN)

    def sign(self, rank: int) -> None:
        os.pwrite(self._file, b"\0", _RANK_ZERO + rank)
        self._lock(fcntl.LOCK_SH, _RANK_ZERO + rank)

    def sign_as_static(self) -> None:
        self._lock(fcntl.LOCK_SH, _STATIC)

    def has_static_workers(self) -> bool:
        return self._is_held(_STATIC)

    def ranks(self) -> set[int]:
        """Those of the dynamic workers. Only before this one signs."""
        ends = range(_RANK_ZERO, os.fstat(self._file).st_size)
        return {byte - _RANK_ZERO for byte in ends if self._is_held(byte)}

    def close(self) -> None:
        os.close(self._file)

    def _is_held(self, byte: int) -> bool:
        try:
            self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB, byte)
        except (BlockingIOError, PermissionError):
            return True
        self._lock(fcntl.LOCK_UN, byte)
        return False

    def _lock(self, operation: int, byte: int) -> None:
        fcntl.lockf(self._file, operation, 1, byte)

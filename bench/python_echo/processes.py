"""Fresh processes for each trial. They are forked, because importing torch takes seconds."""

import ctypes
import multiprocessing
import os
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

LIBC = ctypes.CDLL(None)
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8

# Sends a value to the process that forked this one.
Tell = Callable[[object], None]


def die_with(parent: int, by: signal.Signals) -> None:
    LIBC.prctl(PR_SET_PDEATHSIG, by)
    if os.getppid() != parent:
        os._exit(1)


@contextmanager
def leaving_no_process() -> Iterator[None]:
    """Adopts the descendants that lose their parents, as Ray's agents do, and ends them after the block."""
    LIBC.prctl(PR_SET_CHILD_SUBREAPER, 1)
    listing = Path(f"/proc/self/task/{os.getpid()}/children")
    try:
        yield
    finally:
        while children := listing.read_text().split():
            for child in map(int, children):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)


def keep_freed_memory() -> None:
    """As in peers/strings.h. A child inherits it."""
    LIBC.mallopt(M_MMAP_MAX, 0)
    LIBC.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    LIBC.mallopt(M_ARENA_MAX, 1)


@contextmanager
def reserved_port() -> Iterator[int]:
    """As `reserve_port` in harness/loopback.h."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        yield holder.getsockname()[1]


@contextmanager
def forked(body: Callable[[Tell], object]) -> Iterator["Connection[Any, Any]"]:
    """Runs `body` in a child that lives no longer than the block. Call this before any thread starts."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    parent = os.getpid()

    def run() -> None:
        die_with(parent, signal.SIGKILL)
        body(writer.send)

    child = context.Process(target=run)
    child.start()
    writer.close()
    try:
        yield reader
    finally:
        child.kill()
        child.join()
        reader.close()

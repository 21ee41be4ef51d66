"""Every interpreter that runs under AddressSanitizer imports this as it starts."""

import contextlib
import ctypes
import os
import time
from pathlib import Path

# The values of PyMemAllocatorDomain.
RAW, MEM, OBJ = range(3)


class Allocator(ctypes.Structure):
    """PyMemAllocatorEx."""

    _fields_ = [(name, ctypes.c_void_p) for name in ("context", "malloc", "calloc", "realloc", "free")]


def allocator_of(domain):
    allocator = Allocator()
    ctypes.pythonapi.PyMem_GetAllocator(domain, ctypes.byref(allocator))
    return allocator


def allocate_with(allocator):
    for domain in MEM, OBJ:
        ctypes.pythonapi.PyMem_SetAllocator(domain, ctypes.byref(allocator))


RAW_MEMORY, POOLS = allocator_of(RAW), allocator_of(OBJ)
# Objects come from malloc, so that the sanitizer finds the use of a freed one. Unlike PYTHONMALLOC=malloc,
# this can be switched off and on, because the pools' realloc and free pass on a block that is not theirs.
TRACKED = Allocator(POOLS.context, RAW_MEMORY.malloc, RAW_MEMORY.calloc, POOLS.realloc, POOLS.free)


@contextlib.contextmanager
def untracked_objects():
    allocate_with(POOLS)
    try:
        yield
    finally:
        allocate_with(TRACKED)


def running_threads():
    count = 0
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            count += b") S " not in (thread / "stat").read_bytes()
    return count


def await_quiet_threads():
    """GCC 12's sanitizer does not take its allocator's locks for a fork, so a child hangs on any that another
    thread held. A thread that sleeps holds none."""
    for _ in range(100):
        if running_threads() <= 1:
            return
        time.sleep(0.001)


allocate_with(TRACKED)
os.register_at_fork(before=await_quiet_threads)

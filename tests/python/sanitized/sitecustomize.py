"""Every interpreter that runs under AddressSanitizer imports this as it starts."""

import contextlib
import os
import time
from pathlib import Path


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


os.register_at_fork(before=await_quiet_threads)

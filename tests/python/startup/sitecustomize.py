"""Every interpreter that CTest's Python tests start imports this first.

Hundreds of them import PyTorch, whose million objects live for good. So while an installed package is
imported, no garbage is collected, and AddressSanitizer does not track Python's objects.
"""

import contextlib
import gc
import os
import sys
from importlib.machinery import SourceFileLoader

if "libasan" in os.environ.get("LD_PRELOAD", ""):
    from sanitizer_support import untracked_objects
else:
    untracked_objects = contextlib.nullcontext

exec_module = SourceFileLoader.exec_module
is_importing = False


def exec_module_cheaply(loader, module):
    global is_importing
    if is_importing or not loader.path.startswith(sys.prefix + os.sep):
        return exec_module(loader, module)
    is_importing, was_collecting = True, gc.isenabled()
    gc.disable()
    try:
        with untracked_objects():
            return exec_module(loader, module)
    finally:
        is_importing = False
        if was_collecting:
            gc.enable()


SourceFileLoader.exec_module = exec_module_cheaply

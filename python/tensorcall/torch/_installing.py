"""`install`, and how it reaches the processes that multiprocessing starts."""

import importlib
import sys
import threading
from multiprocessing import spawn
from typing import Any

from ._import_hook import call_after_import

# Importing it installs.
_INSTALLED = f"{__package__}._installed"

_lock = threading.RLock()
_is_installed = False


def install() -> None:
    """Replaces `torch.distributed.rpc`, `torch.distributed.autograd`, `DistributedOptimizer` and
    `RemoteModule` with tensorcall's, in this process and in those that multiprocessing starts from it. Call
    it before `init_rpc`. Calling it again does nothing."""
    global _is_installed
    with _lock:
        if not _is_installed:
            _replace_once_imported()
            _install_in_children()
            _is_installed = True


def _replace_once_imported() -> None:
    if "torch" in sys.modules:
        importlib.import_module("._replacing", __package__).replace_pytorchs_rpc()
    else:
        # If one of our modules is what imports PyTorch, it must be complete before it can stand in.
        call_after_import(
            lambda name: name == "torch" or name.startswith(f"{__package__}."), _replace_once_imported
        )


def _install_in_children() -> None:
    """A child that is not forked from this process first unpickles the preparation data, and only then
    imports the main module."""
    prepare = spawn.get_preparation_data

    def get_preparation_data(name: str) -> dict[str, Any]:
        _install_in_fork_server()
        data = prepare(name)
        return {**data, "tensorcall": _Installer(data["sys_path"])}

    spawn.get_preparation_data = get_preparation_data


def _install_in_fork_server() -> None:
    """It would import the main module before any other, so that is left to each child."""
    if module := sys.modules.get("multiprocessing.forkserver"):
        others = [
            name for name in module._forkserver._preload_modules if name not in ("__main__", _INSTALLED)
        ]
        module.set_forkserver_preload([_INSTALLED, *others])


class _Installer:
    """Unpickling it installs. The child has not got its parent's path by then, and may need it to find us."""

    def __init__(self, path: list[str]) -> None:
        self._path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (f"import sys; sys.path[:] = path; import {_INSTALLED}", {"path": self._path})

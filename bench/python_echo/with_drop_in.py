"""tensorcall.torch, with its defaults."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from python_echo.echo import Remote
from python_echo.rpc_script import echoing, stepping
from python_echo.step import Step
from tensorcall.torch import autograd, install, rpc


def pair(setting: str, folder: Path) -> AbstractContextManager[Remote]:
    return echoing(rpc, folder, {})


def halves(setting: str, folder: Path) -> AbstractContextManager[Step]:
    return stepping(rpc, autograd, folder, {})


def replay_buffer(setting: str, width: int, folder: Path) -> AbstractContextManager[Callable[[int], Any]]:
    install()
    from python_echo.replay import remote_buffer

    return remote_buffer(width, folder, {})

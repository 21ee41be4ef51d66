"""tensorcall.torch, with its defaults."""

from contextlib import AbstractContextManager
from pathlib import Path

from python_echo.echo import Remote
from python_echo.rpc_script import echoing, stepping
from python_echo.step import Step
from tensorcall.torch import autograd, rpc


def pair(setting: str, folder: Path) -> AbstractContextManager[Remote]:
    return echoing(rpc, folder, {})


def halves(setting: str, folder: Path) -> AbstractContextManager[Step]:
    return stepping(rpc, autograd, folder, {})

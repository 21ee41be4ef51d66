"""torch.distributed.rpc. A setting is `default`, or TensorPipe's TRANSPORT+CHANNEL with one worker thread."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from torch.distributed import autograd, rpc

from python_echo.echo import Remote
from python_echo.rpc_script import echoing, stepping
from python_echo.step import Step


def options_for(setting: str) -> dict[str, Any]:
    if setting == "default":
        return {}
    transport, *channels = setting.split("+")
    # A pipe always begins on uv, and then moves to the first transport that works.
    return {
        "num_worker_threads": 1,
        "_transports": list(dict.fromkeys([transport, "uv"])),
        "_channels": channels,
    }


def pair(setting: str, folder: Path) -> AbstractContextManager[Remote]:
    return echoing(rpc, folder, options_for(setting))


def halves(setting: str, folder: Path) -> AbstractContextManager[Step]:
    return stepping(rpc, autograd, folder, options_for(setting))


def replay_buffer(setting: str, width: int, folder: Path) -> AbstractContextManager[Callable[[int], Any]]:
    from python_echo.replay import remote_buffer

    return remote_buffer(width, folder, options_for(setting))

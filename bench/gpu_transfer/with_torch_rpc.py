"""torch.distributed.rpc with a device map.

A setting is `default`, or TensorPipe's TRANSPORT+CHANNEL with one worker thread.
"""

import os
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from python_echo.processes import Tell, forked
from python_echo.rpc_script import CLIENT, SERVER, join
from python_echo.with_torch_rpc import options_for
from torch.distributed import rpc

from gpu_transfer.transfer import Sender, create_context


@contextmanager
def pair(setting: str, folder: Path) -> Iterator[Sender]:
    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    # Its notices of deprecation would bury the cause of a failure.
    warnings.simplefilter("ignore")
    # The agent also needs a channel for CPU tensors.
    if setting != "default":
        setting += "+basic"

    def serve(tell: Tell) -> None:
        create_context()
        join(rpc, SERVER, folder, **options_for(setting))
        signal.pause()

    with forked(serve):
        create_context()
        join(rpc, CLIENT, folder, device_maps={f"rank{SERVER}": {0: 0}}, **options_for(setting))
        receiver = rpc.get_worker_info(f"rank{SERVER}")
        yield Sender(lambda handler, *arguments: rpc.rpc_sync(receiver, handler, arguments))

"""torch.distributed.rpc. A setting is `default`, or TensorPipe's TRANSPORT+CHANNEL with one worker thread."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.distributed import rpc

from python_echo.echo import Handler, Remote
from python_echo.processes import Tell, forked

SERVER, CLIENT = 0, 1


def join(rank: int, setting: str, folder: Path, **extra: Any) -> None:
    # A file, since the default store listens on every interface.
    rendezvous = f"file://{folder}/store"
    if setting == "default":
        options = rpc.TensorPipeRpcBackendOptions(init_method=rendezvous, **extra)
    else:
        transport, *channels = setting.split("+")
        options = rpc.TensorPipeRpcBackendOptions(
            init_method=rendezvous,
            num_worker_threads=1,
            # A pipe always begins on uv, and then moves to the first transport that works.
            _transports=list(dict.fromkeys([transport, "uv"])),
            _channels=channels,
            **extra,
        )
    rpc.init_rpc(  # type: ignore[no-untyped-call]
        f"rank{rank}", rank=rank, world_size=2, rpc_backend_options=options
    )


@contextmanager
def pair(setting: str, folder: Path) -> Iterator[Remote]:
    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")

    def serve(tell: Tell) -> None:
        join(SERVER, setting, folder)
        signal.pause()

    def remote(handler: Handler) -> Handler:
        server = rpc.get_worker_info(f"rank{SERVER}")
        return lambda payload: rpc.rpc_sync(server, handler, (payload,))

    with forked(serve):
        join(CLIENT, setting, folder)
        yield remote

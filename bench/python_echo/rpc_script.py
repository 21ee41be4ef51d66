"""One script for torch.distributed.rpc and for its drop-in. Each contender passes its own modules."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from python_echo.echo import Handler, Remote
from python_echo.processes import Tell, forked
from python_echo.step import Gradients, Step, back_half, front_half, loss_of

SERVER, CLIENT = 0, 1


def join(rpc: Any, rank: int, folder: Path, **options: Any) -> None:
    # A file, since the default store listens on every interface.
    chosen = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{folder}/store", **options)
    rpc.init_rpc(f"rank{rank}", rank=rank, world_size=2, rpc_backend_options=chosen)


@contextmanager
def joined(rpc: Any, folder: Path, options: dict[str, Any]) -> Iterator[Any]:
    """Yields the server."""
    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", TENSORCALL_NETWORK_INTERFACE="lo")

    def serve(tell: Tell) -> None:
        join(rpc, SERVER, folder, **options)
        signal.pause()

    with forked(serve):
        join(rpc, CLIENT, folder, **options)
        yield rpc.get_worker_info(f"rank{SERVER}")


@contextmanager
def echoing(rpc: Any, folder: Path, options: dict[str, Any]) -> Iterator[Remote]:
    with joined(rpc, folder, options) as server:

        def remote(handler: Handler) -> Handler:
            return lambda payload: rpc.rpc_sync(server, handler, (payload,))

        yield remote


@contextmanager
def stepping(rpc: Any, autograd: Any, folder: Path, options: dict[str, Any]) -> Iterator[Step]:
    with joined(rpc, folder, options) as server:

        def step(batch: torch.Tensor, checked: bool) -> Gradients:
            with autograd.context() as context:
                output = rpc.rpc_sync(server, forward, (front_half()(batch),))
                autograd.backward(context, [loss_of(output)])
                if not checked:
                    return []
                ask = partial(gradients, autograd.__name__, context)
                return [*ask(False), *rpc.rpc_sync(server, ask, (True,))]

        yield step


def forward(hidden: torch.Tensor) -> Any:
    return back_half()(hidden)


def gradients(autograd: str, context: int, of_back: bool) -> Gradients:
    found = sys.modules[autograd].get_gradients(context)
    return [found[parameter] for parameter in (back_half() if of_back else front_half()).parameters()]

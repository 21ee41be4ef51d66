"""The sparse step on torch RPC, with a parameter server. A setting is as in with_torch_rpc."""

import os
import threading
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed import rpc
from torch.nn.functional import embedding_bag

from python_echo.sparse import RATE, TRAINERS, Step, loss_and_gradient
from python_echo.sparse_peers import add_rows, distinct, make_table, row_gradients
from python_echo.with_torch_rpc import options_for


class Server:
    table: Tensor
    lock = threading.Lock()
    pushes: list[tuple[Tensor, Tensor]]
    done: "torch.futures.Future[None]"


def pull(ids: Tensor) -> Tensor:
    return Server.table.index_select(0, ids)


@rpc.functions.async_execution  # type: ignore[untyped-decorator]
def push(ids: Tensor, changes: Tensor) -> "torch.futures.Future[None]":
    with Server.lock:
        done = Server.done
        Server.pushes.append((ids, changes))
        if len(Server.pushes) == TRAINERS:
            for each in Server.pushes:
                add_rows(Server.table, *each, True)
            Server.pushes, Server.done = [], torch.futures.Future()
            done.set_result(None)
    return done


def join(rank: int, setting: str, folder: Path) -> None:
    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{folder}/store", **options_for(setting))
    rpc.init_rpc(f"rank{rank}", rank=rank, world_size=TRAINERS + 1, rpc_backend_options=options)  # type: ignore[no-untyped-call]


def serve(setting: str, rows: int, folder: Path) -> None:
    Server.table, Server.pushes, Server.done = make_table(rows), [], torch.futures.Future()
    join(0, setting, folder)


def trainer(setting: str, rows: int, folder: Path, number: int) -> Step:
    join(1 + number, setting, folder)

    def step(batch: Tensor) -> float:
        ids, places = distinct(batch)
        loss, gradient = loss_and_gradient(embedding_bag(places, rpc.rpc_sync(0, pull, (ids,)), mode="sum"))
        rpc.rpc_sync(0, push, (ids, row_gradients(-RATE * gradient, places, len(ids))))
        return loss

    return step

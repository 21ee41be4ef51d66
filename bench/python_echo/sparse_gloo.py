"""The sparse step as Horovod takes it: each trainer has the whole table, and they gather each other's rows.

A setting is `distinct`, or `repeats` to send a row for every id.
"""

import os
from pathlib import Path

import torch
from torch import Tensor, distributed
from torch.nn.functional import embedding_bag

from python_echo.sparse import RATE, TRAINERS, Step, loss_and_gradient
from python_echo.sparse_peers import add_rows, distinct, make_table, row_gradients


def serve(setting: str, rows: int, folder: Path) -> None:
    """It has no server."""


def gathered(own: Tensor, counts: list[int]) -> list[Tensor]:
    """Gloo gathers only equal sizes, so each broadcasts its own."""
    rank = distributed.get_rank()
    parts = [
        own if each == rank else own.new_empty(count, *own.shape[1:]) for each, count in enumerate(counts)
    ]
    for work in [distributed.broadcast(part, each, async_op=True) for each, part in enumerate(parts)]:
        work.wait()  # type: ignore[union-attr]
    return parts


def trainer(setting: str, rows: int, folder: Path, number: int) -> Step:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    table = make_table(rows)
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=number, world_size=TRAINERS)

    def step(batch: Tensor) -> float:
        loss, gradient = loss_and_gradient(embedding_bag(batch, table, mode="sum"))
        ids, places = distinct(batch, setting == "distinct")
        counts = [torch.empty(1, dtype=torch.int64) for _ in range(TRAINERS)]
        distributed.all_gather(counts, torch.tensor([len(ids)]))
        sizes = [int(each) for each in counts]
        changes = row_gradients(-RATE * gradient, places, len(ids))
        for each in zip(gathered(ids, sizes), gathered(changes, sizes), strict=True):
            add_rows(table, *each, setting == "distinct")
        return loss

    return step

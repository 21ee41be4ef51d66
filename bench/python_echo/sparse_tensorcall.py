"""The sparse step on tensorcall, with default options. A setting is `table` or `module`."""

import os
from pathlib import Path

from torch import Tensor

import tensorcall as tc
from python_echo.sparse import DIM, RATE, SAMPLES, TRAINERS, Step, loss_and_gradient
from tensorcall import training


def join(rank: int, rows: int, folder: Path) -> training.EmbeddingTable:
    os.environ["TENSORCALL_NETWORK_INTERFACE"] = "lo"
    agent = tc.ProcessGroupAgent(
        rank=rank, world_size=TRAINERS + 1, rendezvous_file=folder / "meeting", token=folder.name
    )
    table = training.EmbeddingTable(agent, "bench", rows, DIM, lr=RATE, init_std=0)
    agent.join()
    return table


def serve(setting: str, rows: int, folder: Path) -> object:
    return join(0, rows, folder)


def trainer(setting: str, rows: int, folder: Path, number: int) -> Step:
    table = join(1 + number, rows, folder)
    embedding = training.Embedding(table)

    def by_table(ids: Tensor) -> float:
        loss, gradient = loss_and_gradient(table.pull(ids).sum(1))
        table.push(ids, gradient[:, None].expand(*ids.shape, DIM))
        return loss

    def by_module(ids: Tensor) -> float:
        loss = (embedding(ids).sum(1) - 1).square().sum() / 2 / SAMPLES
        loss.backward()
        return float(loss.item())

    return by_module if setting == "module" else by_table

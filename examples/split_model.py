"""A classifier whose first layers are on one worker, and whose last are on another.

Run it with: tensorcall run -n 2 python examples/split_model.py
"""

import os

import torch
from torch import Tensor, nn

from tensorcall.torch import autograd, rpc
from tensorcall.torch.optim import DistributedOptimizer


class Stage(nn.Sequential):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, outputs))

    def parameter_rrefs(self) -> list[rpc.RRef[Tensor]]:
        return [rpc.RRef(parameter) for parameter in self.parameters()]


def rings(count: int) -> tuple[Tensor, Tensor]:
    """Points in the plane, and which of three rings each is in."""
    points = 2 * torch.rand(count, 2) - 1
    return points, torch.bucketize(points.norm(dim=1), torch.tensor([0.6, 0.9]))


def train() -> None:
    front = Stage(2, 16)
    back = rpc.remote("worker1", Stage, (16, 3))
    parameters = front.parameter_rrefs() + back.rpc_sync().parameter_rrefs()
    optimizer = DistributedOptimizer(torch.optim.Adam, parameters, lr=0.01)
    for step in range(301):
        points, labels = rings(256)
        with autograd.context() as context:
            scores = back.rpc_sync().forward(front(points))
            loss = nn.functional.cross_entropy(scores, labels)
            autograd.backward(context, [loss])
            optimizer.step(context)
        if step % 75 == 0:
            right = (scores.argmax(dim=1) == labels).float().mean()
            print(f"step {step}: loss {loss.item():.3f}, {right:.0%} right")


rank = int(os.environ["RANK"])
torch.manual_seed(rank)
rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2)
if rank == 0:
    train()
rpc.shutdown()

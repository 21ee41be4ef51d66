"""Trainers send gradients to a parameter server, which averages them and answers all with the new weights.

Run it with: tensorcall run -n 3 python examples/parameter_server.py
"""

import os
import threading

import torch
from torch import Tensor, nn

from tensorcall.torch import rpc

STEPS = 200


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1))


class Server:
    def __init__(self, trainers: int) -> None:
        self.model = make_model()
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.02)
        self.trainers = trainers
        self.lock = threading.Lock()
        self.gradients: list[list[Tensor]] = []
        self.next_weights: torch.futures.Future[dict[str, Tensor]] = torch.futures.Future()

    def weights(self) -> dict[str, Tensor]:
        with self.lock:
            return self.model.state_dict()

    @rpc.functions.async_execution
    def update(self, gradients: list[Tensor]) -> torch.futures.Future[dict[str, Tensor]]:
        with self.lock:
            reply = self.next_weights
            self.gradients.append(gradients)
            if len(self.gradients) == self.trainers:
                for parameter, *each in zip(self.model.parameters(), *self.gradients, strict=True):
                    parameter.grad = torch.stack(each).mean(dim=0)
                self.optimizer.step()
                self.gradients, self.next_weights = [], torch.futures.Future()
                reply.set_result(self.model.state_dict())
        return reply


def train(server: rpc.RRef[Server]) -> list[float]:
    model = make_model()
    model.load_state_dict(server.rpc_sync().weights())
    losses = []
    for _ in range(STEPS):
        points = torch.randn(64, 2)
        loss = nn.functional.mse_loss(model(points), points.prod(dim=1, keepdim=True))
        model.load_state_dict(server.rpc_sync().update(torch.autograd.grad(loss, list(model.parameters()))))
        losses.append(loss.item())
    return losses


rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
torch.manual_seed(rank)
rpc.init_rpc(f"trainer{rank}" if rank else "server", rank=rank, world_size=world_size)
if rank == 0:
    server = rpc.RRef(Server(world_size - 1))
    runs = [rpc.rpc_async(trainer, train, (server,)) for trainer in range(1, world_size)]
    for step, loss in enumerate(
        torch.tensor(torch.futures.wait_all(runs)).mean(dim=0).view(5, -1).mean(dim=1)
    ):
        print(f"up to step {(step + 1) * STEPS // 5}: loss {loss:.3f}")
rpc.shutdown()

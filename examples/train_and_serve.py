"""A parameter server that is trained and read at once. Every reply is one version of its weights, with no
lock or `clone`: a serial function has its turn until its result is written, and `fetch` waits for that turn.

Run it with: tensorcall run -n 4 python examples/train_and_serve.py
"""

import time

import torch
from torch import Tensor, nn

import tensorcall as tc

SERVER, READER = 0, 1
STEPS = 150

State = dict[str, Tensor]


class Model(nn.Sequential):
    """Its state dict has a version and a checksum of the parameters, so that a mix of two versions shows."""

    version: Tensor
    checksum: Tensor

    def __init__(self) -> None:
        super().__init__(nn.Linear(2, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 1))
        self.register_buffer("version", torch.tensor(0))
        self.register_buffer("checksum", self.sum_of_bits())

    def sum_of_bits(self) -> Tensor:
        return torch.stack([each.detach().view(torch.int32).sum() for each in self.parameters()]).sum()

    def loss(self) -> Tensor:
        if self.checksum != self.sum_of_bits():
            raise AssertionError(f"version {self.version} has elements of another")
        points = torch.randn(64, 2)
        return nn.functional.mse_loss(self(points), points.prod(dim=1, keepdim=True))


agent = tc.ProcessGroupAgent()
torch.manual_seed(agent.rank)
torch.set_num_threads(1)
model = Model()
optimizer = torch.optim.Adam(model.parameters(), lr=0.001)
into_model = agent.with_options(into=model.state_dict())


@agent.serve(serial=True)
def update(state: State, gradients: list[Tensor]) -> State:
    """`state` is the reference's value, whose tensors are the server's model's."""
    for parameter, gradient in zip(model.parameters(), gradients, strict=True):
        parameter.grad = gradient
    optimizer.step()
    model.version += 1
    model.checksum.copy_(model.sum_of_bits())
    return state


def train(weights: tc.Reference) -> None:
    into_model.fetch(weights)
    for _ in range(STEPS):
        into_model.call(weights, "update", list(torch.autograd.grad(model.loss(), list(model.parameters()))))


def read(weights: tc.Reference) -> None:
    last = STEPS * (agent.world_size - 2)
    losses: dict[int, float] = {}
    replies, start = 0, time.monotonic()
    while last not in losses:
        into_model.fetch(weights)
        replies += 1
        with torch.no_grad():
            losses[int(model.version)] = model.loss().item()
    for version in *sorted(losses)[:: max(1, len(losses) // 5)], last:
        print(f"version {version}: loss {losses[version]:.3f}")
    print(
        f"{replies} replies of {len(losses)} versions in {time.monotonic() - start:.1f} s, each of them whole"
    )


with agent:
    reference = agent.broadcast(agent.keep(model.state_dict()) if agent.rank == SERVER else None, SERVER)
    if agent.rank == READER:
        read(reference)
    elif agent.rank != SERVER:
        train(reference)

"""A trainer shares its weights with an inference process, which sees each step without another transfer.

Start it with: tensorcall run -n 2 python examples/weight_sync.py [cpu | cuda]
"""

import sys

import torch
from torch import nn

import tensorcall as tc

device = sys.argv[1] if len(sys.argv) > 1 else "cuda" if torch.cuda.is_available() else "cpu"
agent = tc.ProcessGroupAgent()
model = nn.Linear(256, 256, bias=False)


@agent.serve
def load(weights: dict[str, torch.Tensor]) -> None:
    model.load_state_dict(weights, assign=True)  # keeps the views, which are read-only


@agent.serve
@torch.no_grad()
def predict(x: torch.Tensor) -> torch.Tensor:
    y: torch.Tensor = model(x)
    return y


def train() -> None:
    for parameter in model.parameters():
        parameter.data = agent.allocate(parameter.shape, parameter.dtype, device).copy_(parameter.data)
    agent.call(1, "load", {name: tc.share(weight) for name, weight in model.named_parameters()})

    x = torch.ones(256, device=device)
    for step in range(3):
        (gradient,) = torch.autograd.grad(model(x).square().mean(), model.weight)
        model.weight.data -= 0.25 * gradient  # in place, as optimizers do
        # On a GPU, x leaves after the step has ended, and the answer comes before the next one starts.
        served = agent.call(1, "predict", x)
        print(f"step {step}: in sync: {torch.allclose(served, model(x), atol=1e-5)}")


with agent:
    if agent.rank == 0:
        train()

"""Start it with: tensorcall run -n 2 python examples/hello.py"""

import torch

import tensorcall as tc

agent = tc.ProcessGroupAgent()  # keywords override the environment: name, rank, world_size, ...


@agent.serve
def scale(x: torch.Tensor, k: float = 2.0) -> torch.Tensor:
    return x * k


with agent:  # join, then shutdown
    if agent.rank == 0:
        y = agent.call(1, "scale", torch.ones(3), k=3.0)
        future = agent.call_async(1, "scale", y)  # future.result(), or await future
        print(future.result())

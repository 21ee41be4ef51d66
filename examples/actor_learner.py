"""Actors play with the learner's latest policy, and the learner improves it from their episodes.

The game is to walk along a line to its origin, and the reward is how close one stays.

Run it with: tensorcall run -n 3 python examples/actor_learner.py
"""

import os

import torch
from torch import Tensor, nn
from torch.distributions import Categorical

from tensorcall.torch import rpc

EPISODES, MOVES = 32, 12


class Actor:
    @torch.no_grad()
    def play(self, policy: nn.Module) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the places, the actions and the rewards, by move and episode."""
        place = 2 * torch.rand(EPISODES, 1) - 1
        moves = []
        for _ in range(MOVES):
            action = Categorical(logits=policy(place)).sample()  # type: ignore[no-untyped-call]
            after = place + 0.2 * (action[:, None] - 1)
            moves.append((place, action, 1 - after[:, 0].abs()))
            place = after
        places, actions, rewards = map(torch.stack, zip(*moves, strict=True))
        return places, actions, rewards


def learn(actors: list[rpc.RRef[Actor]]) -> None:
    policy = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 3))
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.03)
    for update in range(61):
        played = torch.futures.wait_all([actor.rpc_async().play(policy) for actor in actors])
        places, actions, rewards = (torch.cat(each, dim=1) for each in zip(*played, strict=True))
        returns = rewards.flip(0).cumsum(0).flip(0)
        chosen = policy(places).log_softmax(dim=-1).gather(-1, actions[..., None])[..., 0]
        optimizer.zero_grad()
        (-chosen * (returns - returns.mean(dim=1, keepdim=True))).mean().backward()
        optimizer.step()
        if update % 15 == 0:
            print(f"update {update}: reward {rewards.mean():.3f}")


rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
torch.manual_seed(rank)
rpc.init_rpc(f"actor{rank}" if rank else "learner", rank=rank, world_size=world_size)
if rank == 0:
    learn([rpc.remote(actor, Actor) for actor in range(1, world_size)])
rpc.shutdown()

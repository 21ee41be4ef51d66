"""Actors learn to balance a pole. They hold no model: one server batches all their requests for actions.

Run it with: tensorcall run -n 3 python examples/cartpole.py
"""

import argparse
import math
from statistics import mean

import torch
from torch import Tensor, nn

import tensorcall as tc

SERVER = 0
PLAYERS, LONGEST = 16, 200

State = tuple[float, float, float, float]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--updates", type=int, default=25)
updates = parser.parse_args().updates

agent = tc.ProcessGroupAgent()
torch.set_num_threads(1)
policy = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2))
batch_sizes: list[int] = []


@agent.serve(batch=tc.Batch(max_size=PLAYERS, max_wait=0.0005))
@torch.no_grad()
def act(states: Tensor) -> Tensor:
    """Each caller sends one state and gets one action, while this sees them stacked."""
    batch_sizes.append(len(states))
    return torch.multinomial(policy(states).softmax(dim=1), 1)[:, 0]


def advance(state: State, action: int) -> State:
    """The classic CartPole, 20 ms after a push to the left or the right."""
    x, speed, angle, spin = state
    sin, cos = math.sin(angle), math.cos(angle)
    push = ((10 if action else -10) + 0.05 * spin**2 * sin) / 1.1
    torque = (9.8 * sin - cos * push) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
    thrust = push - 0.05 * torque * cos / 1.1
    return x + 0.02 * speed, speed + 0.02 * thrust, angle + 0.02 * spin, spin + 0.02 * torque


@agent.serve_class
class Player:
    def play(self) -> tuple[Tensor, Tensor]:
        """Returns an episode's states and actions. It ends when the pole falls or the cart runs off."""
        state: State = tuple((0.1 * torch.rand(4) - 0.05).tolist())
        states: list[State] = []
        actions: list[int] = []
        while abs(state[0]) < 2.4 and abs(state[2]) < math.radians(12) and len(states) < LONGEST:
            states.append(state)
            actions.append(int(agent.call(SERVER, "act", torch.tensor(state))))
            state = advance(state, actions[-1])
        return torch.tensor(states), torch.tensor(actions)


def learn() -> None:
    players = [agent.create(1 + number % (agent.world_size - 1), Player) for number in range(PLAYERS)]
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.015)
    for update in range(updates):
        batch_sizes.clear()
        episodes = [future.result() for future in agent.call_all(players, "play")]
        states, actions = map(torch.cat, zip(*episodes, strict=True))
        # REINFORCE: an action becomes more likely if the pole stayed up for longer than usual after it.
        returns = torch.cat([1 - 0.98 ** torch.arange(len(each), 0, -1) for each, _ in episodes])
        surprises = nn.functional.cross_entropy(policy(states), actions, reduction="none")
        optimizer.zero_grad()
        torch.autograd.backward((surprises * (returns - returns.mean()) / returns.std()).mean())
        optimizer.step()
        if update % 4 == 0:
            length = len(states) / PLAYERS
            print(f"update {update}: episode length {length:.0f}, batch size {mean(batch_sizes):.1f}")


with agent:
    if agent.rank == SERVER:
        learn()

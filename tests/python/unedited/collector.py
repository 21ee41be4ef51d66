"""TorchRL's RPCCollector gathers steps in a process that it spawns, and sends that one new weights.

usage: collector.py PORT
"""

import sys

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.collectors.distributed import RPCCollector
from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase


class Sum(EnvBase):
    """It observes the sum of all actions so far, and never ends."""

    def __init__(self):
        super().__init__()
        self.observation_spec = Composite(sum=Unbounded(1))
        self.action_spec = Unbounded(1)
        self.reward_spec = Unbounded(1)

    def _reset(self, tensordict):
        return TensorDict(sum=torch.zeros(1))

    def _step(self, tensordict):
        total = tensordict["sum"] + tensordict["action"]
        return TensorDict(sum=total, reward=torch.zeros(1), done=torch.tensor([False]))

    def _set_seed(self, seed):
        pass


class Constant(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.action = torch.nn.Parameter(torch.ones(1))

    def forward(self, observation):
        return self.action.clone()


def main(port):
    policy = TensorDictModule(Constant(), in_keys=["sum"], out_keys=["action"])
    # With this launcher it meets at localhost, and not at the host's own name.
    collector = RPCCollector(
        [Sum], policy, frames_per_batch=3, total_frames=9, sync=True, launcher="mp", tcp_port=port
    )
    try:
        for steps in collector:
            print(steps["next", "sum"].flatten().tolist())
            policy.module.action.data *= 10
            collector.update_policy_weights_()
    finally:
        collector.shutdown()
    print([job.exitcode for job in collector.jobs], type(collector.collector_rrefs[0]).__module__)


if __name__ == "__main__":
    main(int(sys.argv[1]))

"""Times `update_policy_weights_` of a TorchRL collector with two idle workers, for each scheme."""

import argparse
import statistics
import time

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule
from torchrl.collectors import MultiSyncCollector  # type: ignore[import-untyped]
from torchrl.data import Composite, Unbounded  # type: ignore[import-untyped]
from torchrl.envs import EnvBase  # type: ignore[import-untyped]
from torchrl.weight_update import WeightSyncScheme  # type: ignore[import-untyped]

import tensorcall.torchrl  # noqa: F401

# Every so many elements change in a step.
STRIDES = (1, 50)


class Still(EnvBase):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.observation_spec = Composite(observation=Unbounded(1))
        self.action_spec = Unbounded(1)

    def _reset(self, tensordict: TensorDictBase) -> TensorDictBase:
        return TensorDict(observation=torch.zeros(1))

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        return TensorDict(observation=torch.zeros(1), reward=torch.zeros(1), done=torch.tensor([False]))

    def _set_seed(self, seed: int) -> None:
        pass


class Checksum(torch.nn.Module):
    """Its action shows which weights it has."""

    def __init__(self, mebibytes: int) -> None:
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.rand(mebibytes << 13) for _ in range(32))

    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        total = torch.stack([each.view(torch.int32).sum() for each in self.weights]).sum()
        return (total % 1000003).float().reshape(1)


def measure(backend: str, mebibytes: int, rounds: int) -> list[float]:
    """The median milliseconds for each stride."""
    model = Checksum(mebibytes).requires_grad_(False)
    collector = MultiSyncCollector(
        [Still] * 2,
        TensorDictModule(model, in_keys=["observation"], out_keys=["action"]),
        frames_per_batch=2,
        weight_sync_schemes={"policy": WeightSyncScheme.from_backend(backend)},
    )
    medians = []
    try:
        for stride in STRIDES:
            seconds = []
            for _ in range(rounds):
                for each in model.weights:
                    each[::stride] += 0.001
                start = time.perf_counter()
                collector.update_policy_weights_()
                seconds.append(time.perf_counter() - start)
            if not (collector.next()["action"] == model(torch.zeros(1))).all():
                raise RuntimeError(f"the workers of {backend} have other weights")
            medians.append(statistics.median(seconds) * 1000)
    finally:
        collector.shutdown()
    return medians


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mebibytes", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--backends", nargs="+", default=["shared", "process", "tensorcall"])
    parser.add_argument("--start-method", default="fork")
    arguments = parser.parse_args()
    torch.multiprocessing.set_start_method(arguments.start_method, force=True)
    torch.set_num_threads(1)
    print("| scheme | MiB | all elements change | 2% change |\n|---|---|---|---|")
    for mebibytes in arguments.mebibytes:
        for backend in arguments.backends:
            medians = measure(backend, mebibytes, arguments.rounds)
            print(f"| {backend} | {mebibytes} |", *(f"{each:.1f} ms |" for each in medians), flush=True)


if __name__ == "__main__":
    main()

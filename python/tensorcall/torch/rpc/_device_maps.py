"""Finds a wrong device map at `init_rpc`, as PyTorch does. The agent checks the names when it joins."""

from collections.abc import Iterable, Mapping

import torch

from ..._errors import PeerLostError
from .._worker import Worker

DeviceMaps = Mapping[str, Mapping[torch.device, torch.device]]


def count_gpus() -> int:
    return torch.cuda.device_count()


def require_one_to_one(maps: DeviceMaps) -> None:
    for name, each in maps.items():
        if len(set(each.values())) != len(each):
            raise ValueError(
                f"the device map for {name} sends two GPUs to the same one, so results could not find their "
                f"way back: {each}"
            )


def require_gpus_exist(worker: Worker, maps: DeviceMaps) -> None:
    """After joining, so that the others do not wait for this worker. In a dynamic group, any name may be that
    of a worker which comes later."""
    for name, each in maps.items():
        _require_gpus(name, each.keys(), worker.name, count_gpus())
    for name in maps.keys() & {member.name for member in worker.members()}:
        try:
            count = worker.with_options(timeout=None).call(name, "count_gpus")
        except PeerLostError:  # Calls to it will say so.
            continue
        _require_gpus(name, maps[name].values(), name, count)


def _require_gpus(name: str, gpus: Iterable[torch.device], owner: str, count: int) -> None:
    for gpu in gpus:
        if gpu.index >= count:
            raise ValueError(
                f"the device map for {name} has {gpu} of {owner}, which sees {count} GPUs: correct the map, "
                "or that worker's CUDA_VISIBLE_DEVICES"
            )

"""Devices as PyTorch's users name them, with no need for PyTorch."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeAlias

from ._errors import UsageError
from ._streams import torch_with_cuda

if TYPE_CHECKING:
    import torch

Device: TypeAlias = "int | str | torch.device"

# What the extension module takes in place of a GPU's index.
CPU = -1


def index_of(device: object, setting: str) -> int:
    """A GPU's index, or CPU. "cuda" is the current GPU."""
    name = str(device)
    if name in ("cpu", "cpu:0"):
        return CPU
    if name == "cuda":
        return torch.cuda.current_device() if (torch := torch_with_cuda()) else 0
    if (index := _named_index(device)) is None:
        raise UsageError(
            f"{setting} is {device!r}, but must be 'cpu', or a GPU such as 'cuda:1', 1 or a torch.device"
        )
    return index


def index_maps(maps: object) -> dict[str, dict[int, int]]:
    if not isinstance(maps, Mapping) or not all(
        isinstance(peer, str) and isinstance(each, Mapping) for peer, each in maps.items()
    ):
        raise UsageError(
            f"device_maps is {maps!r}, but must have a map by each peer's name, as in {{'worker1': {{0: 1}}}}"
        )
    return {peer: _index_map(each, f"device_maps[{peer!r}]") for peer, each in maps.items()}


def _index_map(devices: Mapping[object, object], setting: str) -> dict[int, int]:
    def gpu(device: object) -> int:
        if (index := _named_index(device)) is None:
            raise UsageError(
                f"{setting} has {device!r}, but maps only GPUs with an index, such as 'cuda:1' or 1. "
                "For CPU tensors, set receive_cuda_on='cpu' on the receiver"
            )
        return index

    indices: dict[int, int] = {}
    for here, there in devices.items():
        if indices.setdefault(gpu(here), gpu(there)) != gpu(there):
            raise UsageError(f"{setting} maps cuda:{gpu(here)} to two GPUs")
    return indices


def _named_index(device: object) -> int | None:
    match = re.fullmatch(r"(?:cuda:)?([0-9]{1,4})", str(device))
    return int(match[1]) if match else None

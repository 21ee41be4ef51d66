"""Tensors that are part of a larger one."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._errors import UsageError

_DTENSOR = "torch.distributed.tensor", "DTensor"
_SHARDED_TENSOR = "torch.distributed._shard.sharded_tensor", "ShardedTensor"


@dataclass(frozen=True, eq=False)
class Slice:
    """Marks a tensor in a model as one part of a larger tensor of the same name, such as a tensor-parallel
    shard. A DTensor needs no `Slice`."""

    tensor: Any
    """This rank's part."""
    offset: Sequence[int]
    """The index of the part's first element in the whole tensor."""
    full_shape: Sequence[int]
    """The shape of the whole tensor."""


def is_part(value: Any) -> bool:
    return isinstance(value, Slice) or _is_a(value, *_DTENSOR) or _is_a(value, *_SHARDED_TENSOR)


def local_part(value: Any, title: str) -> Any:
    """A Slice for a distributed tensor, or None if this rank has no part in it. Anything else stays."""
    if _is_a(value, *_DTENSOR):
        return _of_dtensor(value, title)
    if not _is_a(value, *_SHARDED_TENSOR):
        return value
    shards = value.local_shards()
    if len(shards) > 1:
        raise UsageError(f"{title} has {len(shards)} shards on this rank, and only one is possible")
    return Slice(shards[0].tensor, shards[0].metadata.shard_offsets, value.size()) if shards else None


def _is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _of_dtensor(value: Any, title: str) -> Slice | None:
    mesh, placements = value.device_mesh, value.placements
    if mesh.get_coordinate() is None:
        return None
    for axis, placement in enumerate(placements):
        # FSDP over tensor parallelism strides its shards such that each rank has one block in the end.
        later = (
            mesh.size(other)
            for other in range(axis + 1, len(placements))
            if getattr(placements[other], "dim", None) == getattr(placement, "dim", None)
        )
        if placement.is_partial() or getattr(placement, "split_factor", 1) not in (1, math.prod(later)):
            raise UsageError(
                f"{title} is placed as {placement!r}, so no rank has a block of it: redistribute it"
            )
    (chunk,) = value.__create_chunk_list__()
    local = value.detach().to_local()
    return Slice(local.wait() if hasattr(local, "wait") else local, chunk.offsets, value.shape)

"""Which trainer rank publishes which part of each parameter."""

from collections.abc import Iterable, Iterator

import numpy
import torch
from vllm.distributed.weight_transfer import ParamMeta, Shard, WeightSource

from .._errors import UsageError
from ..training import Slice

# A part's offset in the whole tensor, and its shape.
Part = tuple[tuple[int, ...], tuple[int, ...]]


class Shards:
    """Every rank derives the same plan from the source's metadata. With `iter_local`, nothing is gathered."""

    def __init__(self, source: WeightSource, rank: int) -> None:
        self._source = source
        self._is_local = source.implements_iter_local()
        if not (self._is_local or source.implements_iter_full()):
            raise UsageError(f"{type(source).__name__} implements neither iter_local nor iter_full")
        self._own: dict[str, tuple[ParamMeta, Part]] = {}
        servers: set[int] = set()
        for meta in source.metadata:
            parts = _parts_of(meta) if self._is_local and meta.placements else _whole(meta)
            servers.update(parts)
            if rank in parts:
                self._own[meta.name] = meta, parts[rank]
        if not servers:
            raise UsageError(f"{type(source).__name__} declares no parameters")
        self.servers = sorted(servers)
        self._owned = set(source.owned_names(rank))

    def start_pass(self) -> Iterable[tuple[str, torch.Tensor]]:
        pairs: Iterable[tuple[str, torch.Tensor]]
        pairs = self._source.iter_local() if self._is_local else self._source.iter_full()
        return pairs

    def to_publish(self, pairs: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, object]]:
        """It checks the source, since workers could keep the old values of what is left out."""
        missing = dict(self._own)
        for name, tensor in pairs:
            if name not in self._owned:
                raise UsageError(f"the source yields {name!r}, which its metadata does not give to this rank")
            if name not in self._own:
                continue
            meta, (offset, shape) = self._own[name]
            if (tensor.dtype, tuple(tensor.shape)) != (meta.dtype, shape):
                raise UsageError(
                    f"the source yields {name!r} as {tensor.dtype} of shape {tuple(tensor.shape)}, but by "
                    f"its metadata this rank has {meta.dtype} of shape {shape}"
                )
            missing.pop(name, None)
            yield name, tensor if shape == meta.shape else Slice(tensor, offset, meta.shape)
        if missing:
            raise UsageError(f"the source's metadata has {next(iter(missing))!r}, which it does not yield")


def _whole(meta: ParamMeta) -> dict[int, Part]:
    return {meta.owners[0] if meta.owners else 0: ((0,) * len(meta.shape), meta.shape)}


def _parts_of(meta: ParamMeta) -> dict[int, Part]:
    """Of several replicas, the first publishes. A mesh axis splits as `torch.chunk` does."""
    parts: dict[int, Part] = {}
    for rank, coordinates in zip(meta.owners, numpy.ndindex(*meta.mesh_shape), strict=True):
        offset, shape = [0] * len(meta.shape), list(meta.shape)
        is_replica = False
        for placement, index, count in zip(meta.placements, coordinates, meta.mesh_shape, strict=True):
            if not isinstance(placement, Shard):
                is_replica |= index != 0
                continue
            extent = shape[placement.dim]
            step = -(-extent // count)
            start = min(index * step, extent)
            offset[placement.dim] += start
            shape[placement.dim] = min(step, extent - start)
        if not parts or (all(shape) and not is_replica):
            parts[rank] = tuple(offset), tuple(shape)
    return parts

"""Writes to tensors that share memory with each other, or with what is written to them."""

from __future__ import annotations

from bisect import bisect_left
from typing import Any

from ._errors import SerializationError
from ._region import Region
from ._values import adapter_for


class Write:
    """A copy of bits between two tensors, or between two arrays."""

    def __init__(self, path: str, target: Any, source: Any) -> None:
        self.path = path
        self.adapter = adapter_for(target)
        self.target = target
        self.source = source
        self.to: Region = self.adapter.region(target)
        self.origin: Region = self.adapter.region(source)


def without_conflicts(writes: list[Write]) -> list[Write]:
    """Writes that leave each target equal to its source, in any order. Raises if there are none."""
    # Tied targets with tied sources need one write.
    distinct = {(write.to, write.origin): write for write in writes if 0 not in write.to.shape}
    clusters = _clusters(list(distinct.values()))
    starts = [cluster.start for cluster in clusters]
    needed = []
    for cluster in clusters:
        if len(cluster.writes) > 1:
            _check_agreement(cluster)
        for write in cluster.writes:
            if write.origin == write.to:
                continue
            # A collective's own value is the caller's, and may lie in any target.
            start, end = write.origin.span()
            if (before := bisect_left(starts, end)) and clusters[before - 1].end > start:
                write.source = write.adapter.clone(write.source)
            needed.append(write)
    return needed


class _Cluster:
    """Writes whose targets' ranges of addresses meet."""

    def __init__(self, start: int) -> None:
        self.start = self.end = start
        self.writes: list[Write] = []


def _clusters(writes: list[Write]) -> list[_Cluster]:
    """In the order of their addresses. CUDA gives the host and all GPUs one address space."""
    clusters: list[_Cluster] = []
    for (start, end), write in sorted(
        ((write.to.span(), write) for write in writes), key=lambda each: each[0]
    ):
        if not clusters or start >= clusters[-1].end:
            clusters.append(_Cluster(start))
        clusters[-1].end = max(clusters[-1].end, end)
        clusters[-1].writes.append(write)
    return clusters


def _check_agreement(cluster: _Cluster) -> None:
    """Rehearses the writes in host memory, and reads each target back."""
    import numpy

    memory = numpy.empty(cluster.end - cluster.start, numpy.uint8)
    rehearsed = []
    for write in cluster.writes:
        address, shape, strides, size = write.to
        bits = write.adapter.to_bytes(write.source)
        target = numpy.ndarray(shape, f"V{size}", memory, address - cluster.start, strides)
        target[...] = numpy.ndarray(shape, f"V{size}", bits)
        rehearsed.append((write.path, target, bits))
    for path, target, bits in rehearsed:
        if target.tobytes() != bits:
            raise SerializationError(
                f"the call ran, but its result does not fit {path}: that shares memory with another target, "
                "and the result has different values for the two",
                may_have_run=True,
            )

"""What an agent has exchanged with one peer."""

from dataclasses import dataclass, field
from typing import Literal, get_args

from ._options import Mode

CudaPath = Literal["ipc", "given", "shared", "same_process", "host"]


@dataclass(frozen=True, kw_only=True)
class PeerStats:
    """A snapshot. Later releases may add fields."""

    @dataclass(frozen=True, kw_only=True)
    class Direction:
        wire_bytes: int
        """Everything that the transport moved, framing included."""
        messages: dict[Mode, int]
        """Requests and results, by mode."""
        cuda_tensors: dict[CudaPath, int] = field(
            default_factory=lambda: dict.fromkeys(get_args(CudaPath), 0)
        )
        """By the path that they took."""

    transport: str
    """The one that calls to the peer use: "self" for this agent, and empty before the first connection."""
    refusals: dict[str, str]
    """Why each better transport was not used. "cuda_ipc" is here once a CUDA tensor has gone without it."""
    sent: Direction
    received: Direction
    failed_sends: int
    """One-way sends that failed, here or on the peer, or were not confirmed before the peer was lost."""


def direction(wire_bytes: int, by_mode: list[int], by_path: list[int]) -> PeerStats.Direction:
    return PeerStats.Direction(
        wire_bytes=wire_bytes,
        messages=dict(zip(get_args(Mode), by_mode, strict=True)),
        cuda_tensors=dict(zip(get_args(CudaPath), by_path, strict=True)),
    )

"""What an agent has counted. These are snapshots, and later releases may add fields. Times are in seconds."""

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from ._options import Mode

CudaPath = Literal["ipc", "given", "shared", "same_process", "host"]


@dataclass(frozen=True, kw_only=True)
class CallStats:
    """Calls that the agent has made, or those that it has served."""

    @dataclass(frozen=True, kw_only=True)
    class Latency:
        """Of the calls that have succeeded. Percentiles are good to 7%. Quick calls are sampled."""

        p50: float = 0.0
        p90: float = 0.0
        p99: float = 0.0
        max: float = 0.0

    @dataclass(frozen=True, kw_only=True)
    class Direction:
        payload_bytes: int = 0
        """The encoded arguments or results."""
        wire_bytes: int = 0
        """With the headers that they take over TCP."""
        messages: dict[Mode, int] = field(default_factory=lambda: dict.fromkeys(get_args(Mode), 0))

    calls: int = 0
    errors: int = 0
    in_flight: int = 0
    oldest: float = 0.0
    """The age of the oldest in flight."""
    latency: Latency = field(default_factory=Latency)
    sent: Direction = field(default_factory=Direction)
    received: Direction = field(default_factory=Direction)


@dataclass(frozen=True, kw_only=True)
class FunctionStats:
    made: CallStats
    served: CallStats
    transports: list[str]
    """Those of the peers that it was called on or by."""


@dataclass(frozen=True, kw_only=True)
class PeerStats:
    """What the agent has exchanged with one peer."""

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
        payload_bytes: int = field(default=0, compare=False)
        """The encoded arguments and results. One that is made without it still equals a measured one."""

    transport: str
    """The one that calls to the peer use: "self" for this agent, and empty before the first connection."""
    refusals: dict[str, str]
    """Why each better transport was not used. "cuda_ipc" is here once a CUDA tensor has gone without it."""
    sent: Direction
    received: Direction
    failed_sends: int
    """One-way sends that failed, here or on the peer, or were not confirmed before the peer was lost."""
    made: CallStats = field(default_factory=CallStats)
    served: CallStats = field(default_factory=CallStats)
    functions: dict[str, FunctionStats] = field(default_factory=dict)
    backlog_calls: int = 0
    """Those that wait here for a connection or for the peer's credit."""
    backlog_bytes: int = 0
    lanes: list[str] = field(default_factory=list)
    """What carries bulk data at present: further TCP connections, or UCX's transports and devices."""


@dataclass(frozen=True, kw_only=True)
class AgentStats:
    peers: dict[int, PeerStats]
    """By rank, those that it has called or been called by."""
    functions: dict[str, FunctionStats]
    queued_handlers: int
    """These three count continuations too."""
    running_handlers: int
    waiting_handlers: int
    """In the library, as for a nested call."""
    kept_values: int
    held_bytes: int
    """The host memory of received tensors that are still alive, and of copies that wait to be sent. Those
    under 16 KiB come from the heap, and are not counted."""
    host_pool_bytes: int
    """Memory that is kept for the next tensors to arrive in."""
    shared_pool_bytes: int
    """Shared memory that this agent has made, in use or not."""
    cuda_pool_bytes: int


def _calls(plain: dict[str, Any]) -> CallStats:
    plain["latency"] = CallStats.Latency(**plain["latency"])
    plain.update({way: CallStats.Direction(**plain[way]) for way in ("sent", "received")})
    return CallStats(**plain)


def _functions(plain: dict[str, Any]) -> dict[str, FunctionStats]:
    return {
        name: FunctionStats(
            made=_calls(each["made"]), served=_calls(each["served"]), transports=each["transports"]
        )
        for name, each in plain.items()
    }


def peer_stats(plain: dict[str, Any]) -> PeerStats:
    plain.update({way: PeerStats.Direction(**plain[way]) for way in ("sent", "received")})
    plain.update({way: _calls(plain[way]) for way in ("made", "served")})
    plain["functions"] = _functions(plain["functions"])
    return PeerStats(**plain)


def agent_stats(plain: dict[str, Any]) -> AgentStats:
    plain["peers"] = {rank: peer_stats(each) for rank, each in plain["peers"].items()}
    plain["functions"] = _functions(plain["functions"])
    return AgentStats(**plain)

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
        """The latency of successful calls, in seconds. Percentiles are accurate to 7%, and quick calls are
        sampled."""

        p50: float = 0.0
        p90: float = 0.0
        p99: float = 0.0
        max: float = 0.0

    @dataclass(frozen=True, kw_only=True)
    class Direction:
        """The traffic of these calls in one direction."""

        payload_bytes: int = 0
        """The size of the encoded arguments or results."""
        wire_bytes: int = 0
        """The same size, with the headers that the messages have over TCP."""
        messages: dict[Mode, int] = field(default_factory=lambda: dict.fromkeys(get_args(Mode), 0))
        """The number of messages, by mode."""

    calls: int = 0
    errors: int = 0
    in_flight: int = 0
    oldest: float = 0.0
    """The age in seconds of the oldest call in flight."""
    latency: Latency = field(default_factory=Latency)
    sent: Direction = field(default_factory=Direction)
    received: Direction = field(default_factory=Direction)


@dataclass(frozen=True, kw_only=True)
class FunctionStats:
    """The calls of one function that the agent has made and served."""

    made: CallStats
    served: CallStats
    transports: list[str]
    """The transports over which those calls have travelled."""


@dataclass(frozen=True, kw_only=True)
class PeerStats:
    """What the agent has exchanged with one peer."""

    @dataclass(frozen=True, kw_only=True)
    class Direction:
        """The traffic with the peer in one direction."""

        wire_bytes: int
        """Everything that the transport moved, framing included."""
        messages: dict[Mode, int]
        """The number of requests and results, by mode."""
        cuda_tensors: dict[CudaPath, int] = field(
            default_factory=lambda: dict.fromkeys(get_args(CudaPath), 0)
        )
        """The number of CUDA tensors, by the path that they took."""
        payload_bytes: int = field(default=0, compare=False)
        """The size of the encoded arguments and results. `==` ignores this field."""

    transport: str
    """The transport of calls to the peer. It is "self" for this agent, and empty before the first
    connection."""
    refusals: dict[str, str]
    """Why each preferred transport was not used. "cuda_ipc" appears once a CUDA tensor has travelled without
    it."""
    sent: Direction
    received: Direction
    failed_sends: int
    """One-way sends that failed, here or on the peer, or were not confirmed before the peer was lost."""
    made: CallStats = field(default_factory=CallStats)
    """The calls that this agent has made to the peer."""
    served: CallStats = field(default_factory=CallStats)
    """The calls that this agent has served for the peer."""
    functions: dict[str, FunctionStats] = field(default_factory=dict)
    """The same calls, by the name of their function."""
    backlog_calls: int = 0
    """The number of calls that are waiting here for a connection or for the peer's credit."""
    backlog_bytes: int = 0
    """The size of those calls."""
    lanes: list[str] = field(default_factory=list)
    """What carries bulk data at present: further TCP connections, or UCX's transports and devices."""


@dataclass(frozen=True, kw_only=True)
class AgentStats:
    """The statistics of an agent since it was made, as `agent.stats()` returns them."""

    peers: dict[int, PeerStats]
    """The peers that the agent has called or been called by, by rank."""
    functions: dict[str, FunctionStats]
    """The calls of each function, by name."""
    queued_handlers: int
    """The number of handlers and continuations that are waiting to start."""
    running_handlers: int
    """The number of handlers and continuations that are running."""
    waiting_handlers: int
    """The number of handlers and continuations that are blocked in the library, for example in a nested
    call."""
    kept_values: int
    """The number of values that this agent owns and references keep alive."""
    held_bytes: int
    """The host memory of received tensors that are still alive, and of copies that wait to be sent. Those
    under 16 KiB come from the heap, and are not counted."""
    host_pool_bytes: int
    """Memory that is kept for the next tensors to arrive in."""
    shared_pool_bytes: int
    """Shared memory that this agent has made, in use or not."""
    cuda_pool_bytes: int
    """GPU memory that this agent has allocated, in use or not."""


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

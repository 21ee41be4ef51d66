"""Call functions and move tensors between the processes of a training job."""

from ._actors import Actor, Method, method
from ._agent import ProcessGroupAgent
from ._caller import Caller
from ._client import Client, connect
from ._errors import (
    CancelledError,
    DeviceError,
    Error,
    JoinError,
    OverloadedError,
    PeerLostError,
    RemoteError,
    SerializationError,
    TimeoutError,
    UnknownFunctionError,
    UsageError,
    WrongArgumentsError,
)
from ._files import load, save
from ._future import Future
from ._gateway import Gateway
from ._members import Member, MemberChange
from ._memory import borrow, give, share
from ._native import Encoded, Reference, ServedCall
from ._native import __version__ as __version__
from ._options import Batch, Limits, Retry
from ._serving import current_call
from ._stats import AgentStats, CallStats, FunctionStats, PeerStats
from ._stream import Stream

__all__ = [
    "Actor",
    "AgentStats",
    "Batch",
    "CallStats",
    "Caller",
    "CancelledError",
    "Client",
    "DeviceError",
    "Encoded",
    "Error",
    "FunctionStats",
    "Future",
    "Gateway",
    "JoinError",
    "Limits",
    "Member",
    "MemberChange",
    "Method",
    "OverloadedError",
    "PeerLostError",
    "PeerStats",
    "ProcessGroupAgent",
    "Reference",
    "RemoteError",
    "Retry",
    "SerializationError",
    "ServedCall",
    "Stream",
    "TimeoutError",
    "UnknownFunctionError",
    "UsageError",
    "WrongArgumentsError",
    "borrow",
    "connect",
    "current_call",
    "give",
    "load",
    "method",
    "save",
    "share",
]

# Tracebacks, pickles and peers see the public names.
for _name in __all__:
    globals()[_name].__module__ = __name__

"""Call functions and move tensors between the processes of a training job."""

from ._agent import ProcessGroupAgent
from ._caller import Caller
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
from ._options import Limits, Retry
from ._serving import current_call
from ._stats import AgentStats, CallStats, FunctionStats, PeerStats

__all__ = [
    "AgentStats",
    "CallStats",
    "Caller",
    "CancelledError",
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
    "OverloadedError",
    "PeerLostError",
    "PeerStats",
    "ProcessGroupAgent",
    "Reference",
    "RemoteError",
    "Retry",
    "SerializationError",
    "ServedCall",
    "TimeoutError",
    "UnknownFunctionError",
    "UsageError",
    "WrongArgumentsError",
    "borrow",
    "current_call",
    "give",
    "load",
    "save",
    "share",
]

# Tracebacks, pickles and peers see the public names.
for _name in __all__:
    globals()[_name].__module__ = __name__

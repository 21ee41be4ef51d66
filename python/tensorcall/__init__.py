"""Call functions and move tensors between the processes of a training job."""

from ._agent import ProcessGroupAgent
from ._caller import Caller
from ._errors import (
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
from ._memory import give, share
from ._native import Encoded
from ._native import __version__ as __version__
from ._options import Limits
from ._stats import PeerStats

__all__ = [
    "Caller",
    "DeviceError",
    "Encoded",
    "Error",
    "Future",
    "JoinError",
    "Limits",
    "OverloadedError",
    "PeerLostError",
    "PeerStats",
    "ProcessGroupAgent",
    "RemoteError",
    "SerializationError",
    "TimeoutError",
    "UnknownFunctionError",
    "UsageError",
    "WrongArgumentsError",
    "give",
    "load",
    "save",
    "share",
]

# Tracebacks, pickles and peers see the public names.
for _name in __all__:
    globals()[_name].__module__ = __name__

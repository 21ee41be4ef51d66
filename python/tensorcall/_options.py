"""An agent's keywords, on top of the environment."""

import os
from dataclasses import asdict, dataclass
from typing import Any, Literal, Protocol

from . import _native
from ._devices import index_maps, index_of
from ._errors import UsageError

Mode = Literal["payload_only", "tensor_zip", "pickle"]
TensorKind = Literal["torch", "numpy"]


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What an agent accepts in one message. None leaves the default."""

    max_message_bytes: int | None = None
    max_metadata_bytes: int | None = None
    max_tensors: int | None = None
    max_values: int | None = None
    max_depth: int | None = None


class Store(Protocol):
    """A key-value store that every rank can reach. `get` returns None for a missing key, unless the store has
    PyTorch's `check`, which is then asked first."""

    def set(self, key: str, value: str, /) -> object: ...
    def get(self, key: str, /) -> str | bytes | None: ...


class _PolledStore:
    """Keeps `get` from waiting, which in PyTorch's stores nothing could interrupt."""

    def __init__(self, store: Store) -> None:
        if not (hasattr(store, "set") and hasattr(store, "get")):
            raise UsageError(f"store is {store!r}, but must have the methods set and get")
        self._store = store
        self.set = store.set

    def get(self, key: str) -> str | None:
        if hasattr(self._store, "check") and not self._store.check([key]):
            return None
        value = self._store.get(key)
        return value.decode(errors="replace") if isinstance(value, bytes) else value


def native_options(
    given: dict[str, Any], limits: Limits | None, join_timeout: float | None, call_timeout: float | None
) -> _native.Options:
    """A value of None in `given` leaves the environment's, or the default."""
    options = _native.Options.from_env()
    for name, value in given.items():
        if value is not None:
            _assign(options, name, value)
    for name, value in asdict(limits or Limits()).items():
        if value is not None:
            _assign(options.limits, name, value)
    _assign(options, "join_timeout", join_timeout)
    _assign(options, "call_timeout", call_timeout)
    return options


def _assign(target: object, name: str, value: Any) -> None:
    try:
        if name == "store":
            value = _PolledStore(value)
        elif name == "rendezvous_file":
            value = os.fspath(value)
        elif name == "transports" and isinstance(value, str):
            value = value.lower().replace(",", " ").split()
        elif name == "receive_cuda_on":
            value = index_of(value, name)
        elif name == "device_maps":
            value = index_maps(value)
        setattr(target, name, value)
    except TypeError:
        if name == "port_range":
            raise UsageError(f"port_range is {value!r}, but must be a pair such as (40000, 40100)") from None
        shown = f"a {type(value).__name__}" if name == "token" else repr(value)
        raise UsageError(
            f"{name} cannot be {shown}: the type is wrong, or the number is out of range"
        ) from None

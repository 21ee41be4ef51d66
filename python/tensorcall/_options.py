"""An agent's keywords, on top of the environment."""

import inspect
import math
import numbers
import os
from dataclasses import asdict, dataclass
from types import EllipsisType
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


@dataclass(frozen=True, kw_only=True)
class Retry:
    """When a call is made again after a PeerLostError or an OverloadedError. One deadline covers all."""

    attempts: int = 5
    """In all, with the first."""
    backoff: float = 0.1
    """The longest first pause, in seconds. It doubles each time, and each pause is half to all of it."""
    max_backoff: float = 5.0
    idempotent: bool = False
    """Running the handler twice does no harm. Otherwise a call that may have run is not made again."""

    def __post_init__(self) -> None:
        if not (_is_a(numbers.Integral, self.attempts) and 1 <= self.attempts < 2**31):
            raise UsageError(
                f"attempts is {self.attempts!r}, but must be a whole number from 1 to 2147483647"
            )
        for name, seconds in ("backoff", self.backoff), ("max_backoff", self.max_backoff):
            if not (_is_a(numbers.Real, seconds) and seconds >= 0):
                raise UsageError(f"{name} is {seconds!r}, but must be a number of seconds from 0 up")
        if self.backoff > self.max_backoff:
            raise UsageError(f"backoff is {self.backoff!r}, but max_backoff is only {self.max_backoff!r}")
        if not isinstance(self.idempotent, bool):
            raise UsageError(f"idempotent is {self.idempotent!r}, but must be True or False")


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Stacks concurrent calls of a function into one."""

    max_size: int = 64
    max_wait: float = 0.002
    """Seconds for which the first call of a batch waits for others."""

    def __post_init__(self) -> None:
        if not (_is_a(numbers.Integral, self.max_size) and 1 <= self.max_size < 2**31):
            raise UsageError(
                f"max_size is {self.max_size!r}, but must be a whole number from 1 to 2147483647"
            )
        if not (_is_a(numbers.Real, self.max_wait) and 0 <= self.max_wait < math.inf):
            raise UsageError(
                f"max_wait is {self.max_wait!r}, but must be a finite number of seconds from 0 up"
            )


def serve_options(
    function: object, serial: bool | str, batch: Batch | None, mode: Mode | None
) -> _native.ServeOptions:
    if not isinstance(batch, Batch | None):
        raise UsageError(f"batch is {batch!r}, but must be a tc.Batch or None")
    if batch and (inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)):
        raise UsageError(f"{function!r} is a generator, and a stream cannot be batched")
    limits = (int(batch.max_size), float(batch.max_wait)) if batch else None
    return _native.ServeOptions(bool(serial), serial if isinstance(serial, str) else "", mode, limits)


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
    options: _native.Options,
    given: dict[str, Any],
    limits: Limits | None,
    timeouts: dict[str, float | EllipsisType | None],
) -> _native.Options:
    """A value of None in `given` leaves the environment's, or the default. In `timeouts`, `...` does."""
    for name, value in given.items():
        if value is not None:
            _assign(options, name, value)
    for name, value in asdict(limits or Limits()).items():
        if value is not None:
            _assign(options.limits, name, value)
    for name, seconds in timeouts.items():
        if seconds is ...:
            continue
        if isinstance(seconds, int | float) and not seconds > 0:
            raise UsageError(f"{name} is {seconds!r}, but must be a positive number of seconds, or None")
        _assign(options, name, seconds)
    return options


def _is_a(kind: type, number: object) -> bool:
    return isinstance(number, kind) and not isinstance(number, bool)


def _assign(target: object, name: str, value: Any) -> None:
    try:
        if name == "store":
            value = _PolledStore(value)
        elif name in ("rendezvous_file", "trace"):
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
        if name in ("checksums", "elastic", "failover", "dial_only", "tls"):
            raise UsageError(f"{name} is {value!r}, but must be True or False") from None
        shown = f"a {type(value).__name__}" if name == "token" else repr(value)
        raise UsageError(
            f"{name} cannot be {shown}: the type is wrong, or the number is out of range"
        ) from None

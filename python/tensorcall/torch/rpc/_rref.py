"""A reference to a value on some worker."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Generic, NoReturn, TypeVar

from torch import Tensor

from ..._errors import Error, UsageError
from ..._native import Reference
from .._calling import Started, call, make
from .._compiling import never_compiled
from .._futures import CallFuture
from .._packing import Travels
from .._raising import raise_as_pytorch_would
from .._worker import UNSET_TIMEOUT, WorkerInfo, current
from ..autograd import backward

T = TypeVar("T")


class RRef(Travels, Generic[T]):
    """Keeps a value alive on its owner, and can be sent in any call. `RRef(value)` is owned by this
    worker."""

    @never_compiled
    def __init__(self, value: T, type_hint: object = None) -> None:
        self._refer(None, (value,))

    def _refer(self, reference: Reference | None, box: tuple[T] | None) -> None:
        self._worker = current()
        # Either may be None until it is needed.
        self._shared = reference
        self._box = box
        self._owner = self._worker.rank if reference is None else reference.owner
        self._is_confirmed = self.is_owner()
        self._methods: set[str] = set()

    @property
    def _reference(self) -> Reference:
        if self._shared is None:
            self._shared = self._worker.keep(self._box)
        return self._shared

    def is_owner(self) -> bool:
        """Returns whether this worker owns the value."""
        return self._owner == self._worker.info.id

    @never_compiled
    def owner(self) -> WorkerInfo:
        """Returns the worker that owns the value."""
        return WorkerInfo(self.owner_name(), self._owner)

    @never_compiled
    def owner_name(self) -> str:
        """Returns the name of that worker."""
        return self._worker.name_of(self._owner)

    @never_compiled
    def confirmed_by_owner(self) -> bool:
        """Returns whether the owner knows of this reference. The first time, this asks the owner."""
        try:
            self._is_confirmed = self._is_confirmed or self._worker.caller.call(
                self._owner, "greet", self._reference
            )
        except Error:
            return False
        return self._is_confirmed

    @never_compiled
    def local_value(self) -> T:
        """Waits until the value exists, and returns it without a copy. Only the owner may call it."""
        if not self.is_owner():
            raise UsageError(f"local_value works only on the owner, which is {self.owner()}: use to_here")
        if self._box is None:
            try:
                self._box = self._worker.local(self._reference)
            except Exception as error:
                raise_as_pytorch_would(error, "local_value")
        assert self._box is not None
        return self._box[0]

    @never_compiled
    def to_here(self, timeout: float = UNSET_TIMEOUT) -> T:
        """Waits until the value exists, and returns a copy. The owner gets the value itself."""
        if self.is_owner():
            return self.local_value()
        value: T = call(self._worker, self._reference, to_here, None, None, timeout)
        return value

    @never_compiled
    def rpc_sync(self, timeout: float = UNSET_TIMEOUT) -> Any:
        """Returns a proxy whose methods run those of the value on the owner, and return their results."""
        return Proxy(partial(call, self._worker, self._reference), timeout)

    @never_compiled
    def rpc_async(self, timeout: float = UNSET_TIMEOUT) -> Any:
        """Returns a proxy like that of `rpc_sync`, whose methods return futures."""
        return Proxy(self._start, timeout)

    @never_compiled
    def remote(self, timeout: float = UNSET_TIMEOUT) -> Any:
        """Returns a proxy like that of `rpc_sync`, whose methods return RRefs. The first use of each method
        waits until the value exists."""
        return Proxy(self._make_with, timeout)

    @never_compiled
    def backward(self, dist_autograd_ctx_id: int = -1, retain_graph: bool = False) -> None:
        """Runs a backward pass from the value, which must be a scalar. Without a context, the pass is local
        to the owner."""
        if self.is_owner():
            _backward(self.local_value(), dist_autograd_ctx_id, retain_graph)
        elif dist_autograd_ctx_id == -1:
            raise UsageError("on any worker but the owner, backward needs the id of an autograd context")
        else:
            call(
                self._worker,
                self._reference,
                _backward,
                (dist_autograd_ctx_id, retain_graph),
                None,
                UNSET_TIMEOUT,
            )

    def __repr__(self) -> str:
        return f"<{'Owner' if self.is_owner() else 'User'}RRef of a value on rank {self._owner}>"

    def __reduce__(self) -> NoReturn:
        raise UsageError("an RRef can be pickled only as part of a call: store what to_here returns")

    def _reduce_in_call(self) -> tuple[Any, ...]:
        return adopt, (self._reference,)

    @never_compiled
    def _start(self, method: str, args: Any, kwargs: Any, timeout: float) -> CallFuture:
        return CallFuture(Started(self._worker, self._reference, method, args, kwargs, timeout))

    @never_compiled
    def _make_with(self, method: str, args: Any, kwargs: Any, timeout: float) -> RRef[Any]:
        if method not in self._methods:
            call(self._worker, self._reference, _require_method, (method,), None, timeout)
            self._methods.add(method)
        return adopt(make(self._worker, self._reference, method, args, kwargs, timeout))


def adopt(reference: Reference) -> RRef[Any]:
    rref: RRef[Any] = RRef.__new__(RRef)
    rref._refer(reference, None)
    return rref


class Proxy:
    """Its attributes have mangled names, since any other might be that of a method."""

    def __init__(self, invoke: Callable[[str, Any, Any, float], object], timeout: float) -> None:
        self.__invoke = invoke
        self.__timeout = timeout

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: self.__invoke(method, args, kwargs, self.__timeout)


def to_here(value: T) -> T:
    return value


def _require_method(value: object, method: str) -> None:
    getattr(value, method)


def _backward(value: object, context_id: int, retain_graph: bool) -> None:
    if not isinstance(value, Tensor):
        raise UsageError(f"backward needs an RRef of a tensor, and this one has a {type(value).__name__}")
    if context_id == -1:
        value.backward(retain_graph=retain_graph)  # type: ignore[no-untyped-call]
    else:
        backward(context_id, [value], retain_graph)

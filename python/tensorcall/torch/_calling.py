"""The caller's side of a call, to a worker or through a reference."""

import pickle
from collections.abc import Callable
from functools import lru_cache, partial
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, TypeVar

from .._future import Future
from .._native import Reference
from ._compiling import never_compiled
from ._contexts import this_thread
from ._packing import Packet, pack, unpack
from ._raising import raise_as_pytorch_would
from ._recording import NO_GRAD, is_recording
from ._worker import UNSET_TIMEOUT, Worker

# Through a reference, the function gets the value as its first argument, and a str names a method of the
# value.
Target = int | Reference
Function = Callable[..., object] | str
T = TypeVar("T")

_pickled_name = lru_cache(maxsize=1024)(pickle.dumps)


@never_compiled
def call(worker: Worker, target: Target, function: Function, args: Any, kwargs: Any, timeout: float) -> Any:
    request = _request(target, function, args, kwargs)
    try:
        reply = worker.caller_with(timeout).call(target, "rpc" if type(target) is int else "rpc_on", *request)
    except Exception as error:
        raise_as_pytorch_would(error, _name_of(function))
    return unpack(reply)[0]


class Started:
    """Like `call`, in two steps."""

    def __init__(
        self, worker: Worker, target: Target, function: Function, args: Any, kwargs: Any, timeout: float
    ) -> None:
        request = _request(target, function, args, kwargs)
        self.worker = worker
        self._name = _name_of(function)
        caller = worker.caller_with(timeout)
        start = partial(caller.call_async, target, "rpc" if type(target) is int else "rpc_on", *request)
        self.future: Future[Packet] = _start_when_admitted(
            worker, target, request, timeout, start, lambda future: future
        )

    def finish(self) -> Any:
        try:
            reply = self.future.result()
        except Exception as error:
            raise_as_pytorch_would(error, self._name)
        return unpack(reply)[0]


def make(
    worker: Worker, target: Target, function: Function, args: Any, kwargs: Any, timeout: float
) -> Reference:
    request = _request(target, function, args, kwargs)
    caller = worker.caller_with(timeout)
    start = partial(caller.remote, target, "remote" if type(target) is int else "remote_on", *request)
    # A call through the reference ends once that has its value.
    return _start_when_admitted(
        worker, target, request, timeout, start, lambda made: caller.call_async(made, "greet")
    )


def _start_when_admitted(
    worker: Worker,
    target: Target,
    request: Packet,
    timeout: float,
    start: Callable[[], T],
    end_of: Callable[[T], Future[Any]],
) -> T:
    window = worker.window_to(target if isinstance(target, int) else target.owner)
    if not (charge := window.admit(request, worker.rpc_timeout if timeout == UNSET_TIMEOUT else timeout)):
        return start()
    try:
        started = start()
        # It is urgent, since the threads that would run a callback may be the ones that wait for room.
        end_of(started)._pending.on_ready(partial(window.release, charge), urgent=True)
    except BaseException:
        window.release(charge)
        raise
    return started


def _request(target: Target, function: object, args: Any, kwargs: Any) -> Packet:
    kind = type(function)
    # What is only a name gets a pickle of its own, so that plain arguments need none.
    if kind is FunctionType or kind is type or (kind is BuiltinFunctionType and _is_unbound(function)):
        function = _pickled_name(function)
    values = (function, kwargs or None, *(() if args is None else args))
    context = this_thread.context
    if not (context and context.admits_call_to(target if isinstance(target, int) else target.owner)):
        return pack(values, None)
    if is_recording():
        return pack(values, context)
    return ((context.id, context.rank, NO_GRAD, (), None), *pack(values, None)[1:])


def _name_of(function: Function) -> str:
    return (
        function if isinstance(function, str) else getattr(function, "__qualname__", type(function).__name__)
    )


def _is_unbound(builtin: Any) -> bool:
    return builtin.__self__ is None or type(builtin.__self__) is ModuleType

"""The caller's side of a call, to a worker or through a reference."""

import pickle
import re
from collections.abc import Callable
from functools import lru_cache
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NoReturn

from .._errors import Error, RemoteError
from .._future import Future
from .._native import Reference
from ._contexts import this_thread
from ._packing import Packet, pack, unpack
from ._worker import Worker

# Through a reference, the function gets the value as its first argument, and a str names a method of the
# value.
Target = int | Reference
Function = Callable[..., object] | str

_pickled_name = lru_cache(maxsize=1024)(pickle.dumps)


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
        self._name = _name_of(function)
        self.future: Future[Packet] = worker.caller_with(timeout).call_async(
            target, "rpc" if type(target) is int else "rpc_on", *request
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
    return worker.caller_with(timeout).remote(
        target, "remote" if type(target) is int else "remote_on", *request
    )


def raise_as_pytorch_would(error: Exception, function: str) -> NoReturn:
    """The agent knows a call only by its kind. And it rebuilds a remote exception without the constructor,
    which PyTorch calls with the text."""
    remote = error.__cause__ or error
    if isinstance(remote, Error):
        remote.args = (re.sub("'rpc(_on)?'", lambda _: repr(function), str(remote), count=1),)
    if isinstance(remote, RemoteError) and remote is not error:
        try:
            vars(error).update(vars(type(error)(remote.text)))
        except Exception:
            raise remote from None
    try:
        raise error
    finally:
        # Its traceback has this frame, and the arguments of the call should not wait for the collector.
        del error, remote


def _request(target: Target, function: object, args: Any, kwargs: Any) -> Packet:
    context = this_thread.context
    if context and not context.admits_call_to(target if isinstance(target, int) else target.owner):
        context = None
    kind = type(function)
    # What is only a name gets a pickle of its own, so that plain arguments need none.
    if kind is FunctionType or kind is type or (kind is BuiltinFunctionType and _is_unbound(function)):
        function = _pickled_name(function)
    return pack((function, kwargs or None, *(() if args is None else args)), context)


def _name_of(function: Function) -> str:
    return (
        function if isinstance(function, str) else getattr(function, "__qualname__", type(function).__name__)
    )


def _is_unbound(builtin: Any) -> bool:
    return builtin.__self__ is None or type(builtin.__self__) is ModuleType

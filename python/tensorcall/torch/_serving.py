"""The callee's side of a call. The value of a reference is a tuple of one, so that the agent never awaits
it."""

import pickle
import sys
import traceback
from collections.abc import Callable
from functools import partial, wraps
from types import BuiltinFunctionType
from typing import Any

import torch

from .._errors import SerializationError, UsageError
from .._frames import code_to_watch, take_variables, watch
from .._log import escaped
from .._native import Responder
from .._serving import fail
from ._contexts import Context, this_thread
from ._packing import Packet, pack_result, unpack
from ._recording import NO_GRAD, Record
from ._thread_pool import ThreadPool
from ._worker import ASYNC_MARK, Deferred, Worker

Box = tuple[Any]
# Makes a reply, or the value of a reference.
Wrap = Callable[[Box, Context | None], object]


def serve_calls(worker: Worker) -> None:
    def rpc(*request: Any) -> object:
        return _serve(worker, request, None, pack_result)

    def rpc_on(subject: Box, *request: Any) -> object:
        return _serve(worker, request, subject, pack_result)

    def remote(*request: Any) -> object:
        return _serve(worker, request, None, _keep)

    def remote_on(subject: Box, *request: Any) -> object:
        return _serve(worker, request, subject, _keep)

    for function in rpc, rpc_on, remote, remote_on:
        worker.offer(_in_pool(worker.pool, function) if worker.pool else function)


def _in_pool(pool: ThreadPool, function: Callable[..., object]) -> Callable[..., Deferred]:
    def run(request: Packet, responder: Responder) -> None:
        try:
            result = [function(*request)]
        except BaseException as error:
            take_variables()
            fail(responder, error)
            return
        variables = take_variables()
        if isinstance(result[0], Deferred):
            result[0].take(responder)
        else:
            # With no name of its own here, a new result is seen to need no copy.
            responder.reply(result.pop(), variables)

    @wraps(function)
    def queue(*request: Any) -> Deferred:
        return Deferred(lambda responder: pool.submit(partial(run, request, responder)))

    return queue


def _keep(box: Box, context: Context | None) -> Box:
    return box


def _serve(worker: Worker, request: Packet, subject: Box | None, wrap: Wrap) -> object:
    context = request[0] and _enter(worker, request[0])
    try:
        try:
            function, kwargs, *args = unpack(request)
            if type(function) is bytes:
                function = pickle.loads(function)
        except Exception as error:
            raise SerializationError(f"cannot unpickle the function or its arguments: {error!r}") from error
        if subject and type(function) is str:
            function = getattr(subject[0], function)
        elif subject:
            args.insert(0, subject[0])

        if code := code_to_watch(function):
            watch(code)
        try:
            box = (function(*args, **kwargs) if kwargs else function(*args),)
        except TypeError as error:
            if not _is_operator(function):
                raise
            return Deferred(partial(_refuse, str(error)))
        if not hasattr(function, ASYNC_MARK):
            return wrap(box, context)
        if not isinstance(result := box[0], torch._C.Future):
            raise UsageError(
                f"an async_execution function must return a torch Future, and not {type(result)}"
            )
        return Deferred(partial(_answer_when_done, worker, result, wrap, context))
    except Exception as error:
        _report(worker, error)
        raise
    finally:
        this_thread.context = None


def _enter(worker: Worker, record: Record) -> Context | None:
    """Returns the context in which the reply is recorded."""
    this_thread.context = context = worker.contexts.enter(record[0])
    if record[2] != NO_GRAD:
        return context
    # The value of an RRef may be fetched with grad mode on, and must have no graph even then.
    torch._C._set_grad_enabled(False)
    return None


def _is_operator(function: object) -> bool:
    return type(function) is BuiltinFunctionType and (function.__module__ or "").startswith("torch")


# The caller's error is then a RuntimeError, as PyTorch's is for an operator, and a TypeError too.
def _refuse(text: str, responder: Responder) -> None:
    responder.refuse_arguments(text)


def _answer_when_done(
    worker: Worker, future: Any, wrap: Wrap, context: Context | None, responder: Responder
) -> None:
    def on_done(done: Any) -> None:
        try:
            reply = wrap((done.wait(),), context)
        except Exception as error:
            _report(worker, error)
            fail(responder, error)
        else:
            responder.reply(reply)

    future.add_done_callback(on_done)


def _report(worker: Worker, error: Exception) -> None:
    print(
        escaped(f"On {worker.info}:\n{''.join(traceback.format_exception(error))}"),
        end="",
        file=sys.stderr,
        flush=True,
    )

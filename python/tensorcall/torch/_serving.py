"""The callee's side of a call. The value of a reference is a tuple of one, so that the agent never awaits
it."""

import pickle
import sys
import traceback
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType
from typing import Any

import torch

from .._errors import SerializationError, UsageError
from .._frames import code_to_watch, watch
from .._native import Answer
from .._serving import fail
from ._contexts import Context, this_thread
from ._packing import Packet, pack_result, unpack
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
        worker.offer(function)


def _keep(box: Box, context: Context | None) -> Box:
    return box


def _serve(worker: Worker, request: Packet, subject: Box | None, wrap: Wrap) -> object:
    this_thread.context = context = request[0] and worker.contexts.enter(request[0][0])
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


def _is_operator(function: object) -> bool:
    return type(function) is BuiltinFunctionType and (function.__module__ or "").startswith("torch")


# The caller's error is then a RuntimeError, as PyTorch's is for an operator, and a TypeError too.
def _refuse(text: str, answer: Answer) -> None:
    answer.refuse_arguments(text)


def _answer_when_done(
    worker: Worker, future: Any, wrap: Wrap, context: Context | None, answer: Answer
) -> None:
    def on_done(done: Any) -> None:
        try:
            reply = wrap((done.wait(),), context)
        except Exception as error:
            _report(worker, error)
            fail(answer, error)
        else:
            answer.reply(reply)

    future.add_done_callback(on_done)


def _report(worker: Worker, error: Exception) -> None:
    print(
        f"On {worker.info}:\n{''.join(traceback.format_exception(error))}",
        end="",
        file=sys.stderr,
        flush=True,
    )

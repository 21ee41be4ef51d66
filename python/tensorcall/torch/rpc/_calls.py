"""The three kinds of call."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .._calling import Started, call, make
from .._compiling import never_compiled
from .._futures import CallFuture
from .._worker import UNSET_TIMEOUT, Worker, WorkerInfo, current
from ._rref import RRef, adopt

To = str | int | WorkerInfo


@never_compiled
def rpc_sync(
    to: To,
    func: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = UNSET_TIMEOUT,
) -> Any:
    """Runs `func(*args, **kwargs)` on a worker, which is a name, a rank or a WorkerInfo, and returns the
    result. The timeout is in seconds, 0 means none, and the default is `get_rpc_timeout()`."""
    worker = current()
    return call(worker, _rank(worker, to, func), func, args, kwargs, timeout)


@never_compiled
def rpc_async(
    to: To,
    func: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = UNSET_TIMEOUT,
) -> torch.futures.Future[Any]:
    """Like `rpc_sync`, but returns at once, unless that worker is far behind with earlier calls. The callee
    gets what the arguments hold now."""
    worker = current()
    return CallFuture(Started(worker, _rank(worker, to, func), func, args, kwargs, timeout))


@never_compiled
def remote(
    to: To,
    func: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = UNSET_TIMEOUT,
) -> RRef[Any]:
    """Like `rpc_async`, but the result stays on that worker. If the call fails, so does every use of the
    RRef."""
    worker = current()
    return adopt(make(worker, _rank(worker, to, func), func, args, kwargs, timeout))


def _rank(worker: Worker, to: To, func: object) -> int:
    if not callable(func):
        raise TypeError(f"func is {func!r}, which is not callable")
    if isinstance(to, str):
        return worker.rank_of(to)
    if isinstance(to, WorkerInfo):
        return to.id
    try:
        return int(operator.index(to))
    except TypeError:
        raise ValueError(f"a worker is a name, a rank or a WorkerInfo, and not {to!r}") from None

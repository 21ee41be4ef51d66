"""The agent behind `init_rpc`. A process has one at a time."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, NoReturn

from .. import _frames
from .._agent import ProcessGroupAgent
from .._caller import Caller
from .._errors import UsageError
from .._members import MemberChange
from .._native import Responder, ServeOptions
from .._serving import Served
from .._streams import on_current_streams
from ._back_pressure import Window
from ._contexts import Context, Contexts
from ._mixing import require_pytorchs_rpc_is_off
from ._thread_pool import Job, ThreadPool

UNSET_TIMEOUT = -1.0
# The attribute that `async_execution` sets. It is PyTorch's, so that its decorator works too.
ASYNC_MARK = "_wrapped_async_rpc_function"
# The agent's own bounds would deadlock programs that PyTorch runs. `_back_pressure.py` takes their place.
_UNLIMITED_BYTES = 1 << 48
_UNLIMITED_HANDLERS = 1 << 20


@dataclass(frozen=True)
class WorkerInfo:
    """The name and the rank of a worker."""

    name: str
    id: int
    """The rank."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_:-]{1,127}", self.name):
            raise UsageError(
                f"a worker cannot be named {self.name!r}: a name has 1 to 127 ASCII letters, digits, '-', "
                "'_' and ':'"
            )

    def __repr__(self) -> str:
        return f"WorkerInfo(id={self.id}, name={self.name})"


class Deferred:
    """What a handler returns in order to answer later. `take` gets the responder at once."""

    def __init__(self, take: Callable[[Responder], object]) -> None:
        self.take = take

    # It is by this method that the agent tells it from a result.
    def __await__(self) -> Generator[None, None, NoReturn]:
        raise NotImplementedError


class _Served(Served):
    passes_deadline_on = False

    def __init__(self, function: Callable[..., object], loop: Any) -> None:
        super().__init__(function, loop)
        # The function itself watches the user's.
        self.take_variables = _frames.take_variables

    def on_future(self, responder: Responder, future: object) -> None:
        assert isinstance(future, Deferred)
        future.take(responder)


class Worker(ProcessGroupAgent):
    _orphan_timeout = 10.0

    def __init__(self, info: WorkerInfo, rpc_timeout: float, threads: int | None, **options: Any) -> None:
        super().__init__(
            name=info.name,
            rank=info.id,
            call_timeout=None,
            allow_pickle=True,
            # Calls reach a pool of one thread in order only if they are queued one at a time.
            max_running_handlers=1 if threads == 1 else _UNLIMITED_HANDLERS,
            credit_bytes=_UNLIMITED_BYTES,
            backlog_bytes=_UNLIMITED_BYTES,
            **options,
        )
        self.info = info
        self.set_rpc_timeout(rpc_timeout)
        self.contexts = Contexts(info.id)
        self._gone: set[int] = set()
        self.pool = ThreadPool(threads) if threads else None
        self._callbacks: dict[int, Job] = {}
        self._callback_keys = itertools.count()
        self._windows: dict[int, Window] = {}
        self.offer(self.end_context)
        self.offer(self._queue_callback)
        self.serve(lambda *references: True, name="greet")
        self.watch_members(self._on_change)

    def offer(self, function: Callable[..., object]) -> None:
        """Like `serve`, for a function that may return a Deferred, and whose calls inherit no deadline."""
        self._agent.serve(function.__name__, _Served(function, self._handlers.own_loop), ServeOptions())

    def info_of(self, worker: str | int | None) -> WorkerInfo:
        if worker is None:
            return self.info
        if isinstance(worker, str):
            return WorkerInfo(worker, self.rank_of(worker))
        return WorkerInfo(self.name_of(worker), worker)

    def set_rpc_timeout(self, seconds: float) -> None:
        self.rpc_timeout = seconds
        self.caller = self.with_options(timeout=seconds or None)

    def caller_with(self, timeout: float) -> Caller:
        if timeout == UNSET_TIMEOUT:
            return self.caller
        if not timeout >= 0:
            raise UsageError(f"timeout is {timeout!r}, but must be a number of seconds, or 0 for none")
        return self.with_options(timeout=timeout or None)

    def window_to(self, rank: int) -> Window:
        return self._windows.get(rank) or self._windows.setdefault(rank, Window())

    def call_back_in_pool(self, callback: Job) -> None:
        """It goes there as a call to this worker, so that `shutdown` waits for it. If the worker closes
        first, it runs all the same."""
        key = next(self._callback_keys)
        self._callbacks[key] = on_current_streams(callback)
        try:
            queued = self.call_async(self.rank, "_queue_callback", key)
        except UsageError:
            self._call_back(key)
        else:
            queued.add_done_callback(lambda _: self._call_back(key))

    def close(self) -> None:
        super().close()
        if self.pool:
            self.pool.stop()

    def open_context(self) -> Context:
        return self.contexts.create(self._incarnation)

    def end_context(self, context_id: int) -> None:
        for rank in self.contexts.end(context_id) - self._gone:
            with contextlib.suppress(UsageError):  # This worker has left.
                self.send(rank, "end_context", context_id)

    @functools.cached_property
    def _incarnation(self) -> int:
        return next(member.incarnation for member in self.members() if member.rank == self.rank)

    def _queue_callback(self, key: int) -> Deferred:
        def run(responder: Responder) -> None:
            try:
                self._call_back(key)
            finally:
                responder.reply(None)

        pool = self.pool
        assert pool
        return Deferred(lambda responder: pool.submit(functools.partial(run, responder)))

    def _call_back(self, key: int) -> None:
        if callback := self._callbacks.pop(key, None):
            callback()

    def _on_change(self, change: MemberChange) -> None:
        if change.kind == "joined":
            self._gone.discard(change.member.rank)
            return
        self._gone.add(change.member.rank)
        for context_id in self.contexts.created_by(change.member.rank, change.member.incarnation):
            self.contexts.end(context_id)


class _Process:
    worker: Worker | None = None


process = _Process()


def current() -> Worker:
    if (worker := process.worker) is None:
        require_pytorchs_rpc_is_off("tensorcall.torch")
        raise UsageError("RPC is not initialized: call init_rpc first, and make no calls after shutdown")
    return worker

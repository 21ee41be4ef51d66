"""A member of a process group."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import EllipsisType, TracebackType
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_args, overload

from . import _lifetime, _log, _memory, _native
from ._caller import Caller, Peer, require_reference
from ._classes import Classes
from ._devices import Device
from ._errors import UsageError
from ._members import Member, MemberChange, Watcher, member
from ._options import Batch, Limits, Mode, Store, TensorKind, native_options, serve_options
from ._serving import Handlers
from ._stats import AgentStats, PeerStats, agent_stats, peer_stats

if TYPE_CHECKING:
    import asyncio

Handler = TypeVar("Handler", bound=Callable[..., object])
Callback = TypeVar("Callback", bound=Callable[[MemberChange], object])
Class = TypeVar("Class")
ServedClass = TypeVar("ServedClass", bound=type)
Agent = TypeVar("Agent", bound="ProcessGroupAgent")
Activity = Literal["computing", "communicating", "waiting"]
_ACTIVITIES = get_args(Activity)


class ProcessGroupAgent(Caller):
    """A member of a process group. It serves functions, and calls those of its peers with the methods of
    `Caller`. Any thread may use it.

    As a context manager, plain or async, it calls `join` on entry and `shutdown` on exit. If the block raises
    an exception, it calls `close` instead.
    """

    # Seconds after which `shutdown` leaves behind handlers that may be waiting for a member that has gone.
    _orphan_timeout: float | None = None

    def __init__(
        self,
        *,
        name: str | None = None,
        group: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        elastic: bool | None = None,
        master_addr: str | None = None,
        master_port: int | None = None,
        rendezvous_port: int | None = None,
        rendezvous_file: str | os.PathLike[str] | None = None,
        store: Store | None = None,
        network_interface: str | None = None,
        port_range: tuple[int, int] | None = None,
        dial_only: bool | None = None,
        job_id: str | None = None,
        token: str | None = None,
        tls: bool | None = None,
        transports: Sequence[str] | None = None,
        join_timeout: float | EllipsisType | None = ...,
        call_timeout: float | None = 60.0,
        heartbeat_timeout: float | EllipsisType | None = ...,
        eviction_timeout: float | EllipsisType | None = ...,
        failover: bool | None = None,
        max_running_handlers: int | None = None,
        spin: float | None = None,
        credit_bytes: int | None = None,
        backlog_bytes: int | None = None,
        limits: Limits | None = None,
        checksums: bool = False,
        receive_cuda_on: Device | None = None,
        device_maps: Mapping[str, Mapping[Any, Device]] | None = None,
        allow: Iterable[object] = (),
        allow_pickle: bool = False,
        tensors: TensorKind | None = None,
        observer_port: int | None = None,
        trace: str | os.PathLike[str] | None = None,
        metrics_port: int | None = None,
        metrics_host: str | None = None,
        _uses_master_port: bool = False,
    ) -> None:
        """Keywords override the environment. Nothing listens before `join`.

        Args:
            group: Keeps this agent apart from those that another library makes in the same job.
            elastic: A group of no fixed size, which members join and leave at any time. Rank 0 founds it.
            dial_only: Listens for no connections. A peer that wants to call has this agent dial it.
            tls: Whether TCP is encrypted with TLS 1.3, keyed by the token. By default it is with every peer
                on another machine, and with True on this machine too. All members must agree on it.
            join_timeout: Seconds, by default 300, or None for no deadline. So are the other timeouts.
            heartbeat_timeout: A peer that is silent for this long is unreachable, and its calls fail.
            eviction_timeout: A member that stays unreachable for this much longer counts as having left.
            failover: Lets the members of an elastic group evict a coordinator that has fallen silent. If the
                network has split, both sides then go on.
            spin: Seconds for which a thread that expects a message polls for it before it sleeps, by default
                0.0001. With 0, nothing spins.
            receive_cuda_on: The one device on which all CUDA tensors arrive here. It may be "cpu".
            device_maps: By a peer's name: for a GPU here, the peer's GPU on which its tensors arrive.
            allow: Classes whose instances may arrive here, and the functions that their pickles name.
            allow_pickle: Lets any picklable object arrive, and so lets every peer run any code here.
            tensors: Makes every tensor arrive as this kind, instead of the kind that was sent.
            trace: The folder in which this agent writes a trace.
            metrics_port: The port on which the statistics are served to Prometheus, or 0 for none. By default
                it is TENSORCALL_METRICS_PORT plus the launcher's local rank.
            metrics_host: The IP address on which that port listens, by default 127.0.0.1.
        """
        given = {
            "name": name,
            "group": group,
            "rank": rank,
            "world_size": world_size,
            "elastic": elastic,
            "master_addr": master_addr,
            "master_port": master_port,
            "rendezvous_port": rendezvous_port,
            "rendezvous_file": rendezvous_file,
            "store": store,
            "network_interface": network_interface,
            "port_range": port_range,
            "failover": failover,
            "dial_only": dial_only,
            "job_id": job_id,
            "token": token,
            "tls": tls,
            "transports": transports,
            "max_running_handlers": max_running_handlers,
            "spin": spin,
            "credit_bytes": credit_bytes,
            "backlog_bytes": backlog_bytes,
            "checksums": checksums,
            "receive_cuda_on": receive_cuda_on,
            "device_maps": device_maps,
            "observer_port": observer_port,
            "trace": trace,
            "metrics_port": metrics_port,
            "metrics_host": metrics_host,
            "uses_master_port": _uses_master_port,
        }
        timeouts = {
            "join_timeout": join_timeout,
            "call_timeout": call_timeout,
            "heartbeat_timeout": heartbeat_timeout,
            "eviction_timeout": eviction_timeout,
        }
        options = native_options(_native.Options.from_env(), given, limits, timeouts)
        _log.apply_environment()
        self._classes = Classes(allow_pickle, allow)
        self._handlers = Handlers()
        self._watchers: list[Watcher] = []
        self._gateways: list[_native.Gateway] = []
        super().__init__(_native.Agent(options, self._classes, tensors), _native.CallOptions())

    @property
    def rank(self) -> int:
        """This agent's rank. In an elastic group it is -1 until `join` returns."""
        return self._agent.rank

    @property
    def world_size(self) -> int:
        """The size of the group. In an elastic group, it counts the members that are present."""
        return self._agent.world_size

    @property
    def name(self) -> str:
        """This agent's name, which is unique in the group."""
        return self._agent.name

    @overload
    def serve(
        self,
        function: Handler,
        /,
        *,
        name: str | None = None,
        serial: bool | str = False,
        batch: Batch | None = None,
        mode: Mode | None = None,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> Handler: ...
    @overload
    def serve(
        self,
        /,
        *,
        name: str | None = None,
        serial: bool | str = False,
        batch: Batch | None = None,
        mode: Mode | None = None,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> Callable[[Handler], Handler]: ...
    def serve(
        self,
        function: Callable[..., object] | None = None,
        /,
        *,
        name: str | None = None,
        serial: bool | str = False,
        batch: Batch | None = None,
        mode: Mode | None = None,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> Callable[..., object]:
        """Lets peers call a function, before or after `join`. Works as a decorator, with or without options.

        Calls run concurrently on the agent's threads, and may block and make calls of their own. To answer
        later, return a future or use `async def`. A generator, plain or async, is a stream.

        Args:
            name: What peers call it. By default its `__name__`.
            serial: Runs one call at a time, in each sender's order. Functions that pass the same string here
                also take turns with each other.
            batch: Stacks concurrent calls into one, and gives each caller its row of the result.
            mode: How results are encoded. By default the best mode is chosen for each result.
            loop: The event loop for a coroutine. By default the agent runs one on a thread of its own.
        """
        if function is None:
            return lambda function: self.serve(
                function, name=name, serial=serial, batch=batch, mode=mode, loop=loop
            )
        if not callable(function):
            raise UsageError(
                f"serve takes the function first, as in serve(f, name='f'), and not {function!r}"
            )
        if name is None:
            name = str(getattr(function, "__name__", "<"))
            if name.startswith("<"):
                raise UsageError(f"{function!r} has no name of its own: serve it with name='...'")
        self._agent.serve(
            name, self._handlers.wrap(function, loop), serve_options(function, serial, batch, mode)
        )
        return function

    @overload
    def serve_class(
        self,
        cls: ServedClass,
        /,
        *,
        name: str | None = None,
        concurrent: bool = False,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> ServedClass: ...
    @overload
    def serve_class(
        self,
        /,
        *,
        name: str | None = None,
        concurrent: bool = False,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> Callable[[ServedClass], ServedClass]: ...
    def serve_class(
        self,
        cls: type | None = None,
        /,
        *,
        name: str | None = None,
        concurrent: bool = False,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> Callable[..., object]:
        """Lets peers `create` objects of a class, and call their public methods. Works as a decorator, with
        or without options. Each object takes one call at a time, in each sender's order.

        Args:
            name: What peers call the class. By default its `__name__`.
            concurrent: Lets any number of calls run on an object at once.
            loop: Runs the coroutines, as for `serve`.
        """
        if cls is None:
            return lambda cls: self.serve_class(cls, name=name, concurrent=concurrent, loop=loop)
        if not isinstance(cls, type):
            raise UsageError(f"serve_class takes a class, and not {cls!r}")
        for method, served in self._handlers.wrap_methods(cls, bool(concurrent), loop):
            self._agent.serve(method, served, _native.ServeOptions())
        # Last, so that no object can exist before its methods are served.
        return self.serve(cls, name=name)

    def allow(self, cls: Class, /, *more: object) -> Class:
        """Allows instances of these classes to be received, and pickles to name these functions. Works as a
        decorator."""
        self._classes.add(cls)
        for each in more:
            self._classes.add(each)
        return cls

    def watch_members(self, callback: Callback, /) -> Callback:
        """Calls back once for each member that is present, this one included, and then for each change. Works
        as a decorator, before or after `join`.

        Callbacks run on the agent's threads, one at a time and in order, and may make calls.
        """
        watcher = Watcher(callback)
        self._watchers.append(watcher)
        self._agent.watch_members(watcher.weakly())
        return callback

    def join(self) -> None:
        """Joins the group. It waits until every rank has joined or, in an elastic group, until rank 0 has
        admitted this member."""
        _lifetime.members.add(self)
        try:
            self._agent.join()
        finally:
            self._tidy_if_left()

    def shutdown(self, timeout: float | None = None) -> None:
        """Leaves the group gracefully. The agent goes on serving until every live rank has called `shutdown`
        and no call is in flight anywhere.

        In an elastic group it accepts no new calls, and waits only for the calls that it has made or
        accepted. If that takes longer than `timeout`, it leaves and raises TimeoutError.
        """
        if self._handlers.run_on(threading.current_thread()):
            raise UsageError("a handler or callback cannot call shutdown, which would wait for it")
        try:
            self._agent.shutdown(timeout, self._orphan_timeout)
        finally:
            self._tidy_if_left()

    def close(self) -> None:
        """Leaves at once. Calls in flight fail, and neither peers nor running handlers are waited for."""
        self._agent.close()
        for gateway in self._gateways:
            gateway.close()
        self._handlers.stop()
        _lifetime.members.discard(self)

    def allocate(self, shape: int | Sequence[int], dtype: Any, device: Device = "cpu") -> Any:
        """Returns uninitialised memory that `give` and `share` can hand to a peer on this machine without a
        copy. The result is a tensor if `dtype` is PyTorch's, and otherwise an array."""
        return _memory.allocate(self._agent, shape, dtype, device)

    def keep(self, value: object, /) -> _native.Reference:
        """Keeps an object on this agent, and returns a reference to it that can be sent to peers."""
        return self._agent.keep(value)

    def local(self, reference: object, /) -> Any:
        """Returns the object behind a reference or an actor that this agent owns, without a copy. If the
        object does not exist yet, it waits for up to `call_timeout`."""
        return self._agent.local(require_reference(reference))

    def members(self) -> list[Member]:
        """Returns the members that are present, in rank order."""
        return [member(*each) for each in self._agent.members()]

    @overload
    def stats(self) -> AgentStats: ...
    @overload
    def stats(self, peer: Peer) -> PeerStats: ...
    def stats(self, peer: Peer | EllipsisType = ...) -> AgentStats | PeerStats:
        """Returns a snapshot of the agent's statistics, or of those for one peer."""
        if isinstance(peer, EllipsisType):
            return agent_stats(self._agent.all_stats())
        return peer_stats(self._agent.stats(peer))

    def span(self, name: str, activity: Activity = "computing") -> contextlib.AbstractContextManager[None]:
        """Records a `with` block in the trace, under this name. Without a trace it does nothing.

        Args:
            activity: What the time counts as in `tensorcall report`.
        """
        if not isinstance(name, str) or activity not in _ACTIVITIES:
            raise UsageError(
                f"a span takes a str and one of {_ACTIVITIES}, and not {name!r} and {activity!r}"
            )
        return _native.Span(self._agent, name.encode(errors="replace").decode(), _ACTIVITIES.index(activity))

    def __enter__(self: Agent) -> Agent:
        self.join()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.shutdown()
            return
        try:
            if isinstance(error, SystemExit):
                self._agent.flush_sends()
        finally:
            self.close()

    async def __aenter__(self: Agent) -> Agent:
        await self._off_the_loop(self.join)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self._off_the_loop(lambda: self.__exit__(kind, error, traceback))

    def __repr__(self) -> str:
        group = "an elastic group" if self._agent.is_elastic else self.world_size
        return f"<tensorcall.ProcessGroupAgent {self.name!r}, rank {self.rank} of {group}>"

    async def _off_the_loop(self, step: Callable[[], None]) -> None:
        """The loop may have handlers to run meanwhile. Cancelling closes the agent, which ends the step."""
        import asyncio

        from ._loop import in_own_thread

        try:
            await in_own_thread(step)
        except asyncio.CancelledError:
            self.close()
            raise

    def _leave(self) -> None:
        self.close()

    def _tidy_if_left(self) -> None:
        if self._agent.has_left:
            self.close()

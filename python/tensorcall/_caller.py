"""Making calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from types import EllipsisType
from typing import Any, ParamSpec, TypeVar, overload

from . import _native
from ._actors import Actor, reference_of
from ._errors import UsageError
from ._future import Future
from ._into import check_destination, lending, outline, receive_into
from ._options import Mode, Retry
from ._stream import Stream

# A rank, a name, a reference or an actor. To a type checker, an actor is an object of its own class.
Peer = object
P = ParamSpec("P")
T = TypeVar("T")


def require_reference(reference: object) -> _native.Reference:
    if isinstance(reference, Actor):
        return reference_of(reference)
    if not isinstance(reference, _native.Reference):
        raise UsageError(f"a reference comes from remote or keep, and {reference!r} is not one")
    return reference


class Caller:
    """The methods that make calls, which agents and clients share. `with_options` returns a `Caller` too. Any
    thread may use it.

    A peer is a rank, a name, a reference or an actor. If it is a reference, the function runs on the owner,
    with the value as its first argument. If it is an actor, the function must be one of that object's
    methods.
    """

    def __init__(self, agent: _native.Agent, options: _native.CallOptions, into: object = None) -> None:
        self._agent = agent
        self._options = options
        self._into = into

    def call(self, peer: Peer, function: str, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a function and waits for its result. Ctrl-C ends the wait, and the call goes on."""
        if self._into is None:
            return self._agent.call(self._options, peer, function, args, kwargs)
        into, options = outline(self._into), lending(self._options, self._into)
        return receive_into(into, self._agent.call(options, peer, function, args, kwargs, into))

    def call_async(self, peer: Peer, function: str, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Starts a call and returns its future, without blocking. The callee gets the values that the tensors
        have now, even if you change them afterwards."""
        if self._into is None:
            return Future(self._agent.call_async(self._options, peer, function, args, kwargs))
        into, options = outline(self._into), lending(self._options, self._into)
        reply: Future[Any] = Future(self._agent.call_async(options, peer, function, args, kwargs, into))
        return reply.then(partial(receive_into, into))

    def send(self, peer: Peer, function: str, /, *args: Any, **kwargs: Any) -> None:
        """Calls a function one-way, without a result. A failure is logged and counted, and not raised."""
        self._agent.send(self._options, peer, function, args, kwargs)

    def stream(self, peer: Peer, function: str, /, *args: Any, **kwargs: Any) -> Stream[Any]:
        """Calls a served generator and returns the stream of its items, without blocking. A timeout from
        `with_options` applies to the whole stream. Without one, `call_timeout` applies to each wait for an
        item."""
        into = outline(self._into)
        return Stream(self._agent.stream(self._options, peer, function, args, kwargs, into), into)

    def call_all(
        self, peers: Iterable[Peer], function: str, /, *args: Any, **kwargs: Any
    ) -> list[Future[Any]]:
        """Starts the same call on each of the peers, and returns their futures. The arguments are encoded
        once. Large ones leave this machine only once, and the peers relay them to each other."""
        if isinstance(peers, str) or not isinstance(peers, Iterable):
            raise UsageError(f"call_all takes a list of peers, and not {peers!r}")
        if self._into is not None:
            raise UsageError("call_all has several results, which cannot all be stored in one `into`")
        peers = list(peers)
        for peer in peers:
            self._agent.rank_of(peer)
        is_encoded = len(args) == 1 and not kwargs and isinstance(args[0], _native.Encoded)
        encoded = args[0] if is_encoded else self.encode(*args, **kwargs)
        return [Future(call) for call in self._agent.call_all(self._options, peers, function, (encoded,), {})]

    @overload
    def create(self, peer: Peer, cls: str, /, *args: Any, **kwargs: Any) -> Actor: ...
    @overload
    def create(self, peer: Peer, cls: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    def create(self, peer: Peer, cls: str | Callable[..., object], /, *args: Any, **kwargs: Any) -> Any:
        """Makes an object of a class that the peer serves, and returns an `Actor` for it. It never blocks,
        and if the constructor fails, so does every call. A type checker takes the result for an instance of
        the class.

        Args:
            cls: The class, of which only the name travels, or that name.
        """
        name = cls if isinstance(cls, str) else getattr(cls, "__name__", None)
        if name is None:
            raise UsageError(f"create takes a class or its name, and not {cls!r}")
        reference = self.remote(peer, name, *args, **kwargs)
        return Actor(Caller(self._agent, self._options), reference, cls if isinstance(cls, type) else None)

    def remote(self, peer: Peer, function: str, /, *args: Any, **kwargs: Any) -> _native.Reference:
        """Starts a call whose result stays on the peer, and returns a reference to that result without
        blocking. If the call fails, so does every use of the reference."""
        return self._agent.remote(self._options, peer, function, args, kwargs)

    def fetch(self, reference: object, /) -> Any:
        """Waits until the reference's value exists, and returns a copy. Raises PeerLostError if the owner has
        died."""
        return self.call(require_reference(reference), _native.FETCH)

    def fetch_async(self, reference: object, /) -> Future[Any]:
        """Starts a `fetch`, and returns its future."""
        return self.call_async(require_reference(reference), _native.FETCH)

    def encode(self, /, *args: Any, **kwargs: Any) -> _native.Encoded:
        """Encodes arguments once, with the values that their tensors have now. Pass the result as the only
        argument of any number of calls, or return it from a handler."""
        return self._agent.encode(self._options, args, kwargs)

    def barrier(self, *, ranks: Iterable[int | str] | None = None) -> None:
        """Waits until all of `ranks` have called it. By default those are all the ranks of a fixed group.

        The ranks must call the same collectives in the same order. A collective raises PeerLostError if one
        of them has left, TimeoutError after the timeout of a call, and UsageError if they call different
        ones.
        """
        self._agent.barrier(self._options, self._ranks(ranks))

    def broadcast(
        self, value: Any = None, /, root: int | str = 0, *, ranks: Iterable[int | str] | None = None
    ) -> Any:
        """A collective that returns the root's value on every rank. The other ranks' values are ignored."""
        into = outline(self._into)
        result = self._agent.broadcast(
            self._options, value, self._agent.rank_of(root), self._ranks(ranks), into
        )
        return receive_into(into, result)

    def all_gather(self, value: Any, /, *, ranks: Iterable[int | str] | None = None) -> list[Any]:
        """A collective that returns every rank's value, in rank order. The values may differ in size, and may
        be sparse."""
        into = outline(self._into)
        return list(
            receive_into(into, self._agent.all_gather(self._options, value, self._ranks(ranks), into))
        )

    def rank_of(self, peer: Peer) -> int:
        """Returns a peer's rank."""
        return self._agent.rank_of(peer)

    def name_of(self, peer: Peer) -> str:
        """Returns a peer's name."""
        return self._agent.name_of(peer)

    def with_options(
        self,
        *,
        timeout: float | EllipsisType | None = ...,
        mode: Mode | EllipsisType | None = ...,
        retry: Retry | EllipsisType | None = ...,
        into: object = ...,
    ) -> Caller:
        """Returns a caller that has the given options, and otherwise those of this one.

        Args:
            timeout: Seconds until each call's deadline, or None for no deadline.
            mode: How requests are written, or None for the mode that suits the arguments.
            retry: When a call is made again, or None for one attempt.
            into: A tensor or array, or lists, tuples and dicts of them, that each result is stored in.
                They get all of it or nothing. With `tc.borrow`, a reply may be read straight into them,
                which saves a copy, but a call that fails can then leave them half written.
        """
        options = self._options
        if timeout is not ...:
            options = options.with_timeout(timeout)
        if mode is not ...:
            options = options.with_mode(mode)
        if retry is not ...:
            if not isinstance(retry, Retry | None):
                raise UsageError(f"retry is {retry!r}, but must be a tc.Retry or None")
            options = options.with_retry(retry)
        if into is not ...:
            check_destination(outline(into))
        return Caller(self._agent, options, self._into if into is ... else into)

    def _ranks(self, peers: Iterable[int | str] | None) -> list[int]:
        ranks = [] if peers is None else [self._agent.rank_of(peer) for peer in peers]
        if peers is not None and not ranks:
            raise UsageError("ranks is empty, but a collective must have the rank that makes it")
        return ranks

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
from ._into import check_destination, outline, receive_into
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
    """Makes calls with one set of options. Any thread may use it.

    A peer is a rank, a name, a reference or an actor. Through a reference, the function runs on the owner,
    with the value as its first argument. Through an actor, it must be one of that object's methods.
    """

    def __init__(self, agent: _native.Agent, options: _native.CallOptions, into: object = None) -> None:
        self._agent = agent
        self._options = options
        self._into = into

    def call(self, peer: Peer, function: str, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a function and waits for its result. Ctrl-C ends the wait, and the call goes on."""
        if self._into is None:
            return self._agent.call(self._options, peer, function, args, kwargs)
        into = outline(self._into)
        return receive_into(into, self._agent.call(self._options, peer, function, args, kwargs, into))

    def call_async(self, peer: Peer, function: str, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Starts a call and never blocks. It sends what the arguments' tensors hold now."""
        if self._into is None:
            return Future(self._agent.call_async(self._options, peer, function, args, kwargs))
        into = outline(self._into)
        reply: Future[Any] = Future(self._agent.call_async(self._options, peer, function, args, kwargs, into))
        return reply.then(partial(receive_into, into))

    def send(self, peer: Peer, function: str, /, *args: Any, **kwargs: Any) -> None:
        """Calls a function and wants no result. A failure is logged and counted, not raised."""
        self._agent.send(self._options, peer, function, args, kwargs)

    def stream(self, peer: Peer, function: str, /, *args: Any, **kwargs: Any) -> Stream[Any]:
        """Starts a call of a generator, and never blocks. A timeout from `with_options` is for the whole
        stream. Without one, `call_timeout` is for each wait for an item."""
        into = outline(self._into)
        return Stream(self._agent.stream(self._options, peer, function, args, kwargs, into), into)

    def call_all(
        self, peers: Iterable[Peer], function: str, /, *args: Any, **kwargs: Any
    ) -> list[Future[Any]]:
        """`call_async` for each of the peers, with the arguments encoded once. Large ones leave this machine
        once, and the peers relay them to each other."""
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
        """Starts a call whose result stays on the peer, and never blocks. If the call fails, so does every
        use of the reference."""
        return self._agent.remote(self._options, peer, function, args, kwargs)

    def fetch(self, reference: object, /) -> Any:
        """A copy of the value, once it exists. Raises PeerLostError if the owner has died."""
        return self.call(require_reference(reference), _native.FETCH)

    def fetch_async(self, reference: object, /) -> Future[Any]:
        return self.call_async(require_reference(reference), _native.FETCH)

    def encode(self, /, *args: Any, **kwargs: Any) -> _native.Encoded:
        """Encodes arguments once. Pass the result as the only argument of any number of calls, or return it
        from a handler. It holds what the tensors hold now."""
        return self._agent.encode(self._options, args, kwargs)

    def barrier(self, *, ranks: Iterable[int | str] | None = None) -> None:
        """Waits for all of `ranks`, which by default are the whole of a fixed group.

        Each of them must make the same collectives in the same order. These raise PeerLostError if one has
        left, TimeoutError after a call's timeout, and UsageError if the ranks make different ones.
        """
        self._agent.barrier(self._options, self._ranks(ranks))

    def broadcast(
        self, value: Any = None, /, root: int | str = 0, *, ranks: Iterable[int | str] | None = None
    ) -> Any:
        """A collective that returns the root's value, and ignores the others'."""
        into = outline(self._into)
        result = self._agent.broadcast(
            self._options, value, self._agent.rank_of(root), self._ranks(ranks), into
        )
        return receive_into(into, result)

    def all_gather(self, value: Any, /, *, ranks: Iterable[int | str] | None = None) -> list[Any]:
        """A collective that returns each one's value, in rank order. They may differ in size, and be
        sparse."""
        into = outline(self._into)
        return list(
            receive_into(into, self._agent.all_gather(self._options, value, self._ranks(ranks), into))
        )

    def rank_of(self, peer: Peer) -> int:
        return self._agent.rank_of(peer)

    def name_of(self, peer: Peer) -> str:
        return self._agent.name_of(peer)

    def with_options(
        self,
        *,
        timeout: float | EllipsisType | None = ...,
        mode: Mode | EllipsisType | None = ...,
        retry: Retry | EllipsisType | None = ...,
        into: object = ...,
    ) -> Caller:
        """A caller like this one, with the given options replaced.

        Args:
            timeout: Seconds until each call's deadline, or None for no deadline.
            mode: How requests are written, or None for the mode that suits the arguments.
            retry: When a call is made again, or None for one attempt.
            into: A tensor or array, or lists, tuples and dicts of them, that each result is stored in.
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
            check_destination(into)
        return Caller(self._agent, options, self._into if into is ... else into)

    def _ranks(self, peers: Iterable[int | str] | None) -> list[int]:
        ranks = [] if peers is None else [self._agent.rank_of(peer) for peer in peers]
        if peers is not None and not ranks:
            raise UsageError("ranks is empty, but a collective must have the rank that makes it")
        return ranks

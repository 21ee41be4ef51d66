"""Many simulated clients on few workers, each of which loads only the data that it needs."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from .. import _native
from .._agent import ProcessGroupAgent
from .._errors import UsageError
from . import _arguments as checked
from ._models import assemble, on_host, take_apart
from ._shard_size import trim_and_measure

Shard = TypeVar("Shard")


def sample_clients(clients: int | Iterable[int], count: int, *, seed: int = 0, round: int) -> list[int]:
    """Draws `count` clients, or all if there are no more, and returns them in rising order. The same
    arguments give the same result on every machine and in every release.

    Args:
        clients: The number of clients, or the ids of those that are available, in any order.
    """
    draw = (
        checked.integer(count, "count"),
        checked.integer(seed, "seed", least=0, end=2**64),
        checked.integer(round, "round", least=0, end=2**64),
    )
    if isinstance(clients, Iterable):
        return _native.sample_among(_ids(clients), *draw)
    return _native.sample_below(checked.integer(clients, "clients"), *draw)


def assign_clients(
    sizes: Mapping[int, float], workers: Iterable[int] | Mapping[int, Iterable[int]]
) -> dict[int, list[int]]:
    """Spreads clients over workers so that their sizes balance. Returns each worker's clients.

    Args:
        sizes: The size of each client, in any unit.
        workers: The workers' ranks, or a dict from each rank to the clients that it holds. A client goes to
            a worker that holds it, unless that would take the worker a tenth past an even share.
    """
    if not isinstance(sizes, Mapping):
        raise UsageError(f"sizes is a {type(sizes).__name__}, but must be a dict from clients to their sizes")
    held = workers if isinstance(workers, Mapping) else dict.fromkeys(workers, ())
    return _native.assign_clients(
        dict(zip(_ids(sizes), (checked.number(size, "a size") for size in sizes.values()), strict=True)),
        {checked.rank(worker, "a worker"): _ids(clients) for worker, clients in held.items()},
    )


class ShardCache(Generic[Shard]):
    """A cache of clients' data. It loads the shards of the assigned clients ahead of use, on its own thread,
    and keeps as many as fit in its budget. Any thread may use it."""

    def __init__(
        self, load: Callable[[int], Shard], budget: int, *, size_of: Callable[[int], int] | None = None
    ) -> None:
        """
        Args:
            load: Returns a client's shard, which may be any object.
            budget: The most bytes of shards to hold. A shard counts with all the tensors, arrays and objects
                in it.
            size_of: The bytes of a client's shard, for which room is made before it is loaded. Without this,
                room is made for the largest so far.
        """
        if not callable(load):
            raise UsageError(f"load is {load!r}, but must be a function of a client")
        self._load = load
        self._size_of = size_of
        # Weakly, since the garbage collector cannot see through the extension.
        owner = weakref.proxy(self)
        self._cache = _native.ShardCache(
            lambda client: owner._load_and_measure(client), checked.integer(budget, "budget", least=0)
        )

    @property
    def held(self) -> list[int]:
        """The clients whose shards are in the cache."""
        return self._cache.held()

    @property
    def bytes(self) -> int:
        """The size of the shards in the cache."""
        return self._cache.bytes()

    def assign(self, clients: Iterable[int]) -> None:
        """Sets the clients that `get` may be asked for. List them in the order in which you will ask."""
        ids = _ids(clients)
        self._cache.assign(ids, [self._declared(client) for client in ids] if self._size_of else [])

    def get(self, client: int, *, timeout: float | None = None) -> Shard:
        """Waits for the shard, which counts as in use until the next `get`. Raises what the loader raised."""
        shard: Shard = self._cache.get(
            checked.integer(client, "a client"), checked.optional_number(timeout, "timeout")
        )
        return shard

    def each(self, clients: Iterable[int]) -> Iterator[tuple[int, Shard]]:
        """Assigns the clients, and then yields each with its shard."""
        ids = _ids(clients)
        self.assign(ids)
        return ((client, self.get(client)) for client in ids)

    def _declared(self, client: int) -> int:
        return checked.integer(self._size_of(client), "a shard's size", least=0) if self._size_of else 0

    def _load_and_measure(self, client: int) -> tuple[Shard, int]:
        shard = self._load(client)
        return shard, max(trim_and_measure(shard), self._declared(client))


def share_dataset(
    agent: ProcessGroupAgent,
    load: Callable[[], Any],
    *,
    ranks: Iterable[int] = (),
    timeout: float | None = 600.0,
) -> Any:
    """Loads a data set once on each machine, and shares it among the ranks there. It is a collective of
    `ranks`, which by default are the whole group.

    The lowest rank on each machine calls `load`, which returns a tensor or an array, or a dict or list of
    them. All ranks there map one copy of it. If a rank writes to it, the others do not see the change.
    """
    named, metadata = _native.share_dataset(
        agent._agent,
        lambda: on_host(take_apart(load())),
        checked.ranks(ranks, "ranks"),
        checked.optional_number(timeout, "timeout"),
    )
    return assemble((named, metadata))


def _ids(clients: Iterable[int]) -> list[int]:
    return [checked.integer(client, "a client") for client in clients]

"""Keeps peers' copies of a model up to date, and averages their updates in rounds."""

import contextlib
import itertools
import math
import threading
import weakref
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, Literal

from .. import _native
from .._agent import ProcessGroupAgent
from .._errors import UsageError
from .._into import check_destination, receive_into
from . import _arguments as checked
from ._live import watching_for_writes
from ._models import INTEGER_RULES, assemble, on_host, state_of, take_apart
from ._receiving import Prefetched, WeightStream, say_torn
from ._regions import ChooseSlice, region_chooser
from ._weights import Destination, Owner, buckets_to_publish, to_publish

Timeout = float | EllipsisType | None


@dataclass(frozen=True)
class RoundResult:
    """The outcome of a round, as `ModelSync.collect` returns it."""

    model: Any
    """The weighted mean of the updates."""
    updates: int
    """The number of updates in the mean."""
    weight: float
    """The sum of their weights."""
    missing: list[int]
    """A rank for each update that was expected and did not come."""


class ModelSync:
    """A model that one rank publishes, and others pull and push. Only what has changed travels. Any thread
    may use it.

    A model is a module, or a dict or list of tensors or arrays, on any device. In a dict, a DTensor or a
    `Slice` is this rank's part of a larger tensor.
    """

    def __init__(
        self,
        agent: ProcessGroupAgent,
        name: str = "model",
        *,
        server: int | Iterable[int] = 0,
        compress: bool = False,
        lossy: Literal["bfloat16", "int8", "top_k"] | None = None,
        top_k: float = 0.05,
        integers: Literal["max", "mean"] = "max",
    ) -> None:
        """Make it on the server and on each peer, before or after `join`. Each rank's options apply to what
        it sends.

        Args:
            server: The rank that publishes, or the ranks that each publish their part of the model.
            compress: Sends what has changed all over as a compressed difference, with no loss, however fast
                the link is.
            lossy: How an update's difference from the model is rounded.
            top_k: The share of each tensor's elements that "top_k" sends. The rest is added to the next
                update.
            integers: What averaging makes of integer and bool tensors.
        """
        if not (servers := sorted(checked.ranks(server, "server"))):
            raise UsageError("server is empty, but some rank must publish")
        self._agent = agent
        self._has_several_servers = len(servers) > 1
        self._sync = _native.ModelSync(
            agent._agent,
            name,
            servers,
            bool(compress),
            checked.choice(lossy, "lossy", (None, "bfloat16", "int8", "top_k")),
            checked.number(top_k, "top_k"),
            checked.choice(integers, "integers", INTEGER_RULES),
        )
        self._latest = 0
        self._has_missed_a_round = False
        # A straggler's handler may still be training when the next round's pulls. A handler's thread goes on
        # to other calls, so each version is kept with the count of those.
        self._pulled_here: ContextVar[tuple[int, int, Owner]] = ContextVar(name, default=(-1, 0, None))
        self._last_written: Owner = None
        self._seeding_blocks = 0
        self._seeding_lock = threading.Lock()

    @property
    def version(self) -> int:
        """The number of the version that this handler call, task or thread pulled last. If it has pulled
        none, or another has since written to the same model, this is the last version that any of them
        pulled. It is 0 before the first pull, and while the model holds parts of two versions."""
        owner = self._pulled_here.get()[2]
        if owner is not None and self._last_written is not None and owner() is self._last_written():
            return self._latest
        return self._latest and (self._own_version() or self._latest)

    def publish(self, model: Any, *, version: int | None = None) -> int:
        """Publishes a new version from a server, and returns its number. It copies what has changed, and
        never waits for a receiver. It also opens a round of updates, in place of any open one.

        Args:
            model: It may also be an iterator of names and tensors. Each is copied before the next is taken.
            version: Its number, such as the training step, instead of the next. Several servers need it.
        """
        number = _number_to_publish(version)
        if _is_pairs(model):
            buckets = buckets_to_publish(model, may_be_empty=self._has_several_servers)
            return self._sync.publish_buckets(buckets, number)
        return self._sync.publish(to_publish(state_of(model)), number)

    @contextlib.contextmanager
    def publish_live(self, model: Any, *, version: int | None = None, keep: bool = True) -> Iterator[int]:
        """Publishes a version for a `with` block, in which the model must stay unchanged, and gives its
        number. Meanwhile a `pull(into=)` on this machine copies straight from the model's tensors, so those
        on a GPU do not pass through the host. Any other pull makes this rank copy them, as `publish` does.

        The end of the block never waits for a receiver. One that has not finished gets the rest from a copy.

        Args:
            version: As for `publish`.
            keep: Copies the version as the block ends, for later pulls. Otherwise those wait for the next.
        """
        if _is_pairs(model):
            raise UsageError("publish_live needs all tensors at once, so give it a module or a dict")
        state = state_of(model)
        weights = to_publish(state)
        with watching_for_writes(state) as is_unchanged:
            arguments = weights, _number_to_publish(version), bool(keep), is_unchanged
            begun: list[int] = []
            try:
                # Python raises a pending KeyboardInterrupt as a call returns, before any assignment. Here
                # the number is stored within the call. If it fails, a live version is another block's.
                begun.extend(itertools.starmap(self._sync.begin_live, [arguments]))
                yield begun[0]
            finally:
                if begun:
                    self._sync.end_live()

    def collect(
        self,
        peers: Iterable[int | str] | Mapping[int, Any],
        *,
        timeout: float | None = 60.0,
        minimum: int = 1,
    ) -> RoundResult:
        """Closes the round on the server, and returns the mean of its updates.

        It waits until each peer has pushed as often as it is listed or has left the group, or until
        `timeout`. Given the result of `assign_clients`, it expects a push for each client. With fewer than
        `minimum` updates it raises TimeoutError or PeerLostError, and leaves the round open.
        """
        if isinstance(peers, Mapping):
            peers = [worker for worker, clients in peers.items() for _ in clients]
        ranks = [self._agent.rank_of(each) if isinstance(each, str) else each for each in peers]
        parts, updates, weight, missing = self._sync.collect(
            checked.ranks(ranks, "peers"),
            checked.optional_number(timeout, "timeout"),
            checked.rank(minimum, "minimum"),
        )
        return RoundResult(assemble(parts), updates, weight, missing)

    def pull(
        self, *, into: Any = None, newer: bool = False, timeout: Timeout = ..., strict: bool = True
    ) -> Any:
        """Returns a copy of the latest version, and waits if none has been published yet. If it fails, `into`
        still holds the old version, unless the error says that it needs another pull.

        Args:
            into: A model to write it to instead, which nothing else may use meanwhile.
            newer: Waits for a version later than `version`.
            timeout: Seconds for that wait, and for each silence in the transfer. By default, the agent's.
            strict: Whether `into` must have all of the published tensors, and no others.
        """
        options = self._pull_options(newer, timeout, strict)
        state = state_of(into)
        destination = Destination(state)
        if (weights := destination.weights) is not None:
            self._write(destination, lambda: self._sync.pull_into(weights, options))
            return state
        if destination.has_slices or (not strict and into is not None):
            raise _not_in_place("a pull of slices" if strict else "strict=False")
        check_destination(state)
        number, parts = self._sync.pull(options)
        model = receive_into(state, assemble(parts))
        self._note_pull(number)
        return model

    def prefetch(
        self, into: Any, *, newer: bool = False, timeout: Timeout = ..., strict: bool = True
    ) -> Prefetched:
        """Fetches the changes that bring a model up to the latest version, without applying them. It only
        reads the model, which may go on serving. The arguments are those of `pull`."""

        def in_place() -> tuple[Destination, _native.Weights]:
            destination = Destination(state_of(into))
            if destination.weights is None:
                raise _not_in_place("a prefetch")
            return destination, destination.weights

        def apply() -> int:
            destination, weights = in_place()
            return self._write(destination, lambda: self._sync.apply(fetched, weights))

        fetched = self._sync.prefetch(in_place()[1], self._pull_options(newer, timeout, strict))
        return Prefetched(fetched, apply)

    def stream(
        self,
        *,
        newer: bool = False,
        timeout: Timeout = ...,
        keep: bool = False,
        slices: ChooseSlice | None = None,
    ) -> WeightStream:
        """Returns the latest version as an iterator of names and new tensors in host memory, for an engine
        that loads weights in its own way.

        Args:
            keep: Keeps a copy of the version in host memory, so that only changes travel the next time.
            slices: Gets each tensor's name and full shape, and returns the part to fetch as an index of
                slices, such as `numpy.s_[:, 512:1024]`. None means all of it, and False leaves it out.
        """
        options = self._pull_options(newer, timeout)
        buckets = self._sync.pull_buckets(options, bool(keep), region_chooser(slices))
        # All streams are taken to feed one engine.
        return WeightStream(buckets, lambda number: self._note_pull(number, weakref.ref(self)))

    @contextlib.contextmanager
    def seeding(self) -> Iterator[None]:
        """A `with` block in which a newcomer may catch up from this worker's GPU. Other threads then read the
        model that was last pulled into within the block, so its memory must stay mapped, and no CUDA graph
        may be captured. A model in host memory serves newcomers without this."""
        self._count_seeding_blocks(1)
        try:
            yield
        finally:
            self._count_seeding_blocks(-1)

    def push(self, model: Any, weight: float = 1.0, *, version: int | None = None) -> bool:
        """Sends a trained model to the server, to be averaged with `weight`. Returns False if its round is
        over. `version` is the one that training started from, by default the one that this handler call, task
        or thread has pulled."""
        if version is None and self._has_missed_a_round and not self._own_version():
            raise UsageError(
                "this update may be for a round that has ended, since this rank has missed one, and this "
                "thread or handler call has pulled nothing. Note sync.version after the pull, and give it to "
                "push as version"
            )
        pulled = self._own_version() or self._latest
        number = pulled if version is None else checked.integer(version, "version", least=0)
        return self._sync.push(number, on_host(take_apart(model)), checked.number(weight, "weight"))

    def _count_seeding_blocks(self, change: int) -> None:
        """The blocks of several threads or tasks may end in any order."""
        with self._seeding_lock:
            self._seeding_blocks += change
            self._sync.seed_from_devices(self._seeding_blocks > 0)

    def _pull_options(self, newer: bool, timeout: Timeout, strict: bool = True) -> _native.PullOptions:
        seconds = (
            None if timeout is ... else math.inf if timeout is None else checked.number(timeout, "timeout")
        )
        if seconds is not None and not seconds > 0:
            raise UsageError(f"timeout is {timeout!r}, but must be positive, or None for no deadline")
        return _native.PullOptions(self.version if newer else 0, seconds, bool(strict))

    def _write(self, destination: Destination, write: Callable[[], int]) -> int:
        try:
            number = write()
        except BaseException as error:
            if self._sync.is_torn():
                destination.note_writes()
                self._note_pull(0, destination.owner())
                say_torn(error)
            raise
        destination.note_writes()
        self._note_pull(number, destination.owner())
        return number

    def _note_pull(self, number: int, owner: Owner = None) -> None:
        self._has_missed_a_round |= self._sync.has_missed_a_round() and self._latest not in (0, number)
        self._latest = number
        self._pulled_here.set((_native.calls_on_this_thread(), number, owner))
        self._last_written = owner

    def _own_version(self) -> int:
        call, number, _ = self._pulled_here.get()
        return number if call == _native.calls_on_this_thread() else 0


def _number_to_publish(version: int | None) -> int:
    return 0 if version is None else checked.integer(version, "version", least=1)


def _is_pairs(model: Any) -> bool:
    is_list_of_pairs = isinstance(model, list | tuple) and bool(model) and isinstance(model[0], tuple)
    return is_list_of_pairs or isinstance(model, Iterator | ItemsView)


def _not_in_place(what: str) -> UsageError:
    return UsageError(
        f"{what} needs a module, or a flat dict or list of tensors or arrays that share no memory "
        "unless they are tied"
    )

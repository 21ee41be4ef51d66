"""Keeps peers' copies of a model up to date, and averages their updates in rounds."""

from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal

from .. import _native
from .._agent import ProcessGroupAgent
from .._errors import UsageError
from .._into import check_destination, receive_into
from . import _arguments as checked
from ._models import INTEGER_RULES, assemble, on_host, state_of, take_apart


@dataclass(frozen=True)
class RoundResult:
    model: Any
    """The weighted mean of the updates."""
    updates: int
    weight: float
    missing: list[int]
    """A rank for each update that was expected and did not come."""


class ModelSync:
    """A model that one rank publishes, and others pull and push. Only what has changed travels. Any thread
    may use it.

    A model is a module, or a dict or list of tensors or arrays.
    """

    def __init__(
        self,
        agent: ProcessGroupAgent,
        name: str = "model",
        *,
        server: int = 0,
        compress: bool = False,
        lossy: Literal["bfloat16", "int8", "top_k"] | None = None,
        top_k: float = 0.05,
        integers: Literal["max", "mean"] = "max",
    ) -> None:
        """Make it on the server and on each peer, before or after `join`. Each rank's options apply to what
        it sends.

        Args:
            server: The rank that publishes.
            compress: Sends a changed tensor as a compressed difference, with no loss, where that is smaller.
            lossy: How an update's difference from the model is rounded.
            top_k: The share of each tensor's elements that "top_k" sends. The rest is added to the next
                update.
            integers: What averaging makes of integer and bool tensors.
        """
        self._agent = agent
        self._sync = _native.ModelSync(
            agent._agent,
            name,
            checked.rank(server, "server"),
            bool(compress),
            checked.choice(lossy, "lossy", (None, "bfloat16", "int8", "top_k")),
            checked.number(top_k, "top_k"),
            checked.choice(integers, "integers", INTEGER_RULES),
        )
        self._names: list[str] = []
        self._latest = 0
        self._has_missed_a_round = False
        # A straggler's handler may still be training when the next round's pulls. A handler's thread goes on
        # to other calls, so each version is kept with the count of those.
        self._pulled_here: ContextVar[tuple[int, int]] = ContextVar(name, default=(-1, 0))

    @property
    def version(self) -> int:
        """The number of the version that this handler call, task or thread has pulled last or, if it has
        pulled none, that any has. 0 before the first."""
        return self._own_version() or self._latest

    def publish(self, model: Any) -> int:
        """On the server: copies what has changed, and opens a round in place of any that is open. Returns the
        version's number."""
        return self._sync.publish(on_host(take_apart(model)))

    def collect(
        self,
        peers: Iterable[int | str] | Mapping[int, Any],
        *,
        timeout: float | None = 60.0,
        minimum: int = 1,
    ) -> RoundResult:
        """On the server: closes the round once each peer has pushed as often as it is listed or has left the
        group, or after `timeout`. With the result of `assign_clients`, it expects a push for each client.

        With fewer than `minimum` updates it raises TimeoutError or PeerLostError, and leaves the round open.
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

    def pull(self, *, into: Any = None, newer: bool = False) -> Any:
        """Returns a copy of the latest version. It waits for the first, for the agent's timeout.

        Args:
            into: A model of the same form, on any device, to store it in.
            newer: Waits for a version later than `version`.
        """
        destination = state_of(into)
        check_destination(destination)
        number, parts, has_missed = self._sync.pull(self.version if newer else 0)
        self._names = [name for name, _ in parts[0]]
        model = assemble(parts) if into is None else receive_into(destination, assemble(parts))
        self._has_missed_a_round |= has_missed and self._latest not in (0, number)
        self._latest = number
        self._pulled_here.set((_native.calls_on_this_thread(), number))
        return model

    def push(self, model: Any, weight: float = 1.0, *, version: int | None = None) -> bool:
        """Sends what has become of a version, by default `self.version`, to be averaged with `weight`.
        Returns False if its round is over."""
        if version is None and self._has_missed_a_round and not self._own_version():
            raise UsageError(
                "this update may be for a round that has ended, since this rank has missed one, and this "
                "thread or handler call has pulled nothing. Note sync.version after the pull, and give it to "
                "push as version"
            )
        number = self.version if version is None else checked.integer(version, "version", least=0)
        return self._sync.push(
            number, on_host(take_apart(model, self._names)), checked.number(weight, "weight")
        )

    def _own_version(self) -> int:
        call, number = self._pulled_here.get()
        return number if call == _native.calls_on_this_thread() else 0

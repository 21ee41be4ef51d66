"""What the plug-ins for other libraries' weight sync share: a group of their own, inside the host's job."""

import concurrent.futures
import contextlib
import os
import secrets
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ._agent import ProcessGroupAgent
from ._errors import CancelledError, TimeoutError, UsageError
from ._future import Future
from .training import ModelSync, WeightStream

BACKEND = "tensorcall"
# It has to cover the gathering and loading of a large model.
DEFAULT_TIMEOUT = 600.0
ANY_RANK = -1


def make_agent(rank: int, timeout: float, **options: Any) -> ProcessGroupAgent:
    """A member of an elastic group. The variables that describe the host's own group do not apply to it."""
    apart = {"master_port": 29500, "rendezvous_port": 0, "rendezvous_file": "", "job_id": "weight-sync"}
    return ProcessGroupAgent(
        rank=rank, elastic=True, join_timeout=timeout, call_timeout=timeout, **{**apart, **options}
    )


def _new_token() -> str | None:
    return None if os.environ.get("TENSORCALL_TOKEN", "").strip() else secrets.token_hex(32)


@dataclass
class Invitation:
    """All that a process needs to join a group, for the host to pass on. It is the group's store, and so
    holds rank 0's address once that has joined. It has a new token, unless the user has set one."""

    address: str | None = None
    token: str | None = field(default_factory=_new_token, repr=False)

    def agent(self, rank: int, timeout: float, **options: Any) -> ProcessGroupAgent:
        return make_agent(rank, timeout, **{"store": self, "token": self.token, **options})

    def set(self, key: str, value: str, /) -> None:
        self.address = value

    def get(self, key: str, /) -> str | None:
        return self.address


class Arrivals:
    """The ranks that have joined, whether or not they are still there."""

    def __init__(self, agent: ProcessGroupAgent) -> None:
        self._ranks: set[int] = set()
        self._changed = threading.Condition()
        agent.watch_members(lambda change: self._add(change.member.rank))

    def __contains__(self, rank: int) -> bool:
        return rank in self._ranks

    def wait_for(self, rank: int, title: str, deadline: float) -> None:
        with self._changed:
            if not self._changed.wait_for(lambda: rank in self, deadline - time.monotonic()):
                raise TimeoutError(f"{title} has not joined the weight sync in time")

    def _add(self, rank: int) -> None:
        with self._changed:
            self._ranks.add(rank)
            self._changed.notify_all()


class Stage:
    """A step that a rank takes once for each version. Others wait for it, and learn why if it fails."""

    def __init__(self, agent: ProcessGroupAgent, name: str) -> None:
        self._agent = agent
        self._name = name
        self._lock = threading.Lock()
        self._version: float = 0
        self._failure: BaseException | None = None
        self._waiting: list[tuple[int, concurrent.futures.Future[None]]] = []
        agent.serve(self._on_wait, name=name)

    def passed_by(self, rank: int, version: int) -> Future[None]:
        return self._agent.call_async(rank, self._name, version)

    @contextlib.contextmanager
    def passing(self, version: int) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            text = f"version {version} of the weights was not {self._name}: {type(error).__name__}: {error}"
            self._settle(version, RuntimeError(text))
            raise
        self._settle(version, None)

    def close(self) -> None:
        self._settle(float("inf"), CancelledError("this rank has left the weight sync"))

    def _on_wait(self, version: int) -> concurrent.futures.Future[None]:
        reply: concurrent.futures.Future[None] = concurrent.futures.Future()
        reply.set_running_or_notify_cancel()
        with self._lock:
            self._waiting.append((version, reply))
            self._answer()
        return reply

    def _settle(self, version: float, failure: BaseException | None) -> None:
        with self._lock:
            self._version, self._failure = version, failure
            self._answer()

    def _answer(self) -> None:
        due = [each for each in self._waiting if each[0] <= self._version]
        self._waiting = [each for each in self._waiting if each[0] > self._version]
        for version, reply in due:
            if self._failure:
                reply.set_exception(self._failure)
            elif version < self._version:
                reply.set_exception(RuntimeError(f"version {self._version} has replaced version {version}"))
            else:
                reply.set_result(None)


@contextlib.contextmanager
def taken_in_full(weights: Iterable[Any]) -> Iterator[Iterator[Any]]:
    """Takes what the block leaves, also if it fails, since each item may be a collective."""
    items = iter(weights)
    try:
        yield items
    except Exception:
        deque(items, maxlen=0)
        raise
    deque(items, maxlen=0)


def stream_of(sync: ModelSync, version: int, keep_copy: bool) -> WeightStream:
    stream = sync.stream(keep=keep_copy)
    if stream.version != version:
        raise UsageError(
            f"this update is for version {version}, but the trainer has version {stream.version}"
        )
    return stream

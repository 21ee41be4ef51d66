"""An all-gather of any objects among workers, through the one whose name comes first. No handler waits, so it
works while the user's functions hold every thread."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any

from ..._errors import Error, PeerLostError, TimeoutError, UsageError
from ..._members import MemberChange
from .._packing import Packet, pack, unpack
from .._worker import Worker


class Gathering:
    """Made before the worker joins. Any thread may use it."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._changed = threading.Condition()
        self._rounds: Counter[str] = Counter()
        # By round, each worker's object so far, and why the leader has given up.
        self._packets: defaultdict[str, dict[str, Packet]] = defaultdict(dict)
        self._failures: dict[str, str] = {}
        self._gone: set[str] = set()
        self._is_closed = False
        worker.offer(self.gather_packets)
        worker.watch_members(self._on_change)

    def all_gather(self, value: object, names: Collection[str], timeout: float | None) -> dict[str, Any]:
        own, leader = self._worker.name, min(names)
        if own not in names:
            raise UsageError(f"{own} cannot take part in a gathering of {', '.join(sorted(names))}")
        packets = {own: pack((value,), None)}
        key = self._next_round(names)
        try:
            if own == leader:
                self.gather_packets(key, packets, None)
                packets = self._lead(key, names, timeout)
            else:
                self._worker.with_options(timeout=timeout).call(leader, "gather_packets", key, packets, None)
                packets = self._wait(key, {leader}, timeout)
        finally:
            with self._changed:
                self._packets.pop(key, None)
        return {name: value if name == own else unpack(packet)[0] for name, packet in packets.items()}

    def gather_packets(self, key: str, packets: dict[str, Packet], failure: str | None) -> None:
        with self._changed:
            self._packets[key].update(packets)
            if failure:
                self._failures[key] = failure
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _next_round(self, names: Collection[str]) -> str:
        group = " ".join(sorted(names))
        with self._changed:
            self._rounds[group] += 1
            return f"{group} {self._rounds[group]}"

    def _lead(self, key: str, names: Collection[str], timeout: float | None) -> dict[str, Packet]:
        followers = set(names) - {self._worker.name}
        try:
            packets = self._wait(key, followers, timeout)
        except (PeerLostError, TimeoutError) as error:
            self._tell(followers, key, {}, str(error))
            raise
        self._tell(followers, key, packets, None)
        return packets

    def _tell(self, followers: set[str], *news: object) -> None:
        """It waits, since a follower takes the leader's leaving for a failure."""
        present = followers & {member.name for member in self._worker.members()}
        for told in [self._worker.caller.call_async(name, "gather_packets", *news) for name in present]:
            # One that has left since needs no answer.
            if (error := told.exception()) and not isinstance(error, PeerLostError):
                raise error

    def _wait(self, key: str, senders: set[str], timeout: float | None) -> dict[str, Packet]:
        deadline = None if timeout is None else time.monotonic() + timeout
        with self._changed:
            while missing := senders - self._packets[key].keys():
                if failure := self._failures.pop(key, None):
                    raise Error(failure)
                if self._is_closed:
                    raise UsageError("this worker has shut down during an all-gather or a barrier")
                if lost := missing & self._gone:
                    raise PeerLostError(f"{', '.join(sorted(lost))} left before an all-gather or a barrier")
                if not self._changed.wait(deadline and deadline - time.monotonic()):
                    raise TimeoutError(
                        f"an all-gather or a barrier timed out after {timeout:g} s, without "
                        f"{', '.join(sorted(missing))}"
                    )
            return dict(self._packets[key])

    def _on_change(self, change: MemberChange) -> None:
        with self._changed:
            (self._gone.discard if change.kind == "joined" else self._gone.add)(change.member.name)
            self._changed.notify_all()

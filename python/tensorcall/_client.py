"""Calls into a running group from outside it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import TracebackType

from . import _lifetime, _log, _native
from ._caller import Caller
from ._classes import Classes
from ._devices import Device
from ._members import Member, member
from ._options import Limits, TensorKind, native_options


class Client(Caller):
    """Calls the members of a running group from outside it. `connect` returns one. It has no rank, serves
    nothing, and does not delay the group's shutdown. Any thread may use it.

    As a context manager, plain or async, it closes on exit.
    """

    def members(self) -> list[Member]:
        """Returns the members that are present, in rank order."""
        return [member(*each) for each in self._agent.members()]

    def close(self) -> None:
        """Delivers the one-way calls that `send` has accepted, and disconnects. Other calls in flight fail,
        and the client's actors are freed."""
        try:
            self._agent.flush_sends()
        finally:
            self._leave()

    def __enter__(self) -> Client:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close() if error is None else self._leave()

    async def __aenter__(self) -> Client:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        from ._loop import in_own_thread

        await in_own_thread(lambda: self.__exit__(kind, error, traceback))

    def _leave(self) -> None:
        self._agent.close()
        _lifetime.members.discard(self)


def connect(
    address: str | os.PathLike[str],
    /,
    *,
    token: str | None = None,
    group: str | None = None,
    job_id: str | None = None,
    timeout: float | None = 10.0,
    call_timeout: float | None = 60.0,
    tls: bool | None = None,
    transports: Sequence[str] | None = None,
    observer_port: int | None = None,
    limits: Limits | None = None,
    receive_cuda_on: Device | None = None,
    allow: Iterable[object] = (),
    allow_pickle: bool = False,
    tensors: TensorKind | None = None,
) -> Client:
    """Connects to a running group as a client. It ignores the variables that launchers set. Keywords mean
    what they do for `ProcessGroupAgent`.

    Args:
        address: The group's "MASTER_ADDR:MASTER_PORT", or the path of its rendezvous file.
        token: By default TENSORCALL_TOKEN, or else the user's token file.
        job_id: Chooses among jobs that share a MASTER_PORT.
        timeout: Seconds for which to look for the group, which may still be starting.
    """
    given = {
        "token": token,
        "group": group,
        "job_id": job_id,
        "tls": tls,
        "transports": transports,
        "observer_port": observer_port,
        "receive_cuda_on": receive_cuda_on,
    }
    place = _native.Options.for_client(
        str(Path(address).absolute()) if isinstance(address, os.PathLike) else address
    )
    options = native_options(place, given, limits, {"join_timeout": timeout, "call_timeout": call_timeout})
    _log.apply_environment()
    client = Client(
        _native.Agent(options, Classes(allow_pickle, allow), tensors, True), _native.CallOptions()
    )
    _lifetime.members.add(client)
    try:
        client._agent.join()
    except BaseException:
        client._leave()
        raise
    return client

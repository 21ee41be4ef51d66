"""Where workers meet: what an init method says, as options of the agent."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch.distributed

from ..._agent import ProcessGroupAgent
from ..._errors import Error, JoinError, TimeoutError
from ..._log import logger
from .._mixing import REMEDY
from .._worker import Worker
from ._lock_file import LockFile

# Seconds that a dynamic worker waits to hear of another that is alive, but may be frozen.
_ROSTER_TIMEOUT = 30
# As long as PyTorch's rendezvous waits.
_JOIN_TIMEOUT = 30 * 60
# Seconds of joining after which a worker says what may be wrong.
_SLOW_JOIN = 60.0


class Rendezvous:
    """At rank 0's address."""

    def __init__(self, rank: int, world_size: int | None, **place: Any) -> None:
        self.rank = rank
        self.is_dynamic = world_size is None
        self.options = {"world_size": world_size, "elastic": self.is_dynamic, **place}
        if not os.environ.get("TENSORCALL_JOIN_TIMEOUT", "").strip():
            self.options["join_timeout"] = _JOIN_TIMEOUT

    def join(self, worker: Worker) -> None:
        worker.join()
        self._greet(worker)

    def prepare_to_leave(self) -> None:
        pass

    def close(self) -> None:
        pass

    # News of a worker takes a moment to spread, and once `init_rpc` has returned, the others may call it.
    def _greet(self, worker: Worker) -> None:
        if self.is_dynamic:
            for greeting in [worker.caller.call_async(member.rank, "greet") for member in worker.members()]:
                with contextlib.suppress(Error):
                    greeting.result()


class FileRendezvous(Rendezvous):
    """Beside a file, which itself is left to `init_process_group`. No rank has to come first."""

    def __init__(self, rank: int, world_size: int | None, path: str) -> None:
        super().__init__(rank, world_size, rendezvous_file=f"{path}.tensorcall")
        self._path = path
        self._lock_file: LockFile | None = None

    def join(self, worker: Worker) -> None:
        self._lock_file = lock_file = LockFile(f"{self._path}.tensorcall-ranks")
        if self.is_dynamic:
            self._join_in_turn(worker, lock_file)
        else:
            lock_file.sign_as_static()
            worker.join()

    def _join_in_turn(self, worker: Worker, lock_file: LockFile) -> None:
        with lock_file.turn(), contextlib.ExitStack() as cleanup:
            if lock_file.has_static_workers():
                raise JoinError(f"the group at {self._path} has a world_size, so it takes no dynamic workers")
            # Only a rank 0 takes workers in, so an agent stands in for it meanwhile.
            if self.rank != 0 and 0 not in lock_file.ranks():
                stand_in = ProcessGroupAgent(rank=0, name="stand-in", **self.options)
                stand_in.serve(lambda: True, name="greet")
                cleanup.enter_context(stand_in)
            worker.join()
            # Those who were without a rank 0 take a moment to find the new one.
            deadline = time.monotonic() + _ROSTER_TIMEOUT
            while (
                lock_file.ranks() - {member.rank for member in worker.members()}
                and time.monotonic() < deadline
            ):
                time.sleep(0.01)
            self._greet(worker)
            lock_file.sign(self.rank)

    # Whoever is joining counts on it until then.
    def prepare_to_leave(self) -> None:
        if self._lock_file and self.is_dynamic and self.rank == 0:
            self._lock_file.take_last_turn()

    def close(self) -> None:
        if self._lock_file:
            self._lock_file.close()


@contextlib.contextmanager
def explaining_delay(name: str) -> Iterator[None]:
    """A worker on PyTorch's RPC cannot be told from one that has not started: all that it shows is a store,
    as `init_process_group` does."""
    hint = f"Workers on PyTorch's RPC and on tensorcall's cannot join each other. {REMEDY}"
    warning = threading.Timer(_SLOW_JOIN, logger.warning, ("%s still waits in init_rpc. %s", name, hint))
    warning.daemon = True
    warning.start()
    try:
        yield
    except TimeoutError as error:
        error.args = (f"{error}. {hint}",)
        raise
    finally:
        warning.cancel()
        warning.join()


def _store_has_master_port() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" or (
        torch.distributed.is_available() and torch.distributed.is_initialized()
    )


def rendezvous_at(init_method: str, rank: int, world_size: int | None) -> Rendezvous:
    url = urlparse(init_method)
    query = dict(parse_qsl(url.query))
    if rank == -1:
        given = query.get("rank") or (url.scheme == "env" and os.environ.get("RANK", "").strip())
        if not given:
            hint = ", or set the environment variable RANK" if url.scheme == "env" else ""
            raise ValueError(f"the rank is missing: pass it to init_rpc{hint}")
        rank = int(given)
    if world_size == -1:
        world_size = int(query.get("world_size") or os.environ.get("WORLD_SIZE") or -1)
    # PyTorch's own rendezvous is on that port, so it may be the only one that leads to rank 0.
    ports = {"_uses_master_port": not _store_has_master_port()}
    if url.scheme == "env":
        return Rendezvous(rank, world_size, **ports)
    if url.scheme == "tcp" and url.hostname and url.port:
        # As an option, the address would keep the other machines out, which it does not in PyTorch.
        host = "localhost" if url.hostname == "127.0.0.1" else url.hostname
        return Rendezvous(
            rank, world_size, master_addr=host, master_port=url.port, rendezvous_file="", **ports
        )
    if url.scheme == "file" and url.path:
        return FileRendezvous(rank, world_size, url.path)
    raise ValueError(f"init_method is {init_method!r}, but must be env://, tcp://HOST:PORT or file:///PATH")

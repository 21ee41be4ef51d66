"""Joining a group, and leaving it."""

import operator
import threading
from dataclasses import dataclass

from ..._errors import UsageError
from .._backward import serve_passes
from .._compiling import never_compiled
from .._data_parallel import look_into_rrefs, watch_replicas
from .._futures import make_collections_fail_early
from .._mixing import REMEDY, is_pytorchs, keep_pytorchs_rpc_out, require_pytorchs_rpc_is_off
from .._serving import serve_calls
from .._worker import Worker, WorkerInfo, current, process
from ._device_maps import count_gpus, require_gpus_exist, require_one_to_one
from ._gathering import Gathering
from ._init_method import Rendezvous, explaining_delay, rendezvous_at
from ._options import BackendType, RpcBackendOptions, TensorPipeRpcBackendOptions
from ._rref import RRef


@dataclass(frozen=True)
class Session:
    """What a worker has from `init_rpc` to `shutdown`."""

    options: TensorPipeRpcBackendOptions
    rendezvous: Rendezvous
    gathering: Gathering


_claiming = threading.Lock()
_sessions: dict[Worker, Session] = {}


def session_of(worker: Worker) -> Session:
    return _sessions[worker]


def is_available() -> bool:
    """Returns True."""
    return True


def init_rpc(
    name: str,
    backend: BackendType | None = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: RpcBackendOptions | None = None,
) -> None:
    """Makes this process a worker, and waits for all the others. Without a world size the group is dynamic:
    workers join and leave at any time."""
    require_pytorchs_rpc_is_off("tensorcall's init_rpc")
    if is_pytorchs(backend) or is_pytorchs(rpc_backend_options):
        raise TypeError(
            "this program mixes PyTorch's RPC with tensorcall's: it gives PyTorch's backend or options to "
            f"our init_rpc. {REMEDY}"
        )
    if not isinstance(backend, BackendType | None):
        raise TypeError(f"backend is {backend!r}, but must be BackendType.TENSORPIPE or None")
    options = TensorPipeRpcBackendOptions() if rpc_backend_options is None else rpc_backend_options
    if not isinstance(options, TensorPipeRpcBackendOptions):
        raise TypeError(
            f"rpc_backend_options is {options!r}, but must be a {__package__}.TensorPipeRpcBackendOptions"
        )
    require_one_to_one(options.device_maps)
    rendezvous = rendezvous_at(options.init_method, operator.index(rank), world_size)
    with _claiming:
        if process.worker is not None:
            raise UsageError("RPC is already initialized: call shutdown before init_rpc")
        info = WorkerInfo(name, rendezvous.rank)
        worker = Worker(
            info, options.rpc_timeout, options._threads, device_maps=options.device_maps, **rendezvous.options
        )
        # Its handlers may run before `join` returns.
        process.worker = worker
    _sessions[worker] = Session(options, rendezvous, Gathering(worker))
    try:
        keep_pytorchs_rpc_out(True)
        make_collections_fail_early(True)
        watch_replicas(True)
        look_into_rrefs(RRef)
        serve_calls(worker)
        serve_passes(worker)
        worker.offer(count_gpus)
        with explaining_delay(name):
            rendezvous.join(worker)
        require_gpus_exist(worker, options.device_maps)
    except BaseException:
        shutdown(graceful=False)
        raise


def shutdown(graceful: bool = True, timeout: float = 0) -> None:
    """Leaves the group. The worker goes on serving until every live worker has called `shutdown` and no call
    is in flight, or for at most `timeout` seconds unless that is 0. In a dynamic group it waits only for its
    own calls. With `graceful=False` it does not wait."""
    worker = current()
    session = session_of(worker)
    try:
        if graceful:
            session.rendezvous.prepare_to_leave()
            worker.shutdown(timeout or None)
    finally:
        worker.close()
        if _sessions.pop(worker, None):
            session.rendezvous.close()
            session.gathering.close()
            keep_pytorchs_rpc_out(False)
            make_collections_fail_early(False)
            watch_replicas(False)
            look_into_rrefs(None)
            process.worker = None


@never_compiled
def get_worker_info(worker_name: str | int | None = None) -> WorkerInfo:
    """Returns the WorkerInfo of the worker with that name, or by default of this one."""
    return current().info_of(worker_name)


def get_rpc_timeout() -> float:
    """Returns the default timeout of calls, in seconds."""
    return current().rpc_timeout

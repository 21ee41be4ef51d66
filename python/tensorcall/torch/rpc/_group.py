"""Joining a group, and leaving it."""

import operator
import threading

from ..._errors import UsageError
from .._backward import serve_passes
from .._compiling import never_compiled
from .._data_parallel import watch_replicas
from .._futures import make_collections_fail_early
from .._serving import serve_calls
from .._worker import Worker, WorkerInfo, current, process
from ._device_maps import count_gpus, require_gpus_exist, require_one_to_one
from ._leaving import Leaving
from ._meeting import Meeting, meeting_at
from ._options import BackendType, RpcBackendOptions, TensorPipeRpcBackendOptions

_claiming = threading.Lock()
_stays: dict[Worker, tuple[Meeting, Leaving]] = {}


def is_available() -> bool:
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
    if not isinstance(backend, BackendType | None):
        raise TypeError(f"backend is {backend!r}, but must be BackendType.TENSORPIPE or None")
    options = TensorPipeRpcBackendOptions() if rpc_backend_options is None else rpc_backend_options
    if not isinstance(options, TensorPipeRpcBackendOptions):
        raise TypeError(
            f"rpc_backend_options is {options!r}, but must be a {__package__}.TensorPipeRpcBackendOptions"
        )
    require_one_to_one(options.device_maps)
    meeting = meeting_at(options.init_method, operator.index(rank), world_size)
    with _claiming:
        if process.worker is not None:
            raise UsageError("RPC is already initialized: call shutdown before init_rpc")
        info = WorkerInfo(name, meeting.rank)
        worker = Worker(
            info, options.rpc_timeout, options._threads, device_maps=options.device_maps, **meeting.options
        )
        # Its handlers may run before `join` returns.
        process.worker = worker
    _stays[worker] = meeting, Leaving(worker, meeting.is_dynamic)
    try:
        make_collections_fail_early(True)
        watch_replicas(True)
        serve_calls(worker)
        serve_passes(worker)
        worker.offer(count_gpus)
        meeting.join(worker)
        require_gpus_exist(worker, options.device_maps)
    except BaseException:
        shutdown(graceful=False)
        raise


def shutdown(graceful: bool = True, timeout: float = 0) -> None:
    """Serves until every live worker has called it and no call is in flight, or for `timeout` seconds unless
    that is 0. In a dynamic group it waits only for this worker's calls, and unless `graceful`, for
    nothing."""
    worker = current()
    meeting, leaving = _stays[worker]
    try:
        if graceful:
            meeting.prepare_to_leave()
            leaving.wait(timeout or None)
    finally:
        worker.close()
        if _stays.pop(worker, None):
            meeting.close()
            make_collections_fail_early(False)
            watch_replicas(False)
            process.worker = None


@never_compiled
def get_worker_info(worker_name: str | None = None) -> WorkerInfo:
    """By default this worker's."""
    worker = current()
    return worker.info if worker_name is None else WorkerInfo(worker_name, worker.rank_of(worker_name))


def get_rpc_timeout() -> float:
    return current().rpc_timeout

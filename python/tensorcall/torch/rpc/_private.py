"""What libraries use of PyTorch's RPC beyond its documented API, under PyTorch's names."""

import functools
import threading
from collections.abc import Callable, Collection
from typing import Any, NoReturn, ParamSpec, TypeVar

import torch

from ..._errors import UsageError
from .._compiling import never_compiled
from .._worker import UNSET_TIMEOUT, Worker, WorkerInfo, current, process
from ._group import session_of
from ._options import BackendType, RpcBackendOptions, TensorPipeRpcBackendOptions

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class RpcAgent:
    """What can be asked about the group."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._session = session_of(worker)

    @property
    def is_static_group(self) -> bool:
        return not self._session.rendezvous.is_dynamic

    def get_worker_info(self, worker: str | int | None = None) -> WorkerInfo:
        return self._worker.info_of(worker)

    def get_worker_infos(self) -> list[WorkerInfo]:
        if self.is_static_group:
            return [self._worker.info_of(rank) for rank in range(self._worker.world_size)]
        return [WorkerInfo(member.name, member.rank) for member in self._worker.members()]

    def _get_backend_options(self) -> TensorPipeRpcBackendOptions:
        return self._session.options

    def _get_device_map(self, to: WorkerInfo) -> dict[torch.device, torch.device]:
        return dict(self._session.options.device_maps.get(to.name, {}))


def _get_current_rpc_agent() -> RpcAgent:
    return RpcAgent(current())


def _is_current_rpc_agent_set() -> bool:
    return process.worker is not None


def _set_rpc_timeout(seconds: float) -> None:
    current().set_rpc_timeout(RpcBackendOptions(seconds).rpc_timeout)


def _require_initialized(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    @functools.wraps(function)
    def checked(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        current()
        return function(*args, **kwargs)

    return checked


class AllGatherStates:
    """Libraries keep the state of their own gatherings in it."""

    def __init__(self) -> None:
        self.gathered_objects: dict[str, Any] = {}
        self.proceed_signal = threading.Event()


@never_compiled
def _all_gather(
    obj: object, worker_names: Collection[str] | None = None, timeout: float = UNSET_TIMEOUT
) -> dict[str, Any]:
    """Each worker's object by its name, once all have called it. By default it waits while they live."""
    worker = current()
    names = set(worker_names or (info.name for info in RpcAgent(worker).get_worker_infos()))
    return session_of(worker).gathering.all_gather(obj, names, timeout if timeout > 0 else None)


def _barrier(worker_names: Collection[str]) -> None:
    _all_gather(None, worker_names)


def _wait_all_workers(timeout: float = 0) -> None:
    _all_gather(None, timeout=timeout)


def backend_registered(backend_name: str) -> bool:
    return backend_name in BackendType.__members__


def construct_rpc_backend_options(
    backend: BackendType, rpc_timeout: float = 60.0, init_method: str = "env://", **options: Any
) -> TensorPipeRpcBackendOptions:
    return TensorPipeRpcBackendOptions(rpc_timeout=rpc_timeout, init_method=init_method, **options)


def register_backend(backend_name: str, *handlers: object, **named_handlers: object) -> NoReturn:
    raise UsageError(
        f"cannot register the backend {backend_name}: tensorcall has replaced PyTorch's RPC, and has only "
        "its own. Choose transports with TENSORCALL_TRANSPORTS"
    )

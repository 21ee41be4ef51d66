"""What each of PyTorch's modules holds after `install`: the public API, and the private names that libraries
and PyTorch's own ShardedTensor use."""

from datetime import timedelta
from types import ModuleType

from . import autograd, nn, optim, rpc
from ._worker import UNSET_TIMEOUT
from .rpc import _internal, _private
from .rpc._rref import Proxy

Members = dict[str, object]


def _members(module: ModuleType, *names: str) -> Members:
    return {name: getattr(module, name) for name in names or module.__all__}


_DEFAULTS = rpc.TensorPipeRpcBackendOptions()
_CONSTANTS = {
    "DEFAULT_INIT_METHOD": _DEFAULTS.init_method,
    "DEFAULT_NUM_WORKER_THREADS": _DEFAULTS.num_worker_threads,
    "DEFAULT_RPC_TIMEOUT_SEC": _DEFAULTS.rpc_timeout,
    "UNSET_RPC_TIMEOUT": UNSET_TIMEOUT,
}
_NATIVE = {
    **_members(rpc, "RpcBackendOptions", "WorkerInfo", "get_rpc_timeout"),
    **_members(
        _private, "RpcAgent", "_get_current_rpc_agent", "_is_current_rpc_agent_set", "_set_rpc_timeout"
    ),
    **{f"_{name}": value for name, value in _CONSTANTS.items()},
    "PyRRef": rpc.RRef,
    "TensorPipeAgent": _private.RpcAgent,
}
_API = {
    **_NATIVE,
    **_members(rpc, "RRef", "get_worker_info", "remote", "rpc_async", "rpc_sync", "shutdown"),
    **_members(_private, "AllGatherStates", "_all_gather", "_barrier", "_require_initialized"),
    **_members(_private, "_wait_all_workers"),
}
_REGISTRY = {
    **_members(rpc, "BackendType"),
    **_members(_private, "backend_registered", "construct_rpc_backend_options", "register_backend"),
}
_AUTOGRAD = _members(autograd, "backward", "get_gradients", "_is_valid_context")

# A package comes before its modules.
RPC: dict[str, Members] = {
    "torch._C._distributed_rpc": _NATIVE,
    "torch._C._distributed_autograd": _AUTOGRAD,
    "torch.distributed.autograd": {**_AUTOGRAD, **_members(autograd)},
    "torch.distributed.rpc": {**_API, **_REGISTRY, **_members(rpc), "_is_tensorpipe_available": True},
    "torch.distributed.rpc.api": {**_API, "UNSET_RPC_TIMEOUT": UNSET_TIMEOUT},
    "torch.distributed.rpc.backend_registry": _REGISTRY,
    "torch.distributed.rpc.constants": {
        **_CONSTANTS,
        "DEFAULT_SHUTDOWN_TIMEOUT": 0,
        "DEFAULT_PROCESS_GROUP_TIMEOUT": timedelta(milliseconds=2**31 - 1),
    },
    "torch.distributed.rpc.functions": _members(rpc.functions),
    "torch.distributed.rpc.internal": _members(_internal),
    "torch.distributed.rpc.options": _members(rpc, "TensorPipeRpcBackendOptions"),
    "torch.distributed.rpc.rref_proxy": {"RRefProxy": Proxy},
    "torch.distributed.rpc.server_process_global_profiler": {},
    "torch.distributed.rpc._utils": {},
    "torch.distributed.nn.api": {},
    "torch.distributed.nn.api.remote_module": {
        "RemoteModule": nn.RemoteModule,
        "_RemoteModule": nn.RemoteModule,
    },
}
OPTIMIZER: dict[str, Members] = {"torch.distributed.optim.optimizer": _members(optim)}

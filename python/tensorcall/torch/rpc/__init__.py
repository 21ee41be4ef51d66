"""Replaces `torch.distributed.rpc`. Any worker that has the group's token can run any code on the others."""

from .._worker import WorkerInfo
from . import functions
from ._calls import remote, rpc_async, rpc_sync
from ._group import get_rpc_timeout, get_worker_info, init_rpc, is_available, shutdown
from ._options import BackendType, RpcBackendOptions, TensorPipeRpcBackendOptions
from ._rref import RRef

__all__ = [
    "BackendType",
    "RRef",
    "RpcBackendOptions",
    "TensorPipeRpcBackendOptions",
    "WorkerInfo",
    "functions",
    "get_rpc_timeout",
    "get_worker_info",
    "init_rpc",
    "is_available",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
]

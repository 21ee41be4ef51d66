"""Which of PyTorch's tests need only the API below and a CPU. That is read from their source, never from how
they fare."""

import ast
import inspect
from functools import cache

# What the tests may name in these modules: the public API, and the private names that libraries use.
OFFERED = {
    "rpc": {
        *("init_rpc", "shutdown", "rpc_sync", "rpc_async", "remote", "get_worker_info", "get_rpc_timeout"),
        *(
            "RRef",
            "WorkerInfo",
            "functions",
            "BackendType",
            "RpcBackendOptions",
            "TensorPipeRpcBackendOptions",
        ),
        *("api", "constants", "backend_registry", "_get_current_rpc_agent", "_set_rpc_timeout"),
    },
    "api": {"_all_gather", "_barrier", "_wait_all_workers"},
    "backend_registry": {"BackendType", "construct_rpc_backend_options"},
    "dist_autograd": {"context", "backward", "get_gradients"},
}
# Internals of RRefs, TorchScript, the profiler, and GPUs.
OUT_OF_SCOPE = {
    *("_get_future", "_get_type", "_get_profiling_future", "jit", "profiler", "_profile", "skip_if_lt_x_gpu"),
    *("wait_until_owners_and_forks_on_rank", "wait_until_pending_futures_and_users_flushed"),
}


class Source:
    def __init__(self, module):
        self.globals, self.methods, self.internals = {}, {}, set(OUT_OF_SCOPE)
        for node in ast.parse(inspect.getsource(module)).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                self.globals[node.name] = node
            if isinstance(node, ast.ClassDef) and node.name.endswith(("Test", "TestCommon")):
                del self.globals[node.name]
                for each in node.body:
                    if isinstance(each, ast.FunctionDef | ast.ClassDef):
                        self.methods.setdefault(each.name, each)
            if isinstance(node, ast.ImportFrom) and node.module.startswith("torch.distributed.rpc"):
                self.internals |= {alias.name for alias in node.names} - OFFERED["rpc"] - {"RPCExecMode"}

    def obstacles(self, test):
        """What it uses that is not offered, itself or through what it names."""
        found, seen, waiting = set(), set(), [self.methods[test]]
        while waiting:
            if (definition := waiting.pop()) is None or definition in seen:
                continue
            seen.add(definition)
            for node in ast.walk(definition):
                if isinstance(node, ast.Name):
                    found |= {node.id} & self.internals
                    waiting.append(self.globals.get(node.id))
                elif isinstance(node, ast.Attribute):
                    module = getattr(node.value, "id", getattr(node.value, "attr", None))
                    found |= (
                        {node.attr} - OFFERED[module] if module in OFFERED else {node.attr} & OUT_OF_SCOPE
                    )
                    waiting.append(self.methods.get(node.attr))
                elif isinstance(node, ast.Import | ast.ImportFrom) and "rpc" in ast.unparse(node):
                    found.add(ast.unparse(node))
        return found


source_of = cache(Source)


def obstacles(suite, test):
    return source_of(inspect.getmodule(suite)).obstacles(test)

"""Loads PyTorch's tests on top of `install()`. From then on PyTorch's own RPC refuses to start."""

import importlib
import sys

import torch

import tensorcall.torch

SUITES = {
    "rpc.rpc_test": ("RpcTest", "TensorPipeAgentRpcTest"),
    "rpc.dist_autograd_test": ("DistAutogradTest", "TensorPipeAgentDistAutogradTest"),
    "rpc.dist_optimizer_test": ("DistOptimizerTest",),
    "rpc.examples.parameter_server_test": ("ParameterServerTest",),
    "rpc.examples.reinforcement_learning_rpc_test": ("ReinforcementLearningRpcTest",),
    "nn.api.remote_module_test": ("RemoteModuleTest", "ThreeWorkersRemoteModuleTest"),
    "ddp_under_dist_autograd_test": ("DdpUnderDistAutogradTest", "DdpComparisonTest"),
}
# The tests' modules import these internals, which we lack. They are None, so a test that uses one fails.
LACKING = {
    "rpc": ("_get_debug_info", "_rref_context_get_debug_info"),
    "rpc.api": ("_thread_local_var", "_use_rpc_pickler", "_wait_all"),
    "rpc.internal": ("_build_rpc_profiling_key", "PythonUDF"),
    "nn.api.remote_module": ("_REMOTE_MODULE_PICKLED_ATTRIBUTES",),
}


def load_suites():
    tensorcall.torch.install()
    for module, names in LACKING.items():
        vars(sys.modules[f"torch.distributed.{module}"]).update(dict.fromkeys(names))
    for name, suites in SUITES.items():
        module = importlib.import_module(f"torch.testing._internal.distributed.{name}")
        yield from (getattr(module, suite) for suite in suites)
    require_that_pytorchs_rpc_is_gone()


def require_that_pytorchs_rpc_is_gone():
    parts = ("rpc/", "autograd/", "nn/api/", "optim/optimizer.py")
    theirs = tuple(f"{torch.distributed.__path__[0]}/{part}" for part in parts)
    files = (str(vars(module).get("__file__")) for module in list(sys.modules.values()))
    assert not [file for file in files if file.startswith(theirs)]

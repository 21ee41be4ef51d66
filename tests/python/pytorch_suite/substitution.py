"""Makes PyTorch's names for the three modules mean ours, and loads its tests on top of that."""

import importlib
import sys
from types import ModuleType

import torch
import torch.distributed.optim
from torch.distributed.rpc.internal import RPCExecMode

from tensorcall.torch import autograd, optim, rpc

SUITES = {
    "rpc_test": ("RpcTest", "TensorPipeAgentRpcTest"),
    "dist_autograd_test": ("DistAutogradTest", "TensorPipeAgentDistAutogradTest"),
    "dist_optimizer_test": ("DistOptimizerTest",),
    "examples.parameter_server_test": ("ParameterServerTest",),
    "examples.reinforcement_learning_rpc_test": ("ReinforcementLearningRpcTest",),
}


class Substitute(ModuleType):
    """The tests import private names too. Those are None, so that none of PyTorch's RPC can help out."""

    def __init__(self, name, ours):
        super().__init__(name)
        vars(self).update({each: getattr(ours, each) for each in getattr(ours, "__all__", ())})
        parent, _, child = name.rpartition(".")
        sys.modules[name] = self
        setattr(sys.modules[parent], child, self)

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)


def load_suites():
    importlib.import_module("torch.testing._internal.common_distributed")
    Substitute("torch.distributed.rpc", rpc)
    Substitute("torch.distributed.rpc.api", None)
    # The tests choose among the kinds of call with it.
    Substitute("torch.distributed.rpc.internal", None).RPCExecMode = RPCExecMode
    Substitute("torch.distributed.autograd", autograd)
    torch.distributed.optim.DistributedOptimizer = optim.DistributedOptimizer
    for name, suites in SUITES.items():
        module = importlib.import_module(f"torch.testing._internal.distributed.rpc.{name}")
        yield from (getattr(module, suite) for suite in suites)

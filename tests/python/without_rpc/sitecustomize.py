"""With this folder on PYTHONPATH, PyTorch looks as if it had removed its RPC, in every process. It is
imported as a build without RPC would be, so its native modules are never made, and then it loses the Python
modules too."""

import sys
from importlib.machinery import PathFinder

REMOVED = (
    "torch.distributed.rpc",
    "torch.distributed.autograd",
    "torch.distributed.nn.api",
    "torch.distributed.nn.jit",
    "torch.distributed.optim.optimizer",
)


def remove_native_part(module):
    del module._rpc_init, module._dist_autograd_init


def remove_modules(torch):
    assert not torch.distributed.rpc.is_available() and not hasattr(torch._C, "_distributed_rpc")
    assert not hasattr(torch._C, "_distributed_autograd")
    # It asks for rpc.is_available(), which a real removal would take out.
    __import__("torch.distributed.nn")
    for name in REMOVED:
        parent, _, child = name.rpartition(".")
        if sys.modules.pop(name, None):
            delattr(sys.modules[parent], child)
    Finder.refuses = True


class Finder:
    refuses = False

    def find_spec(self, name, path, target=None):
        if self.refuses and name in REMOVED:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        then = {"torch._C": remove_native_part, "torch": remove_modules}.get(name)
        if not then:
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), then(module))
        return spec


sys.meta_path.insert(0, Finder())

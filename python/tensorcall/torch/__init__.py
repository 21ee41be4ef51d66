"""The API of PyTorch's RPC framework, on tensorcall: `rpc`, `autograd`, `optim` and `nn`. After `install()`,
PyTorch's own module names refer to these.

docs/migrating.md lists the differences, and docs/architecture.md says how it works.
"""

import importlib
from typing import TYPE_CHECKING

from ._installing import install

__all__ = ["RemoteModule", "install"]

if TYPE_CHECKING:
    from .nn import RemoteModule
else:
    # This package must not import PyTorch, which reads variables that a program may be about to set.
    def __getattr__(name: str) -> object:
        if name != "RemoteModule":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(".nn", __name__).RemoteModule

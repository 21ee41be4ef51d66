"""A process runs PyTorch's RPC or ours. Neither sees the other's RRefs and autograd contexts, so a mixture
would fail in obscure ways, or lose gradients in silence. These guards make it an error that says so."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch  # noqa: F401

from .._errors import UsageError

REMEDY = (
    "Run every worker with `python -m tensorcall.torch SCRIPT`, or call tensorcall.torch.install() before "
    "anything is imported from torch.distributed"
)

# As `import torch` has left them. A PyTorch without RPC lacks some or all.
_theirs = {name: module for name, module in sys.modules.items() if name.startswith("torch.")}
_NATIVE = "torch._C._distributed_rpc"
# Each of PyTorch's entry points leads through one of these, however the program came by it.
_GUARDED = {
    "torch.distributed.rpc": ("init_rpc", "_init_rpc_backend", "_get_current_rpc_agent", "get_rpc_timeout"),
    "torch.distributed.rpc.api": ("_get_current_rpc_agent", "_to_worker_info", "_destroy_rref_context"),
    "torch.distributed.rpc.backend_registry": ("construct_rpc_backend_options",),
    "torch.distributed.autograd": ("_new_context", "_is_valid_context", "backward", "get_gradients"),
}
_IS_SET = "_is_current_rpc_agent_set"


class _State:
    is_initialized = False
    is_installed = False


_state = _State()


def is_pytorchs(value: object) -> bool:
    """Whether it is an object of PyTorch's RPC, such as its options."""
    return any(kind.__module__.startswith(("torch.distributed.rpc", _NATIVE)) for kind in type(value).__mro__)


def require_pytorchs_rpc_is_off(what: str) -> None:
    if _NATIVE in _theirs and getattr(_theirs[_NATIVE], _IS_SET)():
        raise UsageError(
            f"this program mixes PyTorch's RPC with tensorcall's: it uses {what} after PyTorch's init_rpc. "
            f"{REMEDY}"
        )


def keep_pytorchs_rpc_out(is_initialized: bool) -> None:
    """From our `init_rpc` to `shutdown`."""
    _add_guards()
    _state.is_initialized = is_initialized


def retire_pytorchs_rpc() -> None:
    """For good."""
    require_pytorchs_rpc_is_off("tensorcall.torch.install()")
    _add_guards()
    _state.is_installed = True


def original_of(function: object) -> object:
    return getattr(function, "_unguarded", function)


# They stay, and pass calls on while they are not needed, since a program may have imported them meanwhile.
@functools.cache
def _add_guards() -> None:
    if _NATIVE not in _theirs:
        return
    for module, names in _GUARDED.items():
        for name in names:
            _wrap(_theirs.get(module), name, _refusing)
        _wrap(_theirs.get(module), _IS_SET, _counting_ours)
    _wrap(_theirs[_NATIVE].PyRRef, "__init__", _refusing)


def _wrap(owner: object, name: str, wrapping: Callable[[Any], Any]) -> None:
    if original := getattr(owner, name, None):
        wrapper = functools.wraps(original)(wrapping(original))
        vars(wrapper)["_unguarded"] = original
        setattr(owner, name, wrapper)


def _refusing(original: Callable[..., object]) -> Callable[..., object]:
    def guard(*args: object, **kwargs: object) -> object:
        if _state.is_installed:
            cause = "it uses something that it took from PyTorch's before tensorcall.torch.install()"
        elif _state.is_initialized:
            cause = "it uses PyTorch's rpc, autograd, DistributedOptimizer or RemoteModule after our init_rpc"
        else:
            return original(*args, **kwargs)
        raise UsageError(f"this program mixes PyTorch's RPC with tensorcall's: {cause}. {REMEDY}")

    return guard


# Otherwise PyTorch would ask for a call of init_rpc before it came to a guard.
def _counting_ours(original: Callable[[], bool]) -> Callable[[], bool]:
    return lambda: _state.is_initialized or original()

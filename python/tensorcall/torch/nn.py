"""Replaces `torch.distributed.nn.RemoteModule`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.distributed.remote_device import _remote_device
from torch.nn import Module, Parameter
from torch.utils._pytree import tree_map_only

from .._errors import UsageError
from .._log import logger
from ._calling import Started, call
from ._compiling import never_compiled
from ._futures import CallFuture
from ._packing import Travels
from ._worker import UNSET_TIMEOUT, current
from .rpc import RRef, remote
from .rpc._private import RpcAgent

__all__ = ["RemoteModule"]

Remote = TypeVar("Remote", bound="RemoteModule")

# What a call carries of a RemoteModule.
_ATTRIBUTES = ("on", "device", "is_device_map_set", "is_scriptable", "module_rref", "training")
_OF_ANY_MODULE = frozenset(vars(Module()))
# These would act on the local stand-in, which is empty, and seem to have worked.
_UNSUPPORTED = (
    *("add_module", "register_buffer", "register_parameter", "apply", "requires_grad_", "zero_grad"),
    *("cpu", "cuda", "ipu", "mtia", "xpu", "to", "to_empty", "share_memory"),
    *("type", "bfloat16", "double", "float", "half", "state_dict", "load_state_dict", "extra_repr"),
    *("register_backward_hook", "register_forward_hook", "register_forward_pre_hook"),
    *("buffers", "children", "modules", "parameters"),
    *("named_buffers", "named_children", "named_modules", "named_parameters"),
)


class RemoteModule(Travels, Module):
    """A module that lives on another worker, where it is made as `module_cls(*args, **kwargs)`.

    `remote_device` is "NAME", "NAME/DEVICE" or "rank:RANK/DEVICE". If the module cannot be made, every use
    raises that error.
    """

    is_scriptable = False

    @never_compiled
    def __init__(
        self,
        remote_device: str,
        module_cls: Callable[..., Module],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self._place(remote_device)
        self.module_rref: RRef[Module] = remote(self.on, _make, (module_cls, args, kwargs, self.device))

    @staticmethod
    def init_from_module_rref(remote_device: str, module_rref: RRef[Module]) -> RemoteModule:
        """Returns a RemoteModule for a module that already exists on the other worker."""
        made = _stand_in(RemoteModule, {"module_rref": module_rref})
        made._place(remote_device)
        return made

    def _place(self, remote_device: str) -> None:
        place = _remote_device(remote_device)
        on = place.worker_name() or place.rank()
        if on is None:
            raise ValueError(f"remote_device is {remote_device!r}, but must name a worker, as in 'ps/cpu'")
        agent = RpcAgent(current())
        self.on = on
        self.device = str(place.device())
        self.is_device_map_set = bool(agent._get_device_map(agent.get_worker_info(on)))

    @never_compiled
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the remote module's `forward`. As in PyTorch, the hooks on that module itself do not run."""
        return self._call(_forward, self.device, self.is_device_map_set, *args, **kwargs)

    @never_compiled
    def forward_async(self, *args: Any, **kwargs: Any) -> torch.futures.Future[Any]:
        """Starts `forward`, and returns a future of its result."""
        reference, args = self.module_rref._reference, (self.device, self.is_device_map_set, *args)
        return CallFuture(Started(current(), reference, _forward, args, kwargs, UNSET_TIMEOUT))

    def remote_parameters(self, recurse: bool = True) -> list[RRef[Parameter]]:
        """Returns an RRef to each of the module's parameters, for a DistributedOptimizer."""
        parameters: list[RRef[Parameter]] = self._call(_parameters, recurse)
        return parameters

    def get_module_rref(self) -> RRef[Module]:
        """Returns an RRef to the module."""
        return self.module_rref

    def train(self: Remote, mode: bool = True) -> Remote:
        """Sets the training mode of the remote module."""
        self._call(_train, mode)
        self.training = mode
        return self

    @never_compiled
    def _call(self, function: Callable[..., object], /, *args: Any, **kwargs: Any) -> Any:
        return call(current(), self.module_rref._reference, function, args, kwargs, UNSET_TIMEOUT)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(on={self.on!r}, device={self.device!r})"

    def __getstate__(self) -> NoReturn:
        raise UsageError(
            "a RemoteModule can be pickled only as part of a call: store what get_module_rref().to_here() "
            "returns"
        )

    def _reduce_in_call(self) -> tuple[Any, ...]:
        if type(self) is not RemoteModule:
            return _stand_in, (type(self), {}), vars(self)
        if added := sorted(vars(self).keys() - _OF_ANY_MODULE - {*_ATTRIBUTES}):
            logger.warning("a RemoteModule travels without %s, unless it is of a subclass", ", ".join(added))
        return _stand_in, (RemoteModule, {name: getattr(self, name) for name in _ATTRIBUTES})


def _refusing(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise ValueError(
            f"a RemoteModule has no {name}, since its module is on another worker: use remote_parameters(), "
            "or call the method there through get_module_rref()"
        )

    refuse.__name__ = name
    return refuse


for _name in _UNSUPPORTED:
    setattr(RemoteModule, _name, _refusing(_name))


def _stand_in(kind: type[Remote], attributes: dict[str, object]) -> Remote:
    made = object.__new__(kind)
    Module.__init__(made)
    vars(made).update(attributes)
    return made


def _make(module_cls: Callable[..., object], args: Any, kwargs: Any, device: str) -> Module:
    module = module_cls(*(args or ()), **(kwargs or {}))
    if not isinstance(module, Module):
        raise ValueError(f"module_cls must make a torch.nn.Module, but has made a {type(module).__name__}")
    module.to(device)
    return module


def _forward(module: Module, device: str, has_device_map: bool, /, *args: Any, **kwargs: Any) -> Any:
    if not device.startswith("cuda"):
        return module.forward(*args, **kwargs)

    def moved(value: object) -> object:
        return value.to(device) if isinstance(value, Tensor) else value

    result = module.forward(*map(moved, args), **{name: moved(value) for name, value in kwargs.items()})
    return result if has_device_map else tree_map_only(Tensor, Tensor.cpu, result)


def _parameters(module: Module, recurse: bool) -> list[RRef[Parameter]]:
    return [RRef(parameter) for parameter in module.parameters(recurse)]


def _train(module: Module, mode: bool) -> None:
    module.train(mode)

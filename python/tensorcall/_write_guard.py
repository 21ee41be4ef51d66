"""Makes PyTorch refuse to write to a CUDA tensor that came by `share`. Its memory is mapped read-only, so the
write would be a fault, after which the process could not use that GPU.

Such a tensor carries an extra dispatch key, as a conjugate view does. PyTorch passes the key on to its views,
its Parameters and whatever takes it as `.data`. Operators that only read skip the key, and cost nothing more.

The simpler ways all harm a reader. A subclass slows every operator, and `.data = x` loses it. A storage that
refuses mutable pointers also refuses `data_ptr`, which custom kernels need. Copy-on-write copies at that same
call, and the tensor then silently stops following its sender.
"""

import threading
import warnings
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor

from ._errors import UsageError

_C: Any = torch._C

# PyTorch keeps this one for code outside its own tree.
_KEY_NAME = "DeferredInit"

# Their schemas declare a write, but they change only how the tensor is described.
_KEEP_ELEMENTS = frozenset(
    f"aten::{name}"
    for name in (
        *("as_strided_", "detach_", "record_stream", "rename_", "requires_grad_", "resize_", "resize_as_"),
        *("retain_grad", "set_", "set_data", "squeeze_", "swapaxes_", "swapdims_", "t_", "transpose_"),
        "unsqueeze_",
    )
)
# Whatever their schemas declare, they update their running statistics only if this argument is true.
_UPDATE_STATISTICS = {
    "aten::_native_batch_norm_legit": "training",
    "aten::batch_norm": "training",
    "aten::native_batch_norm": "training",
    "aten::instance_norm": "use_input_stats",
}
_STATISTICS = {"running_mean", "running_var"}
_WRAPPED_AS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}

_installing = threading.Lock()


def guard(tensor: Tensor) -> None:
    """For a tensor whose storage is marked as read-only."""
    with _installing:
        installed = _install()
    if installed:
        installed.add_key(tensor)


@cache
def _install() -> "_Guard | None":
    try:
        return _Guard()
    except (AttributeError, RuntimeError, TypeError) as error:
        warnings.warn(
            f"PyTorch {torch.__version__} cannot be made to refuse writes to a CUDA tensor that came by "
            f"share ({error}). After such a write, this process could no longer use that GPU",
            RuntimeWarning,
            stacklevel=1,
        )
        return None


class _KeyCarrier(Tensor):
    """Python can choose the keys only of a subclass with this method."""

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented


class _Guard:
    """The registrations with PyTorch, which last as long as the process."""

    def __init__(self) -> None:
        key = _C._parse_dispatch_key(_KEY_NAME)
        self._keys = _C.DispatchKeySet(key)
        # Not torch.library's classes, which unregister while the program's exit handlers may still run.
        self._readers = _C._dispatch_library("IMPL", "_", "")
        self._readers.fallback(key, torch.library.fallthrough_kernel, False)
        # Each has a kernel of its own, because a fallback in Python fails under a dispatch mode.
        self._writers = _C._dispatch_library("IMPL", "aten", "")
        for schema in _C._jit_get_all_schemas():
            name = f"{schema.name}.{schema.overload_name}".rstrip(".")
            if name.startswith("aten::") and _needs_kernel(schema, name) and _C._dispatch_has_kernel(name):
                self._writers.impl(name, key, partial(self._check_and_run, name), False)
        # Operators such as `cond` dispatch in Python.
        torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
        for operator in list(torch._ops._higher_order_ops.values()):
            operator.fallthrough(key)  # type: ignore[no-untyped-call]
        for method in "new", "new_tensor":
            setattr(Tensor, method, self._without_key(getattr(Tensor, method)))
        self.add_key(torch.empty(0, device="cpu"))

    def add_key(self, tensor: Tensor) -> None:
        with _C.DisableTorchFunction(), _C._DisableTorchDispatch():
            carrier = Tensor._make_wrapper_subclass(
                _KeyCarrier, (), dtype=tensor.dtype, device=tensor.device, _extra_dispatch_keys=self._keys
            )
            carrier.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
            _C._set_conj(carrier, tensor.is_conj())
            # That takes all of the carrier's keys but those of its class.
            tensor.data = carrier

    def _check_and_run(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        operator = _operator_named(name)
        given = dict(zip(operator.names, args, strict=False)) | kwargs
        with _C.DisableTorchFunction():
            is_refused = any(_is_read_only(given.get(each)) for each in operator.written_by(given))
        if is_refused:
            raise UsageError(
                f"{name} would write to a tensor that came by share, and is read-only: clone it first"
            )
        with _C._ExcludeDispatchKeyGuard(self._keys):
            return operator.call(*map(_as_passed, args, operator.are_tensors), **kwargs)

    def _without_key(self, method: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """For the methods that take a tensor's highest key for its device."""

        @wraps(method)
        def wrapper(tensor: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
            if not torch.compiler.is_compiling() and _C._dispatch_keys(tensor).has(_KEY_NAME):
                tensor = tensor.new_empty(0)
            return method(tensor, *args, **kwargs)

        return wrapper


def _needs_kernel(schema: Any, name: str) -> bool:
    # This one only reads. But it passes a number that it has wrapped on the GPU to an operator that writes,
    # and PyTorch cannot hand such a tensor to Python. Within a kernel here, the key is off.
    if name == "aten::pow.Scalar":
        return True
    return schema.name in _UPDATE_STATISTICS or (schema.is_mutable and schema.name not in _KEEP_ELEMENTS)


class _Operator:
    """One that may write, and what is needed of its schema, which is slow to read."""

    def __init__(self, full_name: str) -> None:
        name, _, overload = full_name.partition(".")
        self.call = getattr(getattr(torch.ops.aten, name.removeprefix("aten::")), overload or "default")
        arguments = self.call._schema.arguments
        self.names: list[str] = [each.name for each in arguments]
        self.are_tensors = [isinstance(each.type, _C.TensorType) for each in arguments]
        self._declared: set[str] = {
            each.name for each in arguments if each.alias_info and each.alias_info.is_write
        }
        self._switch = _UPDATE_STATISTICS.get(name)

    def written_by(self, given: dict[str, Any]) -> set[str]:
        if self._switch is None:
            return self._declared
        return self._declared | _STATISTICS if given[self._switch] else self._declared - _STATISTICS


_operator_named = cache(_Operator)


def _as_passed(argument: object, is_tensor: bool) -> object:
    """A number that PyTorch has wrapped in a tensor reaches Python as a number, which few operators take."""
    dtype = _WRAPPED_AS.get(type(argument)) if is_tensor else None
    return argument if dtype is None else torch.tensor(argument, dtype=dtype, device="cpu")


def _is_read_only(argument: object) -> bool:
    if isinstance(argument, list):
        return any(map(_is_read_only, argument))
    # The key is not enough, since a tensor keeps it when `set_` gives it other memory.
    return (
        isinstance(argument, Tensor)
        and _C._has_storage(argument)
        and hasattr(argument.untyped_storage(), "_tensorcall_read_only")
    )

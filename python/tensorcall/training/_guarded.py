"""Tensors that look like a table's rows, but to which a write would not reach them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .._torch import _SMALL_TYPES
from ._stand_in import StandIn

_KEEP_VALUES = {"requires_grad_", "share_memory_", "detach_"}
_MEASURES = {
    "norm",
    "linalg_norm",
    "linalg_vector_norm",
    "_foreach_norm",
    "square",
    "pow",
    "abs",
    "std",
    "var",
}
# In place of the name of a write: the values are about to be measured, or to count in a loss.
USE_OF_VALUE = "use of value"


class Guarded(StandIn):
    """Before a write to it or to a view of it, `check` is given the name of the operation, and may raise."""

    # A file would keep an ordinary attribute.
    __slots__ = ("check",)
    check: Callable[[str], None]

    @classmethod
    def of(cls, tensor: Tensor, check: Callable[[str], None]) -> Guarded:
        guarded = tensor.as_subclass(cls)
        guarded.check = check
        return guarded

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.plain().clone()

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        subject = next(iter((*args, *kwargs.values())))
        is_in_place = name.endswith("_") and not name.endswith("__") and name not in _KEEP_VALUES
        target = subject if is_in_place or name == "__setitem__" else kwargs.get("out")
        for each in () if target is None else tree_leaves(target):
            if isinstance(each, Guarded):
                each.check(name.strip("_").removeprefix("foreach_"))
        has_gradient = not all(issubclass(each, Guarded) for each in types if issubclass(each, StandIn))
        for each in tree_leaves(subject) if has_gradient or name in _MEASURES else ():
            if isinstance(each, Guarded):
                each.check(USE_OF_VALUE)
        # A table's gradient has rules of its own.
        if has_gradient:
            return NotImplemented
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            # PyTorch finds a parameter's accumulator one node behind such a view, and a guard adds a node.
            if name in ("view_as", "expand_as") and args[-1] is subject and result.grad_fn is not None:
                return result
            if type(result) is Tensor and result.grad_fn is not None:
                _watch_combination(result, tree_leaves((args, kwargs)))
            if not isinstance(subject, Guarded):
                return result
            if name == "numpy":
                result.flags.writeable = False
            return tuple(map(subject._guard, result)) if type(result) is tuple else subject._guard(result)

    def _guard(self, result: Any) -> Any:
        is_view = type(result) is Tensor and torch._C._is_alias_of(result, self)  # type: ignore[attr-defined]
        return Guarded.of(result, self.check) if is_view else result


def _watch_combination(result: Tensor, operands: list[Any]) -> None:
    """A penalty on the distance from an earlier copy has a gradient of zero, so only this shows it."""
    tensors = [each for each in operands if isinstance(each, Tensor) and each.dim()]
    for each in tensors if len(tensors) > 1 else ():
        if isinstance(each, Guarded) and each.requires_grad:
            result.register_hook(lambda _, check=each.check: check(USE_OF_VALUE))  # type: ignore[no-untyped-call]


_SMALL_TYPES[Guarded] = lambda guarded: ("same", (guarded.plain(),))

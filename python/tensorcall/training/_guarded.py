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
        for each in tree_leaves(subject if is_in_place or name == "__setitem__" else kwargs.get("out")):
            if isinstance(each, cls):
                each.check(name.strip("_"))
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            if not isinstance(subject, cls):
                return result
            if name == "numpy":
                result.flags.writeable = False
            return tuple(map(subject._guard, result)) if type(result) is tuple else subject._guard(result)

    def _guard(self, result: Any) -> Any:
        is_view = type(result) is Tensor and torch._C._is_alias_of(result, self)  # type: ignore[attr-defined]
        return Guarded.of(result, self.check) if is_view else result


_SMALL_TYPES[Guarded] = lambda guarded: ("same", (guarded.plain(),))

"""A model's gradients in one tensor, as a program makes it in order to reduce them all at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .._torch import _SMALL_TYPES
from ._gradient import LINEAR, ON_THE_FLAG, SAME_VALUES, PartialGradient, name_of
from ._stand_in import StandIn

_VIEWS = {"getitem", "narrow", "split", "split_with_sizes", "chunk", "view_as", "unflatten_dense_tensors"}


class FlatGradients(StandIn):
    """Some of its elements are the flags of PartialGradients, whose rows follow what is done to it.

    A view of just one flag is a PartialGradient again, and a view of none is a plain tensor.
    """

    # By the flag's place in the storage.
    parts: dict[int, PartialGradient]

    @classmethod
    def of(cls, flat: Tensor, pieces: Sequence[Tensor]) -> Tensor:
        parts, place = {}, flat.storage_offset()
        for piece in pieces:
            if isinstance(piece, PartialGradient):
                parts[int(place)] = piece.clone()
            place += piece.numel()
        return cls._around(flat, parts)

    @classmethod
    def _around(cls, view: Tensor, parts: dict[int, Any]) -> Tensor:
        start = view.storage_offset()
        inside = {place: each for place, each in parts.items() if start <= place < start + view.numel()}
        if not view.is_contiguous():
            next(iter(parts.values())).refuse("a view with gaps")
        if not inside:
            return view
        if view.numel() == 1:
            (part,) = inside.values()
            return part.on_flag(view)  # type: ignore[no-any-return]
        flat = view.as_subclass(cls)
        flat.parts = inside
        return flat

    def refuse(self, operation: str) -> NoReturn:
        next(iter(self.parts.values())).refuse(operation)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.refuse("sending or saving all gradients as one tensor")

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        first = next(each for each in tree_leaves((args, kwargs)) if isinstance(each, cls))
        if not args or args[0] is not first:
            first.refuse(name)
        tensors = [each for each in tree_leaves((args[1:], kwargs)) if isinstance(each, Tensor)]
        flat, parts = first.plain(), first.parts

        def run() -> Any:
            with torch._C.DisableTorchFunctionSubclass():
                return func(flat, *args[1:], **kwargs)

        def view(result: Tensor) -> Tensor:
            return cls._around(result, parts) if _is_view(result, flat) else first.refuse(name)

        def copy(result: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
            shift = int(result.storage_offset() - flat.storage_offset())
            return cls._around(result, {place + shift: change(each) for place, each in parts.items()})

        if name in _VIEWS:
            return tree_map_only(Tensor, view, run())
        if name in SAME_VALUES or name in ("clone", "half", "bfloat16"):
            result = run()
            return view(result) if _is_view(result, flat) else copy(result, Tensor.clone)
        if name in LINEAR and all(type(each) is Tensor and each.numel() == 1 for each in tensors):
            # A factor must not give the rows or the flags another shape.
            factors, keywords = tree_map_only(Tensor, Tensor.squeeze, (args[1:], kwargs))
            result = run()
            changed = copy(result, lambda each: func(each, *factors, **keywords))
            return first if result is flat else changed
        if name == "all_reduce" and all(each.take_part_in_reduction(**kwargs) for each in parts.values()):
            return run()
        if name in ON_THE_FLAG or func.__name__ == "__get__":
            return run()
        return first.refuse(name)


def _is_view(tensor: Tensor, of: Tensor) -> bool:
    return bool(torch._C._is_alias_of(tensor, of))  # type: ignore[attr-defined]


_SMALL_TYPES[FlatGradients] = lambda flat: flat.__reduce_ex__(None)

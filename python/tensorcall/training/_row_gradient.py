"""The gradient of the rows that were looked up, which acts as that of the whole table or refuses to."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .._errors import UsageError
from ._gradient import Rows, name_of
from ._stand_in import StandIn
from ._table import EmbeddingTable

# Names of PyTorch's functions, without underscores at their ends or a prefix "foreach_".
# These give the whole table's result, provided that they leave a zero as it is.
_ON_EACH_ELEMENT = {
    *("add", "radd", "sub", "mul", "rmul", "div", "true_divide", "neg", "abs", "sign", "square", "sqrt"),
    *("pow", "clamp", "clip", "clamp_min", "clamp_max", "nan_to_num", "zero", "zeros_like", "copy"),
}
_SAME_VALUES = {
    *("data", "detach", "clone", "contiguous", "view", "reshape", "flatten"),
    *("to", "cpu", "float", "double", "half", "bfloat16"),
}
# The rows that are left out make no difference to these, as long as the result is one number.
_TO_A_NUMBER = {"norm", "linalg_norm", "linalg_vector_norm", "sum", "max", "min", "any", "count_nonzero"}
# These describe it, test it for overflow or gather it for a norm.
_AS_IT_IS = {
    *("size", "numel", "nelement", "dim", "stride", "element_size", "data_ptr", "repr", "requires_grad"),
    *("is_contiguous", "is_floating_point", "is_complex", "isfinite", "isnan", "isinf", "cat", "stack"),
    "amp_foreach_non_finite_check_and_unscale",
}
_PLACEHOLDER = torch.tensor(torch.nan, device="cpu")


class RowGradient(StandIn):
    """It has a row for each of `ids`. What depends on a row's place, or on the other rows, is refused."""

    rows: Rows
    table: EmbeddingTable

    @classmethod
    def of(cls, rows: Rows, table: EmbeddingTable) -> RowGradient:
        # zero_grad only asks whether there is one, so its memory is a placeholder. `plain` has the values.
        gradient = _PLACEHOLDER.as_subclass(cls)
        gradient.rows, gradient.table = rows, table
        return gradient

    @property
    def ids(self) -> Tensor:
        return self.rows.ids

    def plain(self) -> Tensor:
        return self.rows.values

    def to_rows(self) -> Rows:
        return Rows.of(self.ids, self.plain().detach().float().reshape(len(self.ids), self.table.dim))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        is_getter = func.__name__ == "__get__"
        name, kwargs = name_of(func).removeprefix("foreach_"), kwargs or {}
        first = next(each for each in tree_leaves((args, kwargs)) if isinstance(each, cls))
        values, keywords = tree_map_only(cls, cls.plain, (args, kwargs))

        if name in _SAME_VALUES or (name in _ON_EACH_ELEMENT and first._keeps_rows(func, args, kwargs)):
            result = func(*values, **keywords)
            return cls.of(Rows.of(first.ids, result), first.table) if isinstance(result, Tensor) else result
        if name in _AS_IT_IS or name in _TO_A_NUMBER or is_getter:
            result = func(*values, **keywords)
            tensors = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
            if name in _AS_IT_IS or all(each.numel() == 1 for each in tensors):
                return result
        # After `grad.data /= count`, Python assigns the same memory again.
        if name == "set" and isinstance(args[1], cls) and values[0].is_set_to(values[1]):
            return None
        if name == "all_reduce" and torch.distributed.get_world_size(kwargs.get("group")) == 1:
            return func(*values, **keywords)
        raise UsageError(
            f"the gradient of the table {first.table.name!r} has only the rows that were looked up, so this "
            f"use of {name} would not give what it does on nn.Embedding. Accumulate with several backward "
            "passes, change rows' gradients in a hook on the module's result, or leave out its parameter"
        )

    def _keeps_rows(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether the operands have the same rows, and all other rows would stay zero."""
        if func.__name__.startswith("_foreach"):
            if not func.__name__.endswith("_") or any(isinstance(each, list | tuple) for each in args[1:]):
                return False
            args = [self], *args[1:]
        for each in tree_leaves((args, kwargs)):
            if isinstance(each, RowGradient):
                if each.table is not self.table or not (each.ids is self.ids or each.ids.equal(self.ids)):
                    return False
            elif isinstance(each, StandIn) or (isinstance(each, Tensor) and each.numel() != 1):
                return False
        zeros, keywords = tree_map_only(
            Tensor,
            lambda each: (
                each.plain().new_zeros(1) if isinstance(each, RowGradient) else each.reshape(()).clone()
            ),
            (args, kwargs),
        )
        result = func(*zeros, **keywords)
        # A NaN is an overflow, which the step refuses.
        return not (result if isinstance(result, Tensor) else zeros[0][0]).abs() > 0

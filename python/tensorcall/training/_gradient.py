"""A table's gradient on one trainer, in the form that PyTorch's tools for gradients can work on."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .._errors import UsageError
from .._torch import distinct_part
from ._stand_in import StandIn
from ._table import EmbeddingTable

# Ids of any shape, and a gradient for each.
Lookup = tuple[Tensor, Tensor]


def concatenate(lookups: Sequence[Lookup], dim: int, device: torch.device | str = "cpu") -> Lookup:
    ids = [each.reshape(-1).to(device, torch.int64) for each, _ in lookups]
    values = [each.reshape(-1, dim).to(device, torch.float32) for _, each in lookups]
    if not lookups:
        return torch.empty(0, dtype=torch.int64, device=device), torch.empty(0, dim, device=device)
    return (ids[0], values[0]) if len(lookups) == 1 else (torch.cat(ids), torch.cat(values))


def copies_of(lookups: Sequence[Lookup]) -> list[Lookup]:
    """For those that outlive their backward pass, since a program may fill the same tensors again."""
    return [(ids.clone(), distinct_part(each).clone().expand(each.shape)) for ids, each in lookups]


def push(table: EmbeddingTable, lookups: Sequence[Lookup], lr: float | None) -> int:
    # A single one is read where it lies, even if it is expanded.
    return table.push(*lookups[0] if len(lookups) == 1 else concatenate(lookups, table.dim), lr=lr)


class Rows:
    """The gradient of each distinct row.

    To add up the lookups here costs more than the whole step, and a push does so anyway. So that is put off
    until `ids` or `values` is used.
    """

    # After an all_reduce among this many ranks, the gradient is the mean of their values.
    ranks = 1
    _sum: Lookup | None = None
    _version_of_sum = -1

    def __init__(self, lookups: Sequence[Lookup], dim: int, device: torch.device) -> None:
        self._lookups, self._dim, self._device = list(lookups), dim, device

    @classmethod
    def of(cls, ids: Tensor, values: Tensor, ranks: int = 1) -> Rows:
        """The ids are distinct already."""
        rows = cls([], 0, values.device)
        rows._sum, rows.ranks = (ids, values), ranks
        return rows

    @property
    def ids(self) -> Tensor:
        return self.add_up()[0]

    @property
    def values(self) -> Tensor:
        return self.add_up()[1]

    def add_up(self) -> Lookup:
        if self._sum is None:
            # The sum may be used again once inference mode is over.
            with torch.inference_mode(False):
                ids, values = concatenate(self._lookups, self._dim, self._device)
                distinct, places = ids.unique(return_inverse=True)  # type: ignore[no-untyped-call]
                total = values.new_zeros(len(distinct), self._dim).index_add_(0, places, values)
            self._sum, self._version_of_sum, self._lookups = (distinct, total), total._version, []
        return self._sum

    def assign(self, other: Rows) -> None:
        self._sum, self._version_of_sum, self._lookups = (other.ids, other.values.clone()), -1, []
        self.ranks = other.ranks

    def lookups(self) -> list[Lookup]:
        """There are none once it has been zeroed in place, or its ids would pile up."""
        if self._sum is None:
            return self._lookups
        return [self._sum] if self.values._version == self._version_of_sum or self.values.any() else []


def name_of(func: Any) -> str:
    """That of one of PyTorch's functions or properties, without underscores at its ends."""
    return getattr(func.__self__, "__name__", "") if func.__name__ == "__get__" else func.__name__.strip("_")


# On each trainer's part, these give the same as on the sum of all.
LINEAR = {"mul", "rmul", "imul", "div", "truediv", "itruediv", "true_divide", "neg", "zero", "nan_to_num"}
_LINEAR_ON_LISTS = {"foreach_mul", "foreach_div", "foreach_zero", "amp_foreach_non_finite_check_and_unscale"}
SAME_VALUES = {"data", "detach", "contiguous", "view", "reshape", "flatten", "to", "cpu", "float"}
# These describe it or test it for overflow, for which the flag is enough.
ON_THE_FLAG = {
    *("size", "numel", "nelement", "dim", "stride", "element_size", "data_ptr", "repr", "requires_grad"),
    *("is_contiguous", "is_floating_point", "is_complex", "empty_like", "zeros_like"),
    *("isfinite", "isnan", "isinf", "unflatten_dense_tensors"),
}


def _number_of(rank: int) -> float:
    """It is as small as a flag, and no simple multiple of another rank's."""
    return math.log(3 + rank) * 2.0**-13


class PartialGradient(StandIn):
    """One trainer's part, where there are several.

    Its one element is a flag, which is NaN after an overflow. That has the same shape on all ranks, so code
    that averages gradients spreads it, and all skip the same steps. Scaling it scales the rows as well.
    Whatever would need the sum of all parts is refused.
    """

    rows: Rows
    table: EmbeddingTable

    # The flag of the table's gradient, of which this may be a scaled copy.
    origin: Tensor

    @classmethod
    def of(cls, flag: Tensor, rows: Rows, table: EmbeddingTable, origin: Tensor) -> PartialGradient:
        gradient = flag.as_subclass(cls)
        gradient.rows, gradient.table, gradient.origin = rows, table, origin
        return gradient

    def on_flag(self, flag: Tensor, rows: Rows | None = None) -> PartialGradient:
        return self.of(flag, rows or self.rows, self.table, self.origin)

    def for_others(self) -> Tensor:
        """What other ranks get of it. Each rank has another number, so the tensor that comes back of all
        these shows `take_combined` how they were combined."""
        flag = self.plain()
        origin = self.origin.to(flag).reshape(flag.shape)
        return torch.where(origin == 0, 1, flag / origin) * _number_of(self.table._agent.rank)

    def take_combined(self, combined: Tensor) -> None:
        """Does to the rows what has made that plain tensor of the flags."""
        self.table._require_chosen_average()
        value, trainers = combined.item(), self.table._trainers
        total, own = sum(map(_number_of, trainers)), _number_of(self.table._agent.rank)
        is_near = partial(math.isclose, value, rel_tol=max(1e-5, 2 * torch.finfo(combined.dtype).eps))
        if not math.isfinite(value) or any(map(is_near, (total / len(trainers), own, self.plain().item()))):
            return
        if value == 0:
            self.rows.values.zero_()
        elif not is_near(total):
            raise UsageError(
                f"this gradient for the table {self.table.name!r} is neither the mean nor the sum of all its "
                "trainers' gradients, so the servers cannot make the same of the rows. Scale the parameter's "
                "grad in place before or after you combine them, or leave out that parameter"
            )
        elif self.table._average or self.rows.ranks > 1:
            self.rows.values.mul_(len(trainers))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.for_others().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = name_of(func)
        first, *others = (each for each in tree_leaves((args, kwargs)) if isinstance(each, cls))
        flags, keywords = tree_map_only(cls, cls.plain, (args, kwargs or {}))
        is_subject = not others and bool(args) and args[0] is first

        if (name in SAME_VALUES and is_subject) or (name == "view_as" and args[0] is first):
            return first.on_flag(func(*flags, **keywords))
        if name in ON_THE_FLAG or func.__name__ == "__get__":
            return func(*flags, **keywords)
        # What an agent has gathered includes this rank's own.
        if name == "stack":
            flags, keywords = tree_map_only(cls, cls.for_others, (args, kwargs or {}))
            return func(*flags, **keywords)
        if name in ("cat", "concat", "flatten_dense_tensors") and args and "out" not in keywords:
            from ._flat_gradients import FlatGradients

            if all(each.dim() == 1 or name == "flatten_dense_tensors" for each in flags[0]):
                flat = func(*flags, **keywords)
                return (
                    first.on_flag(flat)
                    if flat.is_set_to(first.plain().view(-1))
                    else FlatGradients.of(flat, args[0])
                )
        if (name in LINEAR or name == "clone") and is_subject:
            flag, values = func(*flags, **keywords), func(first.rows.values, *flags[1:], **keywords)
            rows = Rows.of(first.rows.ids, values, first.rows.ranks)
            return first if flag is flags[0] else first.on_flag(flag, rows)
        if name in _LINEAR_ON_LISTS and func.__name__.endswith("_"):
            func([each.rows.values for each in (first, *others)], *flags[1:], **keywords)
            return func(*flags, **keywords)
        if name == "copy" and len(args) > 1 and args[0] is first:
            if not others:
                first.take_combined(args[1])
            elif others[0].table is first.table:
                first.rows.assign(others[0].rows)
            else:
                first.refuse("a copy from another table's gradient")
            func(*flags, **keywords)
            return first
        # After `grad.data /= count`, Python assigns the same rows again.
        if name == "set" and others and others[0].rows is first.rows:
            return None
        if name == "all_reduce" and is_subject and first.take_part_in_reduction(**keywords):
            return func(*flags, **keywords)
        return first.refuse(func.__name__)

    def refuse(self, operation: str) -> NoReturn:
        raise UsageError(
            f"{operation} needs the whole gradient of the table {self.table.name!r}, but each of its "
            "trainers has only a part. To clip or measure gradients, leave out the parameter of "
            "training.Embedding"
        )

    def take_part_in_reduction(self, op: Any, group: Any, **_: Any) -> bool:
        """The servers do the adding, so only the factor is noted."""
        self.table._require_chosen_average()
        is_sum = op == torch.distributed.ReduceOp.SUM
        if not is_sum and op != torch.distributed.ReduceOp.AVG:
            return False
        self.rows.ranks = torch.distributed.get_world_size(group)
        self.rows.values.mul_(self.rows.ranks if is_sum else 1)
        return True

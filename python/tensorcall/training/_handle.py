"""The parameter that stands for a table in a model."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .._errors import UsageError
from .._torch import _SMALL_TYPES
from ._gradient import Lookup, PartialGradient, Rows, copies_of
from ._guarded import USE_OF_VALUE, Guarded
from ._row_gradient import RowGradient
from ._table import EmbeddingTable

# The handle's value, and that of its gradient's flag. It is too small to matter in a norm, and exact in every
# dtype. It is not zero, so that a write of zeros shows, and so does a penalty on the parameters.
MARK = 2.0**-14
# With three dimensions, an operation that would broadcast it over a weight matrix fails.
_SHAPE = (1, 1, 1)
# A larger table is copied into a trainer's memory only on request.
_MOST_BYTES_TO_COPY = 4 << 30

HOW_TO_TRAIN = (
    "To train it, give the parameter of its Embedding to an optimizer of PyTorch's, or make the Embedding "
    "with auto_step=True for a step of the table's own in each backward pass"
)

_flag: Any = vars(torch._C.TensorBase)["grad"]
_data: Any = vars(torch._C.TensorBase)["data"]


class Handle(Guarded, nn.Parameter):
    """Through this, PyTorch's ways to freeze, clear, unscale and clip reach the table.

    Autograd and DistributedDataParallel see a gradient of one element, the flag. Python sees that of the
    rows: a RowGradient if the table has one trainer, and otherwise a PartialGradient.
    """

    table: EmbeddingTable
    auto_step: bool | None
    persistent: bool | None
    lr: float | None = None
    follows_rate = False
    # Whether the module was in eval mode at its last lookup that needed a gradient.
    is_evaluating = False
    # Whether the program has read `grad`, and whether a backward pass has stepped, while `steps_unasked`.
    was_gradient_read = False
    has_stepped_unasked = False
    row_hooks: OrderedDict[int, Callable[[Tensor], Tensor | None]]
    # What waits for `Embedding.step`.
    collected: list[Lookup]
    # The handles of this table in its optimizer, this one among them, which have one gradient as tied weights
    # do. It is empty until an optimizer has been given this one.
    tied: Sequence[Handle] = ()
    on_gradient: Callable[[], None]
    rows: Rows | None = None
    # The gradient, while the optimizer steps the other parameters.
    _hidden: tuple[Tensor | None, Rows | None] | None = None

    @classmethod
    def for_table(cls, table: EmbeddingTable, auto_step: bool | None, persistent: bool | None) -> Handle:
        handle = cls(torch.full(_SHAPE, MARK))
        handle.table, handle.auto_step, handle.persistent, handle.collected = table, auto_step, persistent, []
        handle.row_hooks = OrderedDict()
        return handle

    @property
    def is_frozen(self) -> bool:
        """Each step asks several times, and `requires_grad` would take the long way round through Guarded."""
        with torch._C.DisableTorchFunctionSubclass():
            return not self.requires_grad

    @property
    def steps_with_optimizer(self) -> bool:
        return self.auto_step is None and bool(self.tied)

    @property
    def steps_unasked(self) -> bool:
        """Neither an optimizer nor `auto_step` says when the table steps."""
        return self.auto_step is None and not self.tied

    @property
    def has_own_optimizer(self) -> bool:
        return self.table._has_own_optimizer or self.lr is not None

    @property
    def data(self) -> Tensor:
        data: Tensor = _data.__get__(self)
        return data

    @data.setter
    def data(self, value: Tensor) -> None:
        # After `data -= update`, Python assigns the same memory again. A conversion is no write either.
        if value.data_ptr() != self.data_ptr() and (value.dtype, value.device) == (self.dtype, self.device):
            self.check("assignment")
        _data.__set__(self, value)

    def check(self, name: str) -> None:
        """The value would not show every write: an earlier copy has the same, and so has another table's."""
        if name == USE_OF_VALUE:
            raise UsageError(
                f"this uses the value of the parameter that stands for the table {self.table.name!r}, as a "
                "penalty on all parameters or their norm does. It has none of the rows: leave it out, or use "
                "the rows looked up"
            )
        # With `auto_step` its gradient is zero, so an update that is written by hand passes it by.
        if self.auto_step is None or name not in ("add", "sub"):
            raise UsageError(
                f"this {name} would write to the parameter that stands for the table {self.table.name!r}, "
                "which does not reach its rows. Leave that parameter out. Train the table with an optimizer "
                "of PyTorch's, and set its rows with init_std, assign or load_state_dict"
            )

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        registration = RemovableHandle(self.row_hooks)
        self.row_hooks[registration.id] = hook
        return registration

    def run_hooks(self, lookups: list[Lookup]) -> list[Lookup]:
        """The program's hooks are given the gradient of the rows, and not the flag."""
        if not lookups:
            return lookups
        if len(self.tied) > 1:
            raise UsageError(
                f"several modules use the table {self.table.name!r}, so a hook on the parameter of one would "
                "see only a part of its gradient. Use one module, or change the gradient after the pass"
            )
        rows = Rows(lookups, self.table.dim, self.device)
        for hook in list(self.row_hooks.values()):
            gradient = RowGradient.of(rows, self.table)
            result = hook(gradient)
            rows = self._rows_of(gradient if result is None else result)
        return [(rows.ids, rows.values)]

    def _rows_of(self, gradient: Tensor) -> Rows:
        if not isinstance(gradient, RowGradient) or gradient.table is not self.table:
            raise UsageError(
                f"the gradient of the table {self.table.name!r} has the rows that were looked up, and can be "
                "replaced only by one that was computed from it, or from an earlier one"
            )
        return gradient.to_rows()

    @property
    def grad(self) -> Tensor | None:
        if self.steps_unasked and not self.is_frozen:
            if self.has_stepped_unasked:
                raise UsageError(
                    f"the table {self.table.name!r} has stepped in the backward pass, so it has no gradient "
                    f"to use or to clear. {HOW_TO_TRAIN}"
                )
            self.was_gradient_read = True
        flag: Tensor | None = _flag.__get__(self)
        if flag is None or not self.steps_with_optimizer:
            return flag
        if self.table._has_one_trainer:
            return flag if self.rows is None else RowGradient.of(self.rows, self.table)
        return PartialGradient.of(flag, self.rows or Rows([], self.table.dim, self.device), self.table, flag)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if isinstance(value, PartialGradient):
            _flag.__set__(self, value.plain())
            self.rows = value.rows
        elif value is None or (value.shape == _SHAPE and (self.rows is None or not value.any())):
            _flag.__set__(self, value)
            self.rows = None
        elif value.shape == _SHAPE and not self.table._has_one_trainer:
            if isinstance(own := self.grad, PartialGradient):
                own.take_combined(value)
            _flag.__set__(self, value)
        # A mean over one trainer gives the same values back, without their ids.
        elif isinstance(value, RowGradient) or self.rows is None or not value.equal(self.rows.values):
            self.rows = self._rows_of(value)
            if _flag.__get__(self) is None:
                _flag.__set__(self, torch.full_like(self, MARK))

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def accumulate(self, lookups: Sequence[Lookup]) -> None:
        self.on_gradient()
        earlier = [each.rows for each in self.tied if each.rows is not None and each.rows.lookups()]
        lookups = [*(each for rows in earlier for each in rows.lookups()), *copies_of(lookups)]
        for each in self.tied:
            each.rows = None
        if any(ids.numel() for ids, _ in lookups):
            self.rows = Rows(lookups, self.table.dim, self.device)
            if earlier:
                self.rows.ranks = earlier[0].ranks
                # Otherwise its memory would grow with each pass.
                self.rows.add_up()

    def gradient_to_push(self) -> list[Lookup]:
        if self.rows is None:
            return []
        if self.table._average or self.rows.ranks == 1:
            return self.rows.lookups()
        return [(ids, values / self.rows.ranks) for ids, values in self.rows.lookups()]

    @property
    def is_hidden(self) -> bool:
        return self._hidden is not None

    def hide_gradient(self) -> None:
        self._hidden = _flag.__get__(self), self.rows
        self.grad = None

    def show_gradient(self) -> None:
        if self._hidden is not None:
            (flag, self.rows), self._hidden = self._hidden, None
            _flag.__set__(self, flag)

    def begin_lookup(self) -> None:
        # If the optimizer failed while it was hidden, it has been pushed, and zero_grad could not reach it.
        self._hidden = None
        if not abs(self.item() / MARK - 1) < 0.01:
            raise UsageError(
                f"the parameter that stands for the table {self.table.name!r} was written to, which does not "
                "reach its rows. Leave it out, and set the rows with init_std, assign or load_state_dict"
            )

    def convert(self, function: Callable[[Tensor], Tensor]) -> None:
        flag = _flag.__get__(self)
        with torch.no_grad(), torch._C.DisableTorchFunctionSubclass():
            converted = torch.full_like(function(_data.__get__(self)), MARK)
            _flag.__set__(self, None)
            _data.__set__(self, converted)
            _flag.__set__(self, None if flag is None else flag.to(converted))
        if self.rows is not None:
            self.rows = Rows.of(self.rows.ids, self.rows.values.to(self.device), self.rows.ranks)

    def read(self, which: str) -> dict[str, Tensor]:
        size = 4 * self.table.rows * self.table.dim
        if size > _MOST_BYTES_TO_COPY and not self.persistent:
            raise UsageError(
                f"the table {self.table.name!r} has {size / 2**30:.1f} GiB, and is not copied here unasked. "
                "Make its Embedding with persistent=True to allow that, or leave it out of state_dict with "
                "persistent=False and call the table's save"
            )
        return self.table._state(which)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return nn.Parameter(self.read("weight")["weight"].to(self.device, self.dtype), self.requires_grad)

    def plain(self) -> nn.Parameter:
        return nn.Parameter(super().plain().detach(), self.requires_grad)


# A list of a model's parameters or gradients can be sent, with no need for pickle.
_SMALL_TYPES[Handle] = lambda handle: ("same", (handle.plain(),))
_SMALL_TYPES[RowGradient] = lambda gradient: ("same", (gradient.plain(),))
_SMALL_TYPES[PartialGradient] = lambda gradient: ("same", (gradient.for_others(),))

"""An embedding table as a module of PyTorch's."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._errors import UsageError
from ._arguments import optional_number
from ._backward import look_up, watch_gradient
from ._gradient import push
from ._guarded import USE_OF_VALUE, Guarded
from ._handle import Handle
from ._models import leaves_out_tables
from ._optimizers import watch_optimizers
from ._table import EmbeddingTable

_NO_WEIGHT = (
    "training.Embedding has no weight, since its rows are on the table's servers. Use the table's pull and "
    "assign, or the module's state_dict and requires_grad_"
)

watch_optimizers()


class Embedding(nn.Module):
    """Replaces `nn.Embedding` with an `EmbeddingTable`, whose servers hold the rows and run their optimizer.

    The module has one small parameter, `handle`, which represents the table and is named "weight". If you
    give it to an optimizer, the table steps whenever that optimizer does. Otherwise the table steps at the
    end of each backward pass, provided that it has its own `optimizer` or `lr` and the pass trains nothing
    else. Any other backward pass raises UsageError.
    """

    def __init__(
        self, table: EmbeddingTable, *, auto_step: bool | None = None, persistent: bool | None = None
    ) -> None:
        """
        Args:
            auto_step: Whatever an optimizer does, the table steps at the end of each backward pass if this is
                True, and collects gradients until `step` if it is False.
            persistent: Whether `state_dict` has the rows. By default it does, and refuses over 4 GiB.
        """
        super().__init__()
        self.table = table
        self.num_embeddings = table.rows
        self.embedding_dim = table.dim
        handle = Handle.for_table(table, auto_step, None if persistent is None else bool(persistent))
        self._parameters["weight"] = handle
        watch_gradient(handle)

    @property
    def handle(self) -> Handle:
        """The parameter that represents the table. There is no attribute `weight`, which a program would
        mistake for the rows."""
        return cast("Handle", self._parameters["weight"])

    @property
    def lr(self) -> float | None:
        """If not None, it replaces the learning rate of the table and of the optimizer."""
        return self.handle.lr

    @lr.setter
    def lr(self, value: float | None) -> None:
        self.handle.lr = optional_number(value, "lr")

    @property
    def auto_step(self) -> bool | None:
        """The constructor's `auto_step`."""
        return self.handle.auto_step

    @auto_step.setter
    def auto_step(self, value: bool | None) -> None:
        self.handle.auto_step = value

    @torch._disable_dynamo  # type: ignore[attr-defined]
    def forward(self, ids: Tensor) -> Tensor:
        """Returns the table's row for each id."""
        handle: Tensor = self.handle
        if not isinstance(handle, Handle):
            raise UsageError(
                f"the parameter that stands for the table {self.table.name!r} was replaced, as FSDP, "
                "DataParallel and functional_call do. Keep this module out of their reach"
            )
        with torch._C.DisableTorchFunctionSubclass():
            handle.begin_lookup()
            is_training, dtype = handle.requires_grad and torch.is_grad_enabled(), handle.dtype
        if is_training:
            handle.is_evaluating = not self.training
        wrapper = DistributedDataParallel._active_ddp_module
        if is_training and wrapper is not None and wrapper.process_group.size() > 1:
            self.table._require_chosen_average()
            if self.table._average and _counts_joined_ranks(wrapper):
                raise UsageError(
                    f"under join, this model divides its gradients by the number of all ranks, while the "
                    f"table {self.table.name!r} takes the mean of the trainers that have not left. Pass "
                    "divide_by_initial_world_size=False to join"
                )
        return look_up(handle, ids).to(dtype)

    def step(self) -> int:
        """Pushes the gradients that have been collected, even if there are none. Returns how many trainers
        took part."""
        if self.handle.steps_with_optimizer:
            raise UsageError(
                f"the table {self.table.name!r} steps with its optimizer. To step it yourself, make its "
                "Embedding with auto_step=False"
            )
        lookups, self.handle.collected = self.handle.collected, []
        return push(self.table, lookups, self.lr)

    def reset_parameters(self) -> None:
        """Raises UsageError, so that code which initialises every module again does not silently skip the
        table."""
        raise UsageError(
            f"reset_parameters cannot draw new rows for the table {self.table.name!r}, which all ranks "
            "share. Leave this module out, and call the table's reset for its initial rows, or its assign"
        )

    def extra_repr(self) -> str:
        return f"{self.table.name!r}, {self.num_embeddings}, {self.embedding_dim}"

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError(_NO_WEIGHT)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise UsageError(_NO_WEIGHT)
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Embedding:
        """A copy must not follow the table, so it is an `nn.Embedding` with the rows as they are now."""
        local = nn.Embedding(self.num_embeddings, self.embedding_dim, device="meta")
        local.weight = copy.deepcopy(self.handle, memo)
        return local.train(self.training)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Embedding:
        # PyTorch's own might replace the handle, and would round the rows' gradient.
        self.handle.convert(fn)
        for child in self.children() if recurse else ():
            child._apply(fn)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if leaves_out_tables.get():
            destination._metadata[prefix[:-1]]["is_left_out"] = True
        elif self.handle.persistent is not False:
            rows = self.handle.read("weight")["weight"]
            # `into` writes to memory directly, and looks for this mark.
            vars(rows.untyped_storage())["_tensorcall_copy_of_table"] = True
            destination[prefix + "weight"] = Guarded.of(rows, partial(_refuse_write, self.table.name))

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        key, shape = prefix + "weight", (self.num_embeddings, self.embedding_dim)
        is_kept = self.handle.persistent is not False
        unexpected_keys += [
            each for each in state_dict if each.startswith(prefix) and (each != key or not is_kept)
        ]
        if not is_kept or (key not in state_dict and local_metadata.get("is_left_out")):
            return
        weight = state_dict.get(key)
        if weight is None:
            missing_keys.append(key)
        elif isinstance(weight, Tensor) and weight.shape == self.handle.shape:
            error_msgs.append(
                f"this {key} only stands for the table {self.table.name!r}, and has none of its rows. "
                "Save the model's state_dict in place of its parameters, or leave out this key"
            )
        elif not isinstance(weight, Tensor) or weight.shape != shape:
            error_msgs.append(
                f"size mismatch for {key}: the table {self.table.name!r} needs a tensor of shape {shape}"
            )
        else:
            self.table._load_state("weight", {"weight": weight.detach().cpu().float()})


def _counts_joined_ranks(wrapper: Any) -> bool:
    join = wrapper._join_config
    return bool(join.enable and not join.throw_on_early_termination and wrapper._divide_by_initial_world_size)


def _refuse_write(table: str, operation: str) -> None:
    if operation != USE_OF_VALUE:
        raise UsageError(
            f"this is a copy of the rows of the table {table!r}, so {operation} would not reach them. Change "
            "a clone of it, and give that to load_state_dict"
        )


Embedding.__module__ = "tensorcall.training"

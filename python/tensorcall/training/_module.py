"""An embedding table as a module of PyTorch's."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import Tensor, nn

from ._table import EmbeddingTable


class Embedding(nn.Module):
    """Stands in for `nn.Embedding`. It has no parameters: the table's servers run its optimizer.

    Attributes:
        lr: If not None, it replaces the table's learning rate.
    """

    def __init__(self, table: EmbeddingTable, *, auto_step: bool = True) -> None:
        """With `auto_step`, each backward pass that reaches this module ends by calling `step`."""
        super().__init__()
        self.table = table
        self.num_embeddings = table.rows
        self.embedding_dim = table.dim
        self.auto_step = auto_step
        self.lr: float | None = None
        self._gradients = _Gradients()
        # Ids cannot require a gradient, and a backward pass goes only where something does.
        self._anchor = torch.empty(0, requires_grad=True)

    def forward(self, ids: Tensor) -> Tensor:
        rows: Tensor = _Lookup.apply(self._anchor, self, ids)  # type: ignore[no-untyped-call]
        return rows

    def step(self) -> int:
        """Pushes the gradients since the last step, even if there are none. Returns how many trainers took part."""
        return self.table.push(*self._gradients.take(self.embedding_dim), lr=self.lr)

    def extra_repr(self) -> str:
        return f"{self.table.name!r}, {self.num_embeddings}, {self.embedding_dim}"

    def _receive(self, ids: Tensor, gradients: Tensor) -> None:
        backward_pass = torch._C._current_graph_task_id() if self.auto_step else None
        if self._gradients.add(ids, gradients, backward_pass) and self.auto_step:
            torch.autograd.Variable._execution_engine.queue_callback(self.step)


class _Gradients:
    """Those of one step. A backward pass has a thread for each device."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lookups: list[tuple[Tensor, Tensor]] = []
        self._pass: int | None = None

    def add(self, ids: Tensor, gradients: Tensor, backward_pass: int | None) -> bool:
        """Returns whether they are the first of their pass."""
        with self._lock:
            is_first = backward_pass != self._pass
            self._pass = backward_pass
            self._lookups.append((ids, gradients))
        return is_first

    def take(self, dim: int) -> tuple[Tensor, Tensor]:
        with self._lock:
            lookups, self._lookups = self._lookups, []
        if len(lookups) == 1:
            return lookups[0]
        all_ids = [torch.empty(0, dtype=torch.int64), *(ids.cpu().reshape(-1) for ids, _ in lookups)]
        gradients = [torch.empty(0, dim), *(each.cpu().reshape(-1, dim) for _, each in lookups)]
        return torch.cat(all_ids), torch.cat(gradients)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, anchor: Tensor, module: Embedding, ids: Tensor) -> Any:
        context.module = module
        context.save_for_backward(ids)
        return module.table.pull(ids)

    @staticmethod
    def backward(context: Any, gradients: Tensor) -> tuple[None, None, None]:
        (ids,) = context.saved_tensors
        # A loader may fill the same tensor again before a step that comes later.
        context.module._receive(ids if context.module.auto_step else ids.clone(), gradients.detach())
        return None, None, None


Embedding.__module__ = "tensorcall.training"

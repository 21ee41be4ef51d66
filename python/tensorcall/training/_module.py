"""An embedding table as a module of PyTorch's."""

from __future__ import annotations

import threading
import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ._table import EmbeddingTable

# A backward pass has a thread for each device.
_lock = threading.Lock()
# By table and pass. Each pass owns its own, so those of one that fails go with it.
_passes: weakref.WeakValueDictionary[tuple[int, int], _Gradients] = weakref.WeakValueDictionary()


class Embedding(nn.Module):
    """Stands in for `nn.Embedding`. It has no parameters: the table's servers run its optimizer.

    Attributes:
        lr: If not None, it replaces the table's learning rate.
    """

    def __init__(self, table: EmbeddingTable, *, auto_step: bool = True) -> None:
        """With `auto_step`, each backward pass that reaches this module ends with a step of the table."""
        super().__init__()
        self.table = table
        self.num_embeddings = table.rows
        self.embedding_dim = table.dim
        self.auto_step = auto_step
        self.lr: float | None = None
        self._gradients = _Gradients()
        # It follows the model's dtype.
        self._like: Tensor
        self.register_buffer("_like", torch.empty(0), persistent=False)
        # Ids cannot require a gradient, and a backward pass goes only where something does.
        self._anchor = torch.empty(0, requires_grad=True)

    def forward(self, ids: Tensor) -> Tensor:
        rows: Tensor = _Lookup.apply(self._anchor, self, ids)
        return rows.to(self._like.dtype)

    def requires_grad_(self, requires_grad: bool = True) -> Embedding:
        """With False, backward passes leave the table alone."""
        self._anchor.requires_grad_(requires_grad)
        return self

    def step(self) -> int:
        """Pushes the gradients that have not been pushed, even if there are none. Returns how many trainers
        took part."""
        gradients, self._gradients = self._gradients, _Gradients()
        return self._push(gradients)

    def extra_repr(self) -> str:
        return f"{self.table.name!r}, {self.num_embeddings}, {self.embedding_dim}"

    def _receive(self, ids: Tensor, gradients: Tensor) -> None:
        if not self.auto_step:
            # A loader may fill the same tensor again before the step.
            return self._gradients.append((ids.clone(), gradients))
        with _lock:
            fresh = _Gradients()
            own = _passes.setdefault((id(self.table), torch._C._current_graph_task_id()), fresh)
            own.append((ids, gradients))
        if own is fresh:
            torch.autograd.Variable._execution_engine.queue_callback(partial(self._end_pass, own))
        return None

    def _end_pass(self, lookups: _Gradients) -> None:
        self._push(lookups)

    def _push(self, lookups: _Gradients) -> int:
        if len(lookups) == 1:
            return self.table.push(*lookups[0], lr=self.lr)
        dim = self.embedding_dim
        ids = [torch.empty(0, dtype=torch.int64), *(each.cpu().reshape(-1) for each, _ in lookups)]
        gradients = [torch.empty(0, dim), *(each.cpu().reshape(-1, dim) for _, each in lookups)]
        return self.table.push(torch.cat(ids), torch.cat(gradients), lr=self.lr)


class _Gradients(list[tuple[Tensor, Tensor]]):
    """The ids and the gradients of each lookup. Unlike a list, it can be referred to weakly."""


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, anchor: Tensor, module: Embedding, ids: Tensor) -> Any:
        context.module = module
        context.save_for_backward(ids)
        return module.table.pull(ids)

    @staticmethod
    def backward(context: Any, gradients: Tensor) -> tuple[None, None, None]:
        (ids,) = context.saved_tensors
        context.module._receive(ids, gradients.detach())
        return None, None, None


Embedding.__module__ = "tensorcall.training"

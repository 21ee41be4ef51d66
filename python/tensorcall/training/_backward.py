"""Takes the gradients of lookups from a backward pass to a table's handle, or to its servers."""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .._errors import UsageError
from .._torch import distinct_part
from ._gradient import Lookup, copies_of, push
from ._graph import leaves_of_this_pass
from ._guarded import USE_OF_VALUE
from ._handle import HOW_TO_TRAIN, MARK, Handle
from ._table import EmbeddingTable

# A backward pass has a thread for each device.
_lock = threading.RLock()
# By the engine's number. The engine owns each, so the gradients of a pass that fails go with it.
_passes: weakref.WeakValueDictionary[int, _Pass] = weakref.WeakValueDictionary()
_thread = threading.local()


class _Pass:
    def __init__(self) -> None:
        self.arrived: defaultdict[Handle, list[Lookup]] = defaultdict(list)
        # Those whose gradient has been computed but not accumulated, as under torch.autograd.grad.
        self.computed: set[Handle] = set()
        # For the tables that do not step with an optimizer.
        self.due: defaultdict[Handle, list[Lookup]] = defaultdict(list)
        self.is_scaled = False
        self.is_over = False

    def end(self) -> None:
        with _lock:
            self.is_over = True
        for handle in self.computed:
            raise UsageError(
                f"torch.autograd.grad cannot return the gradient of the table {handle.table.name!r}. Leave "
                "out the parameter of training.Embedding, or ask for the gradient of that module's result"
            )
        for handle in self.due if self.is_scaled else ():
            raise UsageError(
                f"these gradients were scaled by a GradScaler, which cannot unscale those of the table "
                f"{handle.table.name!r}. Give the parameter of its Embedding to the optimizer, as "
                "model.parameters() does, and do not set auto_step"
            )
        for handle in self.due:
            _require_intent_to_train(handle)
        steps: defaultdict[EmbeddingTable, list[Handle]] = defaultdict(list)
        for handle, lookups in self.due.items():
            handle.has_stepped_unasked = handle.steps_unasked
            if handle.auto_step or handle.steps_unasked:
                steps[handle.table].append(handle)
            else:
                handle.collected += copies_of(lookups)
        for table, handles in steps.items():
            push(table, [each for handle in handles for each in self.due[handle]], handles[-1].lr)


def _require_intent_to_train(handle: Handle) -> None:
    """No optimizer's step follows this pass, and in these cases nn.Embedding would be left as it is."""
    if handle.is_evaluating:
        raise UsageError(
            f"this backward pass would train the table {handle.table.name!r}, whose Embedding is in eval "
            "mode. To leave the table as it is, use torch.autograd.grad or requires_grad_(False). To train "
            "it, call train() on the Embedding"
        )
    if handle.steps_unasked and (doubt := _reason_not_to_step(handle)):
        raise UsageError(
            f"no optimizer has the parameter of the table {handle.table.name!r}, and {doubt}. To freeze the "
            f"table, call requires_grad_(False) on its Embedding. {HOW_TO_TRAIN}"
        )


def _reason_not_to_step(handle: Handle) -> str | None:
    """The program may mean to freeze the table by leaving it out, or to update it by hand."""
    if not handle.has_own_optimizer:
        return "the table was given no optimizer or lr of its own"
    if handle.was_gradient_read:
        return "the program reads or clears its grad, which a step in the backward pass would use up first"
    if any(not isinstance(each, Handle) or each.steps_with_optimizer for each in leaves_of_this_pass()):
        return "this backward pass reaches other parameters or a reentrant checkpoint"
    return None


def _current_pass() -> _Pass:
    number = torch._C._current_graph_task_id()
    with _lock:
        own = _passes.get(number)
        if own is None:
            own = _passes[number] = _Pass()
            torch.autograd.Variable._execution_engine.queue_callback(_remember(partial(_Pass.end, own)))
        return own


def _remember(end: partial[None]) -> partial[None]:
    # The callback stands for the pass, since a traceback may keep a pass alive that has failed.
    if _outermost_pass() is None:
        _thread.end = weakref.ref(end)
    return end


def _outermost_pass() -> _Pass | None:
    """Reentrant checkpointing runs passes within a pass, and the rows must not change before all are done."""
    end = getattr(_thread, "end", lambda: None)()
    return None if end is None or end.args[0].is_over else end.args[0]


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, handle: Handle, ids: Tensor) -> Any:
        context.handle = handle
        context.save_for_backward(ids)
        return handle.table.pull(ids)

    @staticmethod
    def backward(context: Any, gradients: Tensor) -> tuple[Tensor, None]:
        (ids,) = context.saved_tensors
        with _lock:
            _current_pass().arrived[context.handle].append((ids, gradients.detach()))
        with torch._C.DisableTorchFunctionSubclass():
            return torch.zeros_like(context.handle), None


def look_up(handle: Handle, ids: Tensor) -> Tensor:
    if torch._C._current_graph_task_id() != -1:
        # A checkpoint is being computed again, and this is the only sight of the pass that does so.
        _current_pass()
    rows: Tensor = _Lookup.apply(handle, ids)
    return rows


def watch_gradient(handle: Handle) -> None:
    Tensor.register_hook(handle, partial(_on_computed, weakref.ref(handle)))  # type: ignore[no-untyped-call]
    handle.register_post_accumulate_grad_hook(_on_accumulated)  # type: ignore[no-untyped-call]


def _on_computed(reference: weakref.ref[Handle], gradient: Tensor | None) -> Tensor | None:
    handle = reference()
    if handle is None or gradient is None or handle.is_frozen:
        return None
    # A NaN is an overflow that has come through a term such as 0 * parameter.sum().
    if abs(gradient.item()) > 0:
        handle.check(USE_OF_VALUE)
    own = _current_pass()
    own.computed.add(handle)
    if handle.row_hooks:
        own.arrived[handle] = handle.run_hooks(own.arrived[handle])
    if not handle.steps_with_optimizer:
        return None
    if torch.is_grad_enabled():
        raise UsageError(
            f"the gradient of the table {handle.table.name!r} cannot be differentiated by create_graph. "
            "Use torch.autograd.grad for the tensors whose gradients need a graph"
        )
    return (
        gradient + MARK + sum((0 * distinct_part(each).sum()).to(gradient) for _, each in own.arrived[handle])
    )


def _on_accumulated(handle: Handle) -> None:
    with _lock:
        own = _current_pass()
        own.computed.discard(handle)
        lookups = own.arrived.pop(handle, [])
        # It may have been frozen since the lookup.
        if handle.is_frozen:
            return
        if handle.steps_with_optimizer:
            handle.accumulate(lookups)
        elif lookups:
            (_outermost_pass() or own).due[handle] += lookups


def _note_scaling(gradient: Tensor) -> None:
    _current_pass().is_scaled = True


def _watch_scalers() -> None:
    """Nothing in a gradient shows that it is scaled, and GradScaler has no hook."""
    scale = torch.amp.GradScaler.scale

    @wraps(scale)
    def watched_scale(self: torch.amp.GradScaler, outputs: Any) -> Any:
        scaled = scale(self, outputs)
        for each in tree_leaves(scaled) if self.is_enabled() else ():
            if isinstance(each, Tensor) and each.requires_grad:
                each.register_hook(_note_scaling)  # type: ignore[no-untyped-call]
        return scaled

    torch.amp.GradScaler.scale = watched_scale  # type: ignore[method-assign]


_watch_scalers()

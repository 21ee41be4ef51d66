"""Replaces `torch.distributed.optim.DistributedOptimizer`."""

import threading
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ._calling import Started
from ._compiling import never_compiled
from ._contexts import this_thread
from ._grad_swap import GradSwap
from ._worker import UNSET_TIMEOUT, current
from .rpc import RRef

__all__ = ["DistributedOptimizer"]

_stepping = threading.Lock()


class DistributedOptimizer:
    """Makes `optimizer_class(parameters, *args, **kwargs)` on each worker that owns some of the
    parameters."""

    @never_compiled
    def __init__(
        self,
        optimizer_class: type[torch.optim.Optimizer],
        params_rref: Iterable[RRef[Any]],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        by_owner = defaultdict(list)
        for parameter in params_rref:
            by_owner[parameter.owner().id].append(parameter)
        calls = [
            Started(current(), owner, _make, (optimizer_class, each, args, kwargs), None, UNSET_TIMEOUT)
            for owner, each in by_owner.items()
        ]
        self.remote_optimizers: list[RRef[_Local]] = [call.finish() for call in calls]

    @never_compiled
    def step(self, context_id: int) -> None:
        """Applies the context's gradients on all owners, and waits for them. On one owner, steps take
        turns."""
        worker = current()
        outer, this_thread.context = this_thread.context, worker.contexts.find(context_id)
        calls = []
        try:
            for each in self.remote_optimizers:
                if not each.is_owner():
                    calls.append(Started(worker, each._reference, "step", None, None, UNSET_TIMEOUT))
            for each in self.remote_optimizers:
                if each.is_owner():
                    each.local_value().step()
        finally:
            this_thread.context = outer
            for call in calls:
                call.future.wait()
        for call in calls:
            call.finish()


class _Local:
    def __init__(self, parameters: list[Tensor], optimizer: torch.optim.Optimizer) -> None:
        self._parameters = parameters
        self.optim = optimizer

    def step(self) -> None:
        swap = GradSwap(this_thread.context, self._parameters)
        try:
            swap.load(copies=False)
            with _stepping:
                self.optim.step()
        finally:
            swap.restore()


def _make(optimizer_class: Any, references: list[RRef[Tensor]], args: Any, kwargs: Any) -> RRef[_Local]:
    parameters = [reference.local_value() for reference in references]
    return RRef(_Local(parameters, optimizer_class(parameters, *args, **kwargs)))

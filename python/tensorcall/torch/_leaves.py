"""Where one worker's share of a backward pass puts the gradients of its leaves: in the context, and not in
`.grad`.

Most are taken from the engine just before it would accumulate them, so that concurrent passes can share a
leaf. But hooks that run after that, and DistributedDataParallel, read and write `.grad`. For those, it holds
the context's gradient for as long as they may look.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ._contexts import Context
from ._data_parallel import replicas_of
from ._grad_swap import GradSwap

Gradients = Sequence[Tensor | None]


class Leaves:
    """For one run of the engine, on one thread. Concurrent passes share nodes, and so call each other's
    hooks: `is_running` says whether the calling thread runs this one."""

    def __init__(self, context: Context, is_running: Callable[[], bool]) -> None:
        self._context = context
        self._is_running = is_running
        self._hooks: list[RemovableHandle] = []
        self._diverted: list[tuple[Tensor, Tensor]] = []
        # The first lasts for the whole run, and the others for the hooks of one node.
        self._replicated: GradSwap | None = None
        self._hooked: list[GradSwap] = []
        self._has_bucket_views = False

    def attach(self, accumulators: Sequence[Any]) -> None:
        replicas = replicas_of(node.variable for node in accumulators)
        # A replica also sets the gradients of the parameters that only other ranks have used.
        replicated = {id(each): each for replica in replicas for each in replica.parameters()}
        if replicated:
            self._has_bucket_views = any(replica.gradient_as_bucket_view for replica in replicas)
            self._replicated = GradSwap(self._context, replicated.values())
            self._replicated.load(copies=True)
        for node in accumulators:
            if id(leaf := node.variable) in replicated:
                continue
            if leaf._post_accumulate_grad_hooks or _has_post_hooks(node):
                self._hooks.append(node.register_prehook(partial(self._swap_in, leaf)))
                self._hooks.append(node.register_hook(self._swap_out))
            else:
                self._hooks.append(node.register_prehook(partial(self._divert, leaf)))

    def store(self) -> None:
        """After a run that has succeeded."""
        if self._replicated:
            # The next pass overwrites the buckets.
            self._replicated.store(copies=self._has_bucket_views)
        self._add_diverted()

    def detach(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        while self._hooked:
            self._hooked.pop().restore()
        if self._replicated:
            self._replicated.restore()
        self._diverted = []

    def _swap_in(self, leaf: Tensor, _: Gradients) -> None:
        if self._is_running():
            self._hooked.append(swap := GradSwap(self._context, [leaf]))
            swap.load(copies=True)

    def _swap_out(self, *_: Gradients) -> None:
        if self._is_running():
            self._hooked[-1].store(copies=False)
            self._hooked.pop().restore()

    # Given None, the node leaves `.grad` alone.
    def _divert(self, leaf: Tensor, gradients: Gradients) -> Gradients | None:
        if gradients[0] is None or not leaf.requires_grad or not self._is_running():
            return None
        self._diverted.append((leaf, gradients[0]))
        return (None,)

    def _add_diverted(self) -> None:
        addresses = [_address(gradient) for _, gradient in self._diverted]
        shared = () if len(set(addresses)) == len(addresses) else Counter(addresses) - Counter(set(addresses))
        totals = self._context.gradients
        with self._context.lock:
            for (leaf, gradient), address in zip(self._diverted, addresses, strict=True):
                if (total := totals.get(leaf)) is not None:
                    # A sparse tensor can be added to a dense one, but not the other way round.
                    totals[leaf] = gradient + total if total.is_sparse else total + gradient
                elif gradient.layout is not torch.strided:
                    is_own = address not in shared and _values(gradient).is_contiguous()
                    totals[leaf] = gradient if is_own else gradient.clone()
                elif address not in shared and gradient.stride() == leaf.stride():
                    totals[leaf] = gradient
                else:
                    totals[leaf] = torch.empty_like(leaf, requires_grad=False, layout=torch.strided).copy_(
                        gradient
                    )


def _probe(*_: Gradients) -> None:
    pass


def _has_post_hooks(node: Any) -> bool:
    """Only the handle of a hook leads to the node's other hooks."""
    with node.register_hook(_probe) as handle:
        hooks = list(handle.hooks_dict_ref().values())
    return hooks.count(_probe) != len(hooks)


def _values(gradient: Tensor) -> Tensor:
    if gradient.layout is torch.strided:
        return gradient
    return gradient._values() if gradient.is_sparse else gradient.values()


def _address(gradient: Tensor) -> int:
    return _values(gradient).untyped_storage().data_ptr()

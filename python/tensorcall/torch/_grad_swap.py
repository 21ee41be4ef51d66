"""A context's gradients in `.grad` for a while, for code that knows of no other place: optimizers, hooks and
DistributedDataParallel."""

import threading
from collections.abc import Iterable

from torch import Tensor

from ._contexts import Context

_changed = threading.Condition()
# By a leaf's id, the thread that has swapped its `.grad`.
_holders: dict[int, int] = {}


class GradSwap:
    """Waits until no other thread has swapped any of the leaves. It passes over those that this thread has
    swapped already. For one thread, which must call `restore`."""

    def __init__(self, context: Context | None, leaves: Iterable[Tensor]) -> None:
        self._context = context
        wanted = {id(leaf): leaf for leaf in leaves}
        thread = threading.get_ident()
        with _changed:
            _changed.wait_for(lambda: all(_holders.get(key, thread) == thread for key in wanted))
            self._before = [(leaf, leaf.grad) for key, leaf in wanted.items() if key not in _holders]
            _holders.update(dict.fromkeys(wanted, thread))

    def load(self, *, copies: bool) -> None:
        gradients = self._context.gradients if self._context else {}
        for leaf, _ in self._before:
            gradient = gradients.get(leaf)
            leaf.grad = gradient.clone() if copies and gradient is not None else gradient

    def store(self, *, copies: bool) -> None:
        """Makes what is in `.grad` now the context's gradients."""
        assert self._context
        with self._context.lock:
            for leaf, _ in self._before:
                if (gradient := leaf.grad) is None:
                    self._context.gradients.pop(leaf, None)
                else:
                    self._context.gradients[leaf] = gradient.clone() if copies else gradient

    def restore(self) -> None:
        try:
            for leaf, gradient in self._before:
                leaf.grad = gradient
        finally:
            with _changed:
                for leaf, _ in self._before:
                    del _holders[id(leaf)]
                _changed.notify_all()

"""Replaces `torch.distributed.autograd`, for backward passes through the calls of `tensorcall.torch.rpc`."""

from collections.abc import Sequence
from types import TracebackType

from torch import Tensor

from .._errors import UsageError
from ._backward import Conductor
from ._compiling import never_compiled
from ._contexts import this_thread
from ._worker import current

__all__ = ["backward", "context", "get_gradients", "is_available"]


def is_available() -> bool:
    """Returns True."""
    return True


class context:  # noqa: N801
    """A context manager for one distributed backward pass. Within the block, this thread's calls record the
    tensors that require grad, unless grad mode is off. It yields an id, which is valid until the block ends
    on every worker that those calls reach."""

    @never_compiled
    def __enter__(self) -> int:
        if this_thread.context is not None:
            raise UsageError("this thread is in an autograd context already, and they do not nest")
        self._worker = current()
        this_thread.context = opened = self._worker.open_context()
        self._id = opened.id
        return opened.id

    @never_compiled
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        this_thread.context = None
        self._worker.end_context(self._id)


@never_compiled
def backward(context_id: int, roots: Sequence[Tensor], retain_graph: bool = False) -> None:
    """Adds the gradients of the roots, which are scalars, to the context on each worker, and returns when all
    are done. It leaves `.grad` alone."""
    if not isinstance(roots, Sequence) or not all(isinstance(root, Tensor) for root in roots):
        raise TypeError(f"roots is {roots!r}, but must be a list of tensors")
    worker = current()
    found = worker.contexts.find(context_id)
    if not roots:
        raise UsageError("backward needs at least one root")
    for index, root in enumerate(roots):
        if not root.requires_grad:
            raise UsageError(f"root {index} does not require grad")
        if root.numel() != 1:
            raise UsageError(f"root {index} has the shape {tuple(root.shape)}, but must be a scalar")
        if root.grad_fn is None:
            raise UsageError(f"root {index} is a leaf, so there is no graph to go through")
    Conductor(worker, found, bool(retain_graph)).conduct(roots)


@never_compiled
def get_gradients(context_id: int) -> dict[Tensor, Tensor]:
    """Returns the context's gradients for this worker's leaf tensors, by tensor."""
    found = current().contexts.find(context_id)
    with found.lock:
        return dict(found.gradients)


def _is_valid_context(context_id: int) -> None:
    """As PyTorch's, it raises if this worker has no such context."""
    current().contexts.find(context_id)

"""Only the elements of a view travel, and PyTorch's users expect it to arrive as a view with gaps."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def reduce_view(view: Tensor, is_recorded: bool) -> tuple[Callable[..., Tensor], Tensor, tuple[Any, ...]]:
    """A function, the tensor to send, and the further arguments with which the first rebuilds the view."""
    is_expanded = any(
        stride == 0 and size > 1 for size, stride in zip(view.shape, view.stride(), strict=True)
    )
    # A recorded one needs a gradient for each of its elements.
    if is_expanded and not (is_recorded and view.requires_grad):
        distinct = view.detach()[tuple(slice(None if stride else 1) for stride in view.stride())]
        return _expanded, distinct, (tuple(view.shape), view.requires_grad)
    return _with_gaps, view, (view.stride(-1) == 1 and view.numel() > view.size(-1),)


def _expanded(distinct: Tensor, shape: tuple[int, ...], requires_grad: bool) -> Tensor:
    return distinct.expand(shape).requires_grad_(requires_grad)


# Whatever the mode of the thread that reads it, a recorded tensor must stay in its graph.
@torch.enable_grad()
def _with_gaps(tensor: Tensor, has_whole_rows: bool) -> Tensor:
    if not tensor.is_contiguous():
        return tensor
    if tensor.is_leaf and tensor.requires_grad:
        return _with_gaps(tensor.detach(), has_whole_rows).detach().requires_grad_()
    return (
        torch.stack((tensor, tensor), dim=-2).select(-2, 0)
        if has_whole_rows
        else torch.stack((tensor, tensor), dim=-1)[..., 0]
    )

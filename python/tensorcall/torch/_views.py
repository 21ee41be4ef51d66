"""Only the elements of a view travel. PyTorch's users expect it to arrive as a view with gaps, and views that
overlap to do so on arrival too."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from .._torch import distinct_part, region

# Views of one storage: the bytes that they span, and each one's index among the parts, offset and strides.
Overlap = tuple[int, list[tuple[int, int, tuple[int, ...]]]]

# PyTorch's RPC sends a view apart from its storage if it has less than half of one that is at least this
# large.
_WORTH_PARTING = 8 << 10


def find_overlaps(parts: Sequence[Any]) -> list[Overlap]:
    by_storage: dict[int, list[tuple[int, Tensor]]] = {}
    for index, part in enumerate(parts):
        if (
            type(part) in (Tensor, Parameter)
            and part.layout is torch.strided
            and not (part.is_quantized or part.is_nested)
        ):
            by_storage.setdefault(part.untyped_storage()._cdata, []).append((index, part))
    return [found for views in by_storage.values() if len(views) > 1 and (found := _overlap(views))]


def _overlap(views: list[tuple[int, Tensor]]) -> Overlap | None:
    views = [(index, view) for index, view in views if view.numel() and not (view.is_conj() or view.is_neg())]
    # The agent itself ties those that are the same view.
    spans = [span for span, *_ in sorted({_form_of(view) for _, view in views})]
    if not any(earlier[1] > later[0] for earlier, later in itertools.pairwise(spans)):
        return None
    # Offsets count elements, so the start is aligned for all of their dtypes.
    origin = views[0][1].untyped_storage().data_ptr()
    start = spans[0][0] - (spans[0][0] - origin) % 16
    size = max(end for _, end in spans) - start
    if size >= _WORTH_PARTING and size > 2 * sum(view.nbytes for _, view in views):
        return None
    return size, [(i, (view.data_ptr() - start) // view.element_size(), view.stride()) for i, view in views]


def _form_of(view: Tensor) -> tuple[tuple[int, int], tuple[int, ...], tuple[int, ...], str]:
    return region(view).span(), view.shape, view.stride(), str(view.dtype)


def restore_overlaps(parts: Sequence[Any], overlaps: list[Overlap]) -> None:
    for size, views in overlaps:
        storage = parts[views[0][0]].new_empty(size, dtype=torch.uint8).untyped_storage()
        for index, offset, strides in views:
            part = parts[index]
            # Assigning to `data` leaves it what it is to autograd.
            view = part.new_empty(0).set_(storage, offset, part.shape, strides)
            distinct_part(view).copy_(part.detach()[tuple(map(slice, distinct_part(view).shape))])
            part.data = view


def reduce_view(view: Tensor, is_recorded: bool) -> tuple[Callable[..., Tensor], Tensor, tuple[Any, ...]]:
    """A function, the tensor to send, and the further arguments with which the first rebuilds the view."""
    is_expanded = any(
        stride == 0 and size > 1 for size, stride in zip(view.shape, view.stride(), strict=True)
    )
    # A recorded one needs a gradient for each of its elements.
    if is_expanded and not (is_recorded and view.requires_grad):
        return _expanded, distinct_part(view.detach()), (tuple(view.shape), view.requires_grad)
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

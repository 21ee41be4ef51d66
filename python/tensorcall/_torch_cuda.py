"""What CUDA tensors need of PyTorch as they leave and arrive. It is imported for the first that does."""

from collections.abc import Sequence
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

from ._errors import DeviceError
from ._native import hand_over_to
from ._streams import arrived_on, note_landed

# A copy engine moves shorter rows much more slowly than a kernel does.
_LONG_ROW_BYTES = 256


@cache
def receive_on(index: int) -> torch.device:
    """Starts PyTorch's CUDA, which its fastest way to import a tensor leaves undone."""
    remedy = 'get CPU tensors with ProcessGroupAgent(receive_cuda_on="cpu")'
    if torch.version.cuda is None:
        raise DeviceError(
            f"the receiver's PyTorch, {torch.__version__}, has no CUDA: install another, or {remedy}"
        )
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        raise DeviceError(f"the receiver's PyTorch cannot start CUDA ({error}): {remedy}") from error
    arrived_on.append(index)
    return torch.device("cuda", index)


def room_for(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, index: int) -> Tensor:
    """PyTorch's own memory for a received tensor, on the current stream of that GPU."""
    try:
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=receive_on(index))
    except torch.cuda.OutOfMemoryError as error:
        raise DeviceError(f"cuda:{index} is out of memory for a received tensor: {error}") from error
    note_landed(index, tensor.untyped_storage())
    return tensor


def copy_to(source: Tensor, index: int) -> Tensor:
    """The same, with the elements of a dense tensor."""
    return room_for(source.shape, source.stride(), source.dtype, index).copy_(source)


@cache
def extend_record_stream() -> None:
    """Makes `Tensor.record_stream` cover the agents' pools too. PyTorch's own ignores memory that it did not
    allocate, and has no hook for its owner."""
    pytorchs = Tensor.record_stream

    @wraps(pytorchs)
    def record_stream(tensor: Tensor, s: Any) -> None:
        pytorchs(tensor, s)
        if tensor.is_cuda and not tensor.untyped_storage().resizable():
            stream = torch.cuda.Stream(
                stream_id=s.stream_id, device_index=s.device_index, device_type=s.device_type
            )  # type: ignore[no-untyped-call]
            hand_over_to(tensor.get_device(), stream.cuda_stream)

    Tensor.record_stream = record_stream  # type: ignore[assignment]


def prepare(tensor: Tensor, to_host: bool, copies: dict[object, tuple[Tensor, Tensor]]) -> Tensor:
    """The elements with no conjugate bit, laid out so that the core needs one copy, since it has no kernels.

    `copies` keeps tied tensors tied. It holds the originals too, so that no address is used again.
    """
    if not to_host and not tensor.is_conj() and _is_long_rows(tensor):
        return tensor
    view = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj()
    if view not in copies:
        copies[view] = tensor, _copy(tensor.detach(), to_host)
    return copies[view][1]


def _copy(tensor: Tensor, to_host: bool) -> Tensor:
    try:
        if to_host:
            return tensor.cpu().resolve_conj()
        return tensor.resolve_conj() if tensor.is_conj() else tensor.contiguous()
    except torch.cuda.OutOfMemoryError as error:
        raise DeviceError(f"{tensor.device} has no room for a compact copy of a view: {error}") from error


def _is_long_rows(tensor: Tensor) -> bool:
    """Whether it is evenly spaced rows, which is what a 2D copy takes."""
    # Extents and strides from the innermost outwards, with neighbours merged where they step as one.
    axes = [(1, 1)]
    for extent, stride in zip(tensor.shape[::-1], tensor.stride()[::-1], strict=True):
        inner_extent, inner_stride = axes[-1]
        if stride == inner_extent * inner_stride:
            axes[-1] = inner_extent * extent, inner_stride
        elif extent != 1:
            axes.append((extent, stride))
    row, pitch = axes[0][0], axes[-1][1]
    return len(axes) == 2 and pitch > row and row * tensor.element_size() >= _LONG_ROW_BYTES

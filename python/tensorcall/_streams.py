"""Carries PyTorch's current CUDA streams from thread to thread. It never imports PyTorch or starts CUDA."""

import contextlib
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from . import _native

# By GPU: a torch.cuda.Stream, or None for the default one.
Streams = dict[int, Any]

# The GPUs on which a tensor has arrived. While there are none, no result has a stream to mind.
arrived_on: list[int] = []


def current_handle(index: int) -> int | None:
    """This thread's cudaStream_t. None if PyTorch does not use that GPU."""
    torch = torch_with_cuda()
    if torch is None or index >= torch.cuda.device_count():
        return None
    _set_up(torch, index)
    handle: int = torch._C._cuda_getCurrentRawStream(index)
    return handle


def on_current_streams(function: Callable[[], object]) -> Callable[[], object]:
    """The function, on the streams that are current now, whichever thread calls it."""
    torch = torch_with_cuda()
    if torch is None:
        return function
    # Asking for a GPU's stream may make a context, and without a context it has only the default one.
    in_use = filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))
    streams = [stream for stream in map(_side_stream, in_use) if stream is not None]
    return partial(_run_on, streams, function) if streams else function


def arrival_streams() -> Streams:
    """Those on which the tensors that this thread has received are ready."""
    return {index: _side_stream(index) for index in arrived_on} if arrived_on else {}


def wait_for(streams: Streams) -> None:
    """Makes what is ready on those streams ready on the current ones, and keeps its memory for their work
    too. The host does not wait."""
    for index, theirs in streams.items():
        own = current_handle(index)
        if own is not None and own != (0 if theirs is None else theirs.cuda_stream):
            _native.hand_over_to(index, own)
            cuda = sys.modules["torch.cuda"]
            cuda.current_stream(index).wait_stream(cuda.default_stream(index) if theirs is None else theirs)


def torch_with_cuda() -> Any:
    """PyTorch, if the program has made it start CUDA, or else None."""
    # Another thread may be in the middle of importing it.
    is_initialized = getattr(sys.modules.get("torch.cuda"), "is_initialized", None)
    return sys.modules["torch"] if is_initialized and is_initialized() else None


@cache
def _set_up(torch: Any, index: int) -> None:
    """PyTorch's first look at any stream makes a context on the current GPU: on our threads, cuda:0."""
    with torch.cuda.device(index):
        torch.cuda.current_stream()


def _side_stream(index: int) -> Any:
    return sys.modules["torch.cuda"].current_stream(index) if current_handle(index) else None


def _run_on(streams: list[Any], function: Callable[[], object]) -> None:
    cuda = sys.modules["torch.cuda"]
    with contextlib.ExitStack() as stack:
        for stream in streams:
            # Without this, leaving the stream would make a context on cuda:0.
            stack.enter_context(cuda.device(stream.device))
            stack.enter_context(cuda.stream(stream))
        function()

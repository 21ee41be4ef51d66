"""Carries PyTorch's current CUDA streams from thread to thread. It never imports PyTorch or starts CUDA."""

import contextlib
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

# A thread's current streams, by GPU. The default ones are left out.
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


def current_streams() -> Streams:
    torch = torch_with_cuda()
    if torch is None:
        return {}
    # Asking for a GPU's stream may make a context, and without a context it has only the default one.
    in_use = filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))
    return {index: torch.cuda.current_stream(index) for index in in_use if current_handle(index)}


def on_current_streams(function: Callable[[], object]) -> Callable[[], object]:
    """The function, on the streams that are current now, whichever thread calls it."""
    streams = current_streams()
    return partial(_run_on, streams, function) if streams else function


def wait_for(streams: Streams) -> None:
    """Makes tensors that have arrived on those streams ready on the current ones. The host does not wait."""
    torch = torch_with_cuda()
    for index in arrived_on if torch else ():
        theirs = streams.get(index)
        if current_handle(index) != (0 if theirs is None else theirs.cuda_stream):
            torch.cuda.current_stream(index).wait_stream(
                torch.cuda.default_stream(index) if theirs is None else theirs
            )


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


def _run_on(streams: Streams, function: Callable[[], object]) -> None:
    cuda = sys.modules["torch.cuda"]
    with contextlib.ExitStack() as stack:
        for index, stream in streams.items():
            # Without this, leaving the stream would make a context on cuda:0.
            stack.enter_context(cuda.device(index))
            stack.enter_context(cuda.stream(stream))
        function()

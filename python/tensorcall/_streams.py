"""Carries PyTorch's current CUDA streams from thread to thread. It never imports PyTorch or starts CUDA."""

import contextlib
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from ._native import current_handle, hand_over_to

# By GPU: a torch.cuda.Stream, or None for the default one.
Streams = dict[int, Any]

# The GPUs on which a tensor has arrived. While there are none, no result has a stream to mind.
arrived_on: list[int] = []


class _Landed:
    """The storages that PyTorch has allocated on one stream for received tensors. It would reuse each as soon
    as that stream allows, unless it is told of the others that use it. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._count = 0
        self._alive: WeakValueDictionary[int, Any] = WeakValueDictionary()
        # By stream, the count when it last took over.
        self._told: dict[int, int] = {}

    def add(self, storage: Any) -> None:
        with self._lock:
            self._alive[self._count] = storage
            self._count += 1

    def record_stream(self, stream: Any) -> None:
        with self._lock:
            news = range(self._told.get(stream.cuda_stream, 0), self._count)
            for number in news if len(news) < len(self._alive) else list(self._alive):
                if number in news and (storage := self._alive.get(number)) is not None:
                    sys.modules["torch"].empty(0, device=stream.device).set_(storage).record_stream(stream)
            self._told[stream.cuda_stream] = self._count


# By GPU and stream.
_landed: dict[tuple[int, int | None], _Landed] = {}


def note_landed(index: int, storage: Any) -> None:
    """For a received tensor that was allocated on the current stream."""
    key = index, current_handle(index)
    (_landed.get(key) or _landed.setdefault(key, _Landed())).add(storage)


def on_current_streams(function: Callable[[], object]) -> Callable[[], object]:
    """The function, on the streams that are current now, whichever thread calls it."""
    streams = side_streams()
    return partial(_run_on, streams, function) if streams else function


def side_streams() -> list[Any]:
    """The current streams, other than default ones."""
    torch = torch_with_cuda()
    if torch is None:
        return []
    # Asking for a GPU's stream may make a context, and without a context it has only the default one.
    in_use = filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))
    return [stream for stream in map(_side_stream, in_use) if stream is not None]


def arrival_streams() -> Streams:
    """Those on which the tensors that this thread has received are ready."""
    return {index: _side_stream(index) for index in arrived_on} if arrived_on else {}


def wait_for(streams: Streams) -> None:
    """Makes what is ready on those streams ready on the current ones, and keeps its memory for their work
    too. The host does not wait."""
    for index, theirs in streams.items():
        own = current_handle(index)
        if own is not None and own != (0 if theirs is None else theirs.cuda_stream):
            cuda = sys.modules["torch.cuda"]
            stream = cuda.current_stream(index)
            stream.wait_stream(cuda.default_stream(index) if theirs is None else theirs)
            # It is not known which tensors the result holds, so this goes for all that have arrived.
            hand_over_to(index, own)
            for (gpu, handle), landed in list(_landed.items()):
                if gpu == index and handle != own:
                    landed.record_stream(stream)


def torch_with_cuda() -> Any:
    """PyTorch, if the program has made it start CUDA, or else None."""
    # Another thread may be in the middle of importing it.
    is_initialized = getattr(sys.modules.get("torch.cuda"), "is_initialized", None)
    return sys.modules["torch"] if is_initialized and is_initialized() else None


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

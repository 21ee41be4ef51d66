"""All that the package does with CuPy. It is imported only once CuPy is."""

import sys
from typing import Any

from ._errors import DeviceError
from ._native import Transit

cupy = sys.modules["cupy"]


def safe_on(array: Any, stream: int) -> Any:
    """What that stream can read later, whatever CuPy's own goes on to do with the array."""
    with array.device:
        return array if cupy.cuda.get_current_stream().ptr == stream else array.copy(order="K")


def land(source: Any, _dtype: str, gpu: int) -> Any:
    """A copy of a Transit or a NumPy array in CuPy's memory pool, which is ready on every stream."""
    with cupy.cuda.Device(gpu):
        try:
            array = cupy.array(cupy.from_dlpack(source) if isinstance(source, Transit) else source)
        except cupy.cuda.memory.OutOfMemoryError as error:
            raise DeviceError(f"cuda:{gpu} is out of memory for a received array: {error}") from error
        # A future's result may be taken on any thread, and CuPy has no way to tell its pool of other streams.
        cupy.cuda.get_current_stream().synchronize()
    return array

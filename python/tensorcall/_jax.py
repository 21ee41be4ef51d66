"""All that the package does with JAX. It is imported only once JAX is."""

import sys
from functools import cache
from typing import Any

from ._errors import DeviceError
from ._native import Transit

jax = sys.modules["jax"]


def land(source: Any, dtype: str, gpu: int | None) -> Any:
    """A copy of a Transit or a NumPy array in JAX's own memory. None if JAX lacks the device, or would narrow
    the dtype, as it does without jax_enable_x64."""
    device = _device(gpu)
    if device is None or jax.dtypes.canonicalize_dtype(dtype).name != dtype:
        return None
    try:
        with jax.default_device(device):
            array = jax.numpy.array(jax.numpy.from_dlpack(source) if isinstance(source, Transit) else source)
        # The copy runs on a stream of JAX's, which the source's memory would not wait for.
        return array.block_until_ready()
    except RuntimeError as error:
        raise DeviceError(f"JAX cannot put a received array on {device}: {error}") from error


@cache
def _device(gpu: int | None) -> Any:
    try:
        devices = jax.local_devices(backend="cpu" if gpu is None else "cuda")
    except RuntimeError:  # It has no such back end.
        return None
    return next((each for each in devices if gpu is None or each.local_hardware_id == gpu), None)

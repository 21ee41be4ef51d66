"""Asks the driver for its first GPU. It needs no package, so that ./dev bench can ask too."""

import ctypes
from dataclasses import dataclass


class NoGpuError(Exception):
    """There is no driver, or it has no GPU."""


@dataclass(frozen=True)
class Gpu:
    name: str
    # The newest release of CUDA that the driver supports.
    cuda: str
    # The driver is the tests' stand-in, whose times mean nothing.
    is_stand_in: bool
    memory_bytes: int = 0

    def __str__(self) -> str:
        return f"{self.name}, with {'the stand-in' if self.is_stand_in else 'a'} driver for CUDA {self.cuda}"


def find_gpu() -> Gpu:
    """After this, a forked child cannot use CUDA."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise NoGpuError(f"there is no CUDA driver ({error})") from None
    device, version, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    memory = ctypes.c_size_t()
    if status := (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
        or driver.cuDriverGetVersion(ctypes.byref(version))
    ):
        raise NoGpuError(f"the CUDA driver offers no GPU (error {status})")
    major, rest = divmod(version.value, 1000)
    is_stand_in = hasattr(driver, "stand_in_cuda_count")
    return Gpu(name.value.decode(), f"{major}.{rest // 10}", is_stand_in, memory.value)

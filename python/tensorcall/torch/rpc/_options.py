"""What `init_rpc` can be told."""

import enum
import numbers
from collections.abc import Iterable, Mapping

import torch

Device = int | str | torch.device


class BackendType(enum.Enum):
    """The one backend. It has the name that programs use, but it is tensorcall's agent and not TensorPipe."""

    TENSORPIPE = enum.auto()


class RpcBackendOptions:
    """The options that `init_rpc` takes as `rpc_backend_options`."""

    _rpc_timeout: float

    def __init__(self, rpc_timeout: float = 60.0, init_method: str = "env://") -> None:
        self.rpc_timeout = rpc_timeout
        self.init_method = init_method

    @property
    def rpc_timeout(self) -> float:
        """The timeout, in seconds, of calls that do not set their own. 0 means no timeout."""
        return self._rpc_timeout

    @rpc_timeout.setter
    def rpc_timeout(self, seconds: float) -> None:
        if not isinstance(seconds, numbers.Real):
            raise TypeError(f"rpc_timeout is {seconds!r}, but must be a number of seconds")
        if not seconds >= 0:
            raise ValueError(f"rpc_timeout is {seconds!r}, but must be from 0 up")
        self._rpc_timeout = float(seconds)


class TensorPipeRpcBackendOptions(RpcBackendOptions):
    """PyTorch's options for its default backend. `devices`, `_transports` and `_channels` have no effect:
    every GPU may be used, and TENSORCALL_TRANSPORTS chooses the transports."""

    def __init__(
        self,
        *,
        num_worker_threads: int | None = None,
        rpc_timeout: float = 60.0,
        init_method: str = "env://",
        device_maps: Mapping[str, Mapping[Device, Device]] | None = None,
        devices: Iterable[Device] | None = None,
        _transports: object = None,
        _channels: object = None,
    ) -> None:
        super().__init__(rpc_timeout, init_method)
        self._threads: int | None = None
        if num_worker_threads is not None:
            self.num_worker_threads = num_worker_threads
        self.device_maps: dict[str, dict[torch.device, torch.device]] = {}
        for to, device_map in (device_maps or {}).items():
            self.set_device_map(to, device_map)
        self.set_devices(devices or ())

    @property
    def num_worker_threads(self) -> int:
        """How many functions and callbacks run at once. Unless it is set, it reads as PyTorch's default, and
        more threads start as functions block."""
        return self._threads or 16

    @num_worker_threads.setter
    def num_worker_threads(self, count: int) -> None:
        if not isinstance(count, numbers.Integral):
            raise TypeError(f"num_worker_threads is {count!r}, but must be an integer")
        if count < 1:
            raise ValueError(f"num_worker_threads is {count!r}, but must be at least 1")
        self._threads = int(count)

    def set_device_map(self, to: str, device_map: Mapping[Device, Device]) -> None:
        """Adds entries to the device map for the worker `to`. Each says on which of that worker's GPUs the
        tensors of a GPU here arrive. Results come back the opposite way."""
        merged = dict(self.device_maps.get(to, {}))
        for here, there in ((_gpu(here), _gpu(there)) for here, there in device_map.items()):
            if merged.setdefault(here, there) != there:
                raise ValueError(f"the device map for {to} sends {here} to both {merged[here]} and {there}")
        self.device_maps[to] = merged

    def set_devices(self, devices: Iterable[Device]) -> None:
        """Stores the list as `devices`, which has no effect."""
        self.devices = [_gpu(device) for device in devices]


def _gpu(device: Device) -> torch.device:
    gpu = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if gpu.type != "cuda":
        raise ValueError(f"{device!r} is not a GPU, and CPU tensors need no device map")
    return gpu

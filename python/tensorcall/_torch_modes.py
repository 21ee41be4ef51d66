"""What PyTorch keeps for each thread. Handlers share threads, so each starts from the defaults."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from . import _native
from ._streams import side_streams, torch_with_cuda

_C: Any = torch._C
_AUTOCAST_DTYPES = {"cpu": torch.bfloat16, "cuda": torch.float16}
# Older releases lack these two.
_top_saving_hooks = getattr(_C._autograd, "_top_saved_tensors_default_hooks", lambda _: None)
_autocast_devices = getattr(_C, "_autocast_supported_devices", _AUTOCAST_DTYPES.keys)
# PyTorch has no getter for `set_flush_denormal`, which makes the least float count as zero.
_keeps_denormals = (5e-324).__bool__


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


# A function, its arguments, and what it returns on a new thread.
Probe = tuple[Callable[..., object], tuple[object, ...], object]

# The extension module asks these after every handler, since C++ code may change them.
PROBES: tuple[Probe, ...] = (
    (torch.is_grad_enabled, (), True),
    (torch.is_inference_mode_enabled, (), False),
    (_keeps_denormals, (), True),
    (vars(torch.cuda).get, ("_initialized",), False),
)
# It asks these only on a thread that has called one of SETTERS.
PROBES_AFTER_SETTERS: tuple[Probe, ...] = (
    (_C._is_fwd_grad_enabled, (), True),
    (_C._is_multithreading_enabled, (), True),
    (_C._is_view_replay_enabled, (), False),
    (_C._is_any_autocast_enabled, (), False),
    *((torch.get_autocast_dtype, (device,), dtype) for device, dtype in _AUTOCAST_DTYPES.items()),
    (torch.is_autocast_cache_enabled, (), True),
    (_autocast_depth, (), 0),
    (_C._len_torch_function_stack, (), 0),
    (_C._len_torch_dispatch_stack, (), 0),
    (_top_saving_hooks, (True,), None),
)
# Grad mode has a probe of the first kind, so `no_grad` costs nothing more.
SETTERS = (
    *(_C._set_fwd_grad_enabled, _C._set_multithreading_enabled, _C._set_view_replay_enabled),
    *(each for name, each in vars(_C).items() if name.startswith("set_autocast_")),
    *(_C.autocast_increment_nesting, _C.autocast_decrement_nesting),
    *(_C._push_on_torch_function_stack, _C._push_on_torch_dispatch_stack, _C._set_dispatch_mode),
    _C._autograd._push_saved_tensors_default_hooks,
)

has_defaults = _native.has_default_modes


class Modes:
    """Takes those of the current thread, and leaves the defaults in their place."""

    def __init__(self) -> None:
        self._functions = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
        self._dispatches = [_C._pop_torch_dispatch_stack(None) for _ in range(_C._len_torch_dispatch_stack())]
        self._saving = []
        while hooks := _top_saving_hooks(True):
            self._saving.append(hooks)
            _C._autograd._pop_saved_tensors_default_hooks()
        # It remembers the modes of autograd, and for which devices autocast is on. Dropping it restores
        # those.
        self._guard = _C._InferenceMode(False)
        self._guard.__enter__()
        self._autocast = _swap_autocast(_AUTOCAST_DTYPES, 0, True)
        for device in _autocast_devices():
            torch.set_autocast_enabled(device, False)
        self._flushes = not _keeps_denormals()
        torch.set_flush_denormal(False)
        self._gpu, self._streams = None, []
        if torch_with_cuda():
            self._gpu, self._streams = torch.cuda.current_device(), side_streams()
            _use([torch.cuda.default_stream(each.device) for each in self._streams], 0)

    def restore(self) -> None:
        """Once, on a thread that has the defaults."""
        self.use_gpu()
        torch.set_flush_denormal(self._flushes)
        _swap_autocast(*self._autocast)
        self._guard.__exit__(None, None, None)
        for hooks in reversed(self._saving):
            _C._autograd._push_saved_tensors_default_hooks(*hooks)
        for mode in reversed(self._dispatches):
            _C._push_on_torch_dispatch_stack(mode)
        for mode in reversed(self._functions):
            _C._push_on_torch_function_stack(mode)

    def use_gpu(self) -> None:
        if self._gpu is not None:
            _use(self._streams, self._gpu)


class AutogradModes:
    """A copy of the current thread's grad, inference and autocast modes."""

    def __init__(self) -> None:
        self._grad = torch.is_grad_enabled()
        self._inference = torch.is_inference_mode_enabled()
        self._casts = {
            device: torch.get_autocast_dtype(device)
            for device in _AUTOCAST_DTYPES
            if torch.is_autocast_enabled(device)
        }

    def enter(self, stack: ExitStack) -> None:
        if self._inference != torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(self._inference))
        stack.enter_context(torch.set_grad_enabled(self._grad))
        for device, dtype in self._casts.items():
            stack.enter_context(torch.autocast(device, dtype))


class Inherited(AutogradModes):
    """A copy of all its modes, for a task that it starts. Those beyond the base's last until `reset`."""

    def __init__(self) -> None:
        super().__init__()
        self._functions = list(map(_C._get_function_stack_at, range(_C._len_torch_function_stack())))
        self._dispatches = list(map(_C._get_dispatch_stack_at, range(_C._len_torch_dispatch_stack())))
        self._gpu = (side_streams(), torch.cuda.current_device()) if torch_with_cuda() else None

    def enter(self, stack: ExitStack) -> None:
        super().enter(stack)
        for mode in self._dispatches:
            _C._push_on_torch_dispatch_stack(mode)
        for mode in self._functions:
            _C._push_on_torch_function_stack(mode)
        if self._gpu:
            _use(*self._gpu)


def _swap_autocast(
    dtypes: dict[str, torch.dtype], depth: int, caches: bool
) -> tuple[dict[str, torch.dtype], int, bool]:
    old_dtypes = {device: torch.get_autocast_dtype(device) for device in dtypes}
    cached = torch.is_autocast_cache_enabled()
    for device, dtype in dtypes.items():
        torch.set_autocast_dtype(device, dtype)
    # The casts in the cache would outlast an update of the weights, until the depth comes to 0.
    torch.clear_autocast_cache()
    torch.set_autocast_cache_enabled(caches)
    old_depth = _autocast_depth()
    for _ in range(abs(depth - old_depth)):
        torch.autocast_increment_nesting() if depth > old_depth else torch.autocast_decrement_nesting()
    return old_dtypes, old_depth, cached


def _use(streams: list[Any], gpu: int) -> None:
    for stream in streams:
        torch.cuda.set_stream(stream)
    _C._cuda_maybeExchangeDevice(gpu)  # It makes no context.


def take() -> Modes | None:
    """None if the thread has the defaults."""
    return None if has_defaults() else Modes()


_discarded = threading.local()


def reset() -> None:
    """Dropping a Modes would restore some of it, so each is kept until just before the next is taken."""
    _discarded.modes = None
    _discarded.modes = Modes()
    vars(torch._GLOBAL_DEVICE_CONTEXT).clear()

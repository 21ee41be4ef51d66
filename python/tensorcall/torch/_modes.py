"""The state of a thread that goes with a call to its future's callbacks, as it does in PyTorch."""

import contextlib
from collections.abc import Iterator

import torch

from ._contexts import this_thread


class Modes:
    """Those of the current thread."""

    def __init__(self) -> None:
        self._context = this_thread.context
        self._grad = torch.is_grad_enabled()
        self._inference = torch.is_inference_mode_enabled()
        self._casts = {
            device: torch.get_autocast_dtype(device)
            for device in ("cpu", "cuda")
            if torch.is_autocast_enabled(device)
        }

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, this_thread, "context", this_thread.context)
            this_thread.context = self._context
            if self._inference != torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(self._inference))
            stack.enter_context(torch.set_grad_enabled(self._grad))
            for device, dtype in self._casts.items():
                stack.enter_context(torch.autocast(device, dtype))
            yield

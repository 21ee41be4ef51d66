"""The running mean of one tensor on an accelerator, by PyTorch's operations. None of them waits for the
host."""

from typing import Any

import torch
from torch import Tensor

from .._errors import UsageError


class DeviceMean:
    """One thread at a time, on any stream."""

    def __init__(self, first: Tensor, takes_max: bool) -> None:
        self._dtype = first.dtype
        self._is_integer = not (first.is_floating_point() or first.is_complex())
        self._takes_max = takes_max and self._is_integer
        if self._is_integer:
            wide = first.dtype if takes_max else torch.float64
        elif first.element_size() == 1:
            raise UsageError(f"{first.dtype} cannot be averaged: convert it")
        else:
            wide = torch.promote_types(first.dtype, torch.float32)
        self._mean = torch.empty(first.shape, dtype=wide, device=first.device)
        self._is_empty = True
        self._stream = torch.cuda.current_stream(first.device) if first.is_cuda else None

    def require_fit(self, tensor: Any, title: str) -> None:
        if (tensor.dtype, tensor.shape) != (self._dtype, self._mean.shape):
            raise UsageError(
                f"this has {title}, {tensor.dtype} of shape {tuple(tensor.shape)}, where the first model has "
                f"{self._dtype} of shape {tuple(self._mean.shape)}"
            )

    def add(self, tensor: Tensor, share: float) -> None:
        """`share` is its part of all the weight so far."""
        mean = self._on_current_stream()
        value = tensor.to(mean.device, mean.dtype)
        if self._is_empty:
            mean.copy_(value)
        elif self._takes_max:
            torch.maximum(mean, value, out=mean)
        else:
            torch.where(mean == value, mean, mean.mul(1 - share).add_(value, alpha=share), out=mean)
        self._is_empty = False

    def result(self) -> Tensor:
        mean = self._on_current_stream()
        return (mean.round() if self._is_integer and not self._takes_max else mean).to(self._dtype, copy=True)

    def _on_current_stream(self) -> Tensor:
        if (
            self._stream is not None
            and (current := torch.cuda.current_stream(self._mean.device)) != self._stream
        ):
            current.wait_stream(self._stream)
            self._mean.record_stream(current)
            self._stream = current
        return self._mean

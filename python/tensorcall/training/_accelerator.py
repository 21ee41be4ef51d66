"""Moves, compares and hashes a model's tensors on their device, with PyTorch's operations, a window at a
time. include/tensorcall/detail/accelerator.h says what each method does."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import _native
from .._torch import as_integers, plainly

# The tensor's index, the start and extent of its part, and the byte of the window at which that lies.
Runs = _native.Runs | Sequence[tuple[int, Sequence[int], Sequence[int], int]]


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    with plainly(), torch.inference_mode():
        yield


class Accelerator:
    def __init__(self, named: Iterable[tuple[str, Any]]) -> None:
        self._named = list(named)
        self._addresses = _addresses_of(self._named)
        self._bytes: dict[int, Tensor] = {}
        self._window = torch.empty(0, dtype=torch.uint8, device="cpu")

    @_unobserved()
    def window(self, size: int) -> Tensor:
        if len(self._window) < size:
            is_pinned = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
            self._window = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)
        return self._window[:size]

    @_unobserved()
    def read(self, runs: Runs, size: int) -> None:
        if self._is_worth_gathering(runs):
            self._window[:size].copy_(self._gather(runs, size))
        else:
            self._copy(runs, self._window, to_window=True)

    @_unobserved()
    def write(self, runs: Runs, size: int) -> None:
        window = self._window[:size]
        self._copy(runs, window.to(self._device(runs)) if self._is_worth_gathering(runs) else window)
        self._finish_writes(runs)

    def computes(self, tensor: int) -> bool:
        return _has_operations(self._named[tensor][1].device)

    @_unobserved()
    def sum(self, runs: Runs, size: int, keys: NDArray[numpy.int32]) -> Tensor:
        words = self._gather(runs, size).view(torch.int32).view(-1, len(keys) - 1).long()
        wide = torch.from_numpy(keys).to(words.device, torch.int64)
        return torch.stack([(words * wide[:-1]).sum(1), (words * wide[1:]).sum(1)], 1).cpu()

    @_unobserved()
    def compare(self, runs: Runs, size: int, most: int) -> tuple[Tensor, Tensor] | None:
        bits = self._gather(runs, size)
        bits ^= self._window[:size].to(bits.device)
        if bits.bool().sum(dtype=torch.int32) > most:
            return None
        positions = bits.nonzero().view(-1)
        return positions.cpu(), bits[positions].cpu()

    @_unobserved()
    def flip(
        self, runs: Runs, size: int, positions: NDArray[numpy.int64], bits: NDArray[numpy.uint8]
    ) -> None:
        window = self._gather(runs, size)
        window[torch.from_numpy(positions).to(window.device)] ^= torch.from_numpy(bits).to(window.device)
        self._copy(runs, window)
        self._finish_writes(runs)

    def synchronize(self, tensor: int) -> None:
        if (device := self._named[tensor][1].device).type != "cpu":
            module = torch.get_device_module(device)
            (module.current_stream(device) if hasattr(module, "current_stream") else module).synchronize()

    def gpu_of(self, tensor: int) -> int | None:
        device: torch.device = self._named[tensor][1].device
        return device.index if device.type == "cuda" and torch.version.cuda else None

    @_unobserved()
    def pack(self, runs: Runs, size: int, buffer: Tensor) -> None:
        self._copy(runs, buffer, to_window=True)
        self._finish_writes(runs)

    @_unobserved()
    def unpack(self, runs: Runs, size: int, buffer: Tensor) -> None:
        self._copy(runs, buffer.to(self._device(runs)))
        self._finish_writes(runs)

    def _copy(self, runs: Runs, window: Tensor, *, to_window: bool = False) -> None:
        is_beside = window.device == self._device(runs)
        if is_beside and self._copy_natively(runs, window, to_window):
            return
        parts, slots = self._pair_up(runs, window)
        targets, sources = (slots, parts) if to_window else (parts, slots)
        if is_beside and self._is_worth_gathering(runs):
            torch._foreach_copy_(targets, sources)
        else:
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source)

    def _copy_natively(self, runs: Runs, window: Tensor, to_window: bool) -> bool:
        """That needs no Python object for a run, where PyTorch needs two. It goes by addresses, so it is not
        for a tensor whose memory has been freed or replaced since, as FSDP and offloading do."""
        gpu = self.gpu_of(runs[0][0])
        if gpu is None or not isinstance(runs, _native.Runs):
            return False
        tensors = runs.tensors()
        is_in_place = _addresses_of(self._named[tensors]) == self._addresses[tensors]
        return is_in_place and runs.copy(gpu, window.data_ptr(), to_window)

    def _finish_writes(self, runs: Runs) -> None:
        """An engine that serves on another stream must not see half a version."""
        self.synchronize(runs[0][0])

    def _device(self, runs: Runs) -> torch.device:
        device: torch.device = self._named[runs[0][0]][1].device
        return device

    def _is_worth_gathering(self, runs: Runs) -> bool:
        return len(runs) > 1 and _has_operations(self._device(runs))

    def _gather(self, runs: Runs, size: int) -> Tensor:
        window = torch.zeros(size, dtype=torch.uint8, device=self._device(runs))
        self._copy(runs, window, to_window=True)
        return window

    def _pair_up(self, runs: Runs, window: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Each run, and its place in the window. As bytes, runs of any dtype take one kernel together."""
        listed = [runs[number] for number in range(len(runs))]
        parts = [self._part(index, start, extent) for index, start, extent, _ in listed]
        edges = [
            edge for part, run in zip(parts, listed, strict=True) for edge in (run[3], run[3] + part.nbytes)
        ]
        slots = list(window.tensor_split(edges)[1::2])
        for number, part in enumerate(parts):
            if not part.is_contiguous():
                slots[number] = slots[number].view(part.dtype).view(part.shape)
        return parts, slots

    def _part(self, index: int, start: Sequence[int], extent: Sequence[int]) -> Tensor:
        """Its bytes, if those lie in one piece."""
        tensor: Tensor = self._named[index][1]
        if tuple(extent) == tensor.shape and tensor.is_contiguous():
            if index not in self._bytes:
                self._bytes[index] = _as_bytes(tensor.detach())
            return self._bytes[index]
        box = tuple(slice(first, first + count) for first, count in zip(start, extent, strict=True))
        part = tensor.detach()[box]
        if part.is_contiguous():
            return _as_bytes(part)
        return as_integers(part) if part.element_size() <= 8 else part


def _addresses_of(named: list[tuple[str, Any]]) -> list[int]:
    return [tensor.data_ptr() if getattr(tensor, "is_cuda", False) else 0 for _, tensor in named]


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


@cache
def _has_operations(device: torch.device) -> bool:
    """Whether it gives the CPU's results. A device without 64-bit integers only copies, and the CPU
    computes."""
    try:
        return _try_out(device) == _try_out(torch.device("cpu"))
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError):
        return False


def _try_out(device: torch.device) -> list[Any]:
    sample = torch.arange(64, device="cpu").mul(37).to(torch.uint8).to(device)
    accelerator = Accelerator([("", sample)])
    runs = [(0, [0], [64], 0)]
    accelerator.flip(runs, 64, numpy.array([3, 9]), numpy.array([128, 255], numpy.uint8))
    with _unobserved():
        accelerator.window(64).fill_(37)
    flips = accelerator.compare(runs, 64, 64) or ()
    sums = accelerator.sum(runs, 64, numpy.full(17, -(2**31), numpy.int32))
    return [each.tolist() for each in (*flips, sums)]

"""Keeps shared tensors shared when PyTorch pickles them for another process. By itself, it would move their
storage to memory of its own. This module is imported for the first such tensor."""

import mmap
import os
import weakref
from dataclasses import dataclass
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any, Protocol

import torch
from torch.multiprocessing.reductions import reduce_storage

from ._write_guard import guard


class Exportable(Protocol):
    def export(self, address: int, /) -> tuple[int, int, bool] | None:
        """A descriptor, the offset in its file, and whether another process may write there."""


def mark(tensor: torch.Tensor, memory: Exportable, is_read_only: bool) -> None:
    marks = vars(tensor.untyped_storage())
    marks["_tensorcall_shared"] = memory
    if is_read_only:
        marks["_tensorcall_read_only"] = True
        # Every child sees its changes as it is.
        marks["share_memory_"] = lambda: None
        marks["is_shared"] = lambda: True
        if tensor.is_cuda:
            guard(tensor)


class _File:
    """There is one for each descriptor in a pickle, since a new process cannot be passed the same twice."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def __reduce__(self) -> tuple[Any, ...]:
        return _open, (DupFd(self._descriptor),)


_files: weakref.WeakValueDictionary[int, _File] = weakref.WeakValueDictionary()


class _PassedFile:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._mappings: dict[bool, mmap.mmap] = {}
        weakref.finalize(self, os.close, self.descriptor)

    def storage(self, offset: int, size: int, is_writable: bool, is_read_only: bool) -> torch.UntypedStorage:
        """One that is not writable shows the file's changes, except on the pages that are written here."""
        if is_writable not in self._mappings:
            access = mmap.ACCESS_WRITE if is_writable else mmap.ACCESS_COPY
            self._mappings[is_writable] = mmap.mmap(self.descriptor, 0, access=access)
        mapping = self._mappings[is_writable]
        tensor = torch.frombuffer(mapping, dtype=torch.uint8, count=size, offset=offset)
        # The rest is a data set's, and may have been written here.
        if is_writable or is_read_only:
            mark(tensor, _PassedBytes(self, offset, is_writable, tensor.data_ptr()), is_read_only)
        return tensor.untyped_storage()


_passed_files: weakref.WeakValueDictionary[int, _PassedFile] = weakref.WeakValueDictionary()


def _open(passed: Any) -> _PassedFile:
    """Many tensors lie in one file, and take one descriptor between them."""
    file = _PassedFile(passed.detach())
    return _passed_files.setdefault(os.fstat(file.descriptor).st_ino, file)


@dataclass(frozen=True)
class _PassedBytes:
    file: _PassedFile
    offset: int
    is_writable: bool
    address: int

    def export(self, address: int, /) -> tuple[int, int, bool] | None:
        return (self.file.descriptor, self.offset, self.is_writable) if address == self.address else None


def _reduce(storage: torch.UntypedStorage) -> Any:
    memory: Exportable | None = vars(storage).get("_tensorcall_shared")
    if memory is None or (place := memory.export(storage.data_ptr())) is None:
        return reduce_storage(storage)  # type: ignore[no-untyped-call]
    descriptor, offset, is_writable = place
    file = _files.setdefault(descriptor, _File(descriptor))
    is_read_only = "_tensorcall_read_only" in vars(storage)
    return _PassedFile.storage, (file, offset, storage.nbytes(), is_writable, is_read_only)


ForkingPickler.register(torch.UntypedStorage, _reduce)

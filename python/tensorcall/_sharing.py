"""Keeps shared tensors shared when PyTorch pickles them for another process. By itself, it would move their
storage to memory of its own. This module is imported for the first such tensor."""

import mmap
import os
import weakref
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_storage

from ._native import SharedBytes


def mark(tensor: torch.Tensor, memory: SharedBytes, is_read_only: bool) -> None:
    marks = vars(tensor.untyped_storage())
    marks["_tensorcall_shared"] = memory
    if is_read_only:
        marks["_tensorcall_read_only"] = True
        # Every child sees its changes as it is.
        marks["share_memory_"] = lambda: None
        marks["is_shared"] = lambda: True


class _File:
    """There is one for each descriptor in a pickle, since a new process cannot be passed the same twice."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def __reduce__(self) -> tuple[Any, ...]:
        return _PassedFile, (DupFd(self._descriptor),)


_files: weakref.WeakValueDictionary[int, _File] = weakref.WeakValueDictionary()


class _PassedFile:
    def __init__(self, passed: Any) -> None:
        self._descriptor: int = passed.detach()
        self._mappings: dict[bool, mmap.mmap] = {}
        weakref.finalize(self, os.close, self._descriptor)

    def storage(self, offset: int, size: int, is_writable: bool) -> torch.UntypedStorage:
        """One that is not writable shows the file's changes, except on the pages that are written here."""
        if is_writable not in self._mappings:
            access = mmap.ACCESS_WRITE if is_writable else mmap.ACCESS_COPY
            self._mappings[is_writable] = mmap.mmap(self._descriptor, 0, access=access)
        mapping = self._mappings[is_writable]
        return torch.frombuffer(mapping, dtype=torch.uint8, count=size, offset=offset).untyped_storage()


def _reduce(storage: torch.UntypedStorage) -> Any:
    memory: SharedBytes | None = vars(storage).get("_tensorcall_shared")
    if (place := memory and memory.export(storage.data_ptr())) is None:
        return reduce_storage(storage)  # type: ignore[no-untyped-call]
    descriptor, offset, is_writable = place
    file = _files.setdefault(descriptor, _File(descriptor))
    return _PassedFile.storage, (file, offset, storage.nbytes(), is_writable)


ForkingPickler.register(torch.UntypedStorage, _reduce)

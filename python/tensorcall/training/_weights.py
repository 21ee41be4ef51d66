"""Hands a model's tensors to the extension module where they lie, to be read or written block by block."""

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import repeat
from typing import Any

import numpy

from .._errors import UsageError
from .._into import check_destination
from .._native import Weights
from .._values import adapter_for
from . import _arguments as checked
from ._models import (
    Named,
    Pairs,
    as_dense,
    is_on_device,
    kind_of,
    metadata_of,
    named_values,
    require_names,
    title_of,
)
from ._slices import Slice, is_part, local_part

Owner = Callable[[], object] | None

_STORAGE_NOTES = "_tensorcall_copy_of_table", "_tensorcall_read_only"


def to_publish(model: Any) -> Weights:
    named = named_values(model)
    return _readable(named, metadata_of(model, named))


def buckets_to_publish(pairs: Iterable[Any], *, may_be_empty: bool) -> Iterator[Weights]:
    """One tensor at a time, since a generator may yield the same memory again."""
    metadata = {"form": "dict", "kind": "numpy"}
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise UsageError(
                f"the model's items must be pairs of a name and a tensor, and one is a {type(pair).__name__}"
            )
        require_names([pair[0]])
        named = [(pair[0], pair[1])]
        if kind_of(named) == "torch":
            metadata["kind"] = "torch"
        yield _readable(named, metadata)
        may_be_empty = True
    if not may_be_empty:
        raise UsageError("the model's iterator yields no tensor. A generator can be published only once")


class Destination:
    """A model that a pull writes to."""

    def __init__(self, state: Any) -> None:
        self._tensors: list[Any] = []
        self.has_slices = False
        self.weights = self._in_place(state)
        """None if it has more to it than tensors that can each be written where they lie."""

    def owner(self) -> Owner:
        """That of its first tensor's memory, by which the model can be known again."""
        if not self._tensors:
            return None
        first = self._tensors[0]
        if isinstance(first, numpy.ndarray):
            return weakref.ref(first.base if isinstance(first.base, numpy.ndarray) else first)
        return weakref.ref(first.untyped_storage())

    def note_writes(self) -> None:
        """Lets autograd refuse a backward pass that needs the old values."""
        if torch := sys.modules.get("torch"):
            torch.autograd.graph.increment_version(
                [each for each in self._tensors if not isinstance(each, numpy.ndarray)]
            )

    def _in_place(self, state: Any) -> Weights | None:
        try:
            named = named_values(state)
        except UsageError:
            return None
        self._tensors = [value for _, value in named]
        weights = Weights.in_place(named, None, {}, {})
        if weights is None or not _are_plainly_writable(self._tensors):
            self.has_slices = any(map(is_part, self._tensors))
            self._tensors = []
            weights = _prepared(named, None, self._writable)
        return None if weights is None or weights.has_overlaps() else weights

    def _writable(self, value: Any, title: str) -> Any:
        check_destination(value, f"into[{title.removeprefix('item ')}]")
        if not adapter_for(value):
            return None
        self._tensors.append(value)
        if isinstance(value, numpy.ndarray):
            return numpy.asarray(value)
        return None if value.is_conj() or value.is_neg() else _plain(value)


def _are_plainly_writable(tensors: list[Any]) -> bool:
    """A quick test. What forbids a write to a tensor is noted on its storage."""
    if numpy.ndarray in set(map(type, tensors)):
        return all(
            type(each) is numpy.ndarray and each.flags.writeable and _is_numpys(each) for each in tensors
        )
    storages = list(map(sys.modules["torch"].Tensor.untyped_storage, tensors)) if tensors else []
    return not any(any(map(hasattr, storages, repeat(note))) for note in _STORAGE_NOTES)


def _is_numpys(array: Any) -> bool:
    """Whether NumPy has allocated its memory."""
    return array.base is None or (type(array.base) is numpy.ndarray and array.base.base is None)


def _readable(named: Pairs, metadata: Any) -> Weights:
    weights = Weights.in_place(named, metadata, {}, {}) or _prepared(named, metadata, _as_it_is)
    if weights is None:
        raise UsageError(
            "the model has a tensor of a dtype that this release cannot publish: view it as integers"
        )
    return weights


def _as_it_is(value: Any, title: str) -> Any:
    """One whose memory holds its elements."""
    value = as_dense(value, title)
    if isinstance(value, numpy.ndarray):
        return numpy.require(value, value.dtype.newbyteorder("="), "A")
    if "holds its elements" in (kind := adapter_for(value).describe(value)) or value.is_meta:
        raise UsageError(f"{title} must be a dense tensor or array of numbers, and is {kind}")
    if "freed" in (flaw := adapter_for(value).why_unwritable(value) or ""):
        raise UsageError(f"{title} {flaw}, as FSDP and offloading do: publish the shards, or gather it first")
    return _plain(value.resolve_conj().resolve_neg())


def _plain(tensor: Any) -> Any:
    return tensor if is_on_device(tensor) else tensor.as_subclass(sys.modules["torch"].Tensor)


def _prepared(named: Pairs, metadata: Any, prepare: Callable[[Any, str], Any]) -> Weights | None:
    tensors: Named = []
    slices = {}
    descriptions = {}
    devices: dict[object, int] = {}
    for index, (name, value) in enumerate(named):
        title = title_of(name, index)
        part = local_part(value, title)
        if part is None and value is not None:
            continue
        if isinstance(part, Slice):
            if not name:
                raise UsageError(
                    f"{title} is part of a larger tensor, so it needs a name: give the model as a dict"
                )
            slices[name] = (
                checked.extents(part.offset, f"the offset of {title}"),
                checked.extents(part.full_shape, f"the full shape of {title}"),
            )
            part = part.tensor
        tensor = prepare(part, title)
        if tensor is None:
            return None
        if is_on_device(tensor):
            device = devices.setdefault(tensor.device, len(devices))
            dtype = str(tensor.dtype).removeprefix("torch.")
            descriptions[len(tensors)] = device, tensor.data_ptr(), dtype, tensor.shape, tensor.stride()
        tensors.append((name, tensor))
    return Weights.in_place(tensors, metadata, slices, descriptions)

"""Tensors that travel with no copy."""

import copy
import operator
from collections.abc import Iterable
from typing import Any

from . import _native
from ._devices import CPU, index_of
from ._errors import UsageError
from ._values import Borrowed, Shared, adapter_for, adapter_for_dtype, splitter_for


def give(tensor: Any) -> object:
    """Hands a tensor or an array over to the receiver. Pass the result in place of the original, in the
    arguments of one call or in one result.

    The receiver gets the memory itself if it came from `allocate`, no other view of it is alive when the
    message is sent, and the peer can map it. Otherwise the receiver gets a copy. A tensor is left empty. An
    array cannot be emptied, so it counts as another view until you drop it.
    """
    adapter = _dense_adapter(tensor, "give")
    gift = _native.Gift(tensor)
    adapter.make_empty(tensor)
    return gift


def share(tensor: Any) -> object:
    """Shares a tensor or an array with the receiver. Pass the result in place of the original, in any number
    of arguments and results.

    The receiver gets a read-only view, and sees later changes, if the memory came from `allocate`, the
    elements have no gaps between them, and the peer can map it. Otherwise it gets a copy.
    """
    _dense_adapter(tensor, "share")
    return Shared(tensor)


def borrow(value: Any) -> Any:
    """Marks tensors to be sent without a copy. Pass the result in place of the original, in any number of
    arguments and results. It takes a tensor or an array, or lists, tuples and dicts of them.

    A message may read their memory at any time until its call ends, so do not change or resize them before
    that. As the option `into`, it lets a call write its result straight into them until it ends.
    """
    if isinstance(value, dict):
        borrowed = copy.copy(value)
        for key, item in value.items():
            borrowed[key] = borrow(item)
        return borrowed
    if type(value) in (list, tuple):
        return type(value)(map(borrow, value))
    # Anything else is copied as usual.
    is_tensor = (adapter_for(value) or hasattr(type(value), "__dlpack__")) and splitter_for(value)
    return Borrowed(value) if is_tensor else value


def allocate(agent: _native.Agent, shape: Any, dtype: Any, device: object) -> Any:
    try:
        extents = [operator.index(each) for each in (shape if isinstance(shape, Iterable) else [shape])]
    except TypeError:
        raise UsageError(f"shape is {shape!r}, but must be an integer or a sequence of them") from None
    if any(abs(extent) >= 2**63 for extent in extents):
        raise UsageError(f"a tensor of shape {extents} is too large")
    adapter = adapter_for_dtype(dtype)
    index = index_of(device, "device")
    if index != CPU and adapter.KIND == "numpy":
        raise UsageError(f"an array cannot be on a GPU: give a dtype of PyTorch's in place of {dtype!r}")
    return agent.allocate(extents, adapter.name_to_allocate(dtype), index, adapter.KIND)


def _dense_adapter(tensor: Any, verb: str) -> Any:
    adapter = adapter_for(tensor)
    if not (adapter and splitter_for(tensor) and adapter.is_dense(tensor)):
        raise UsageError(
            f"{verb} takes one dense Tensor, Parameter or array of numbers, and this {type(tensor).__name__} "
            f"is not one. In a list or dict, {verb} each tensor"
        )
    return adapter

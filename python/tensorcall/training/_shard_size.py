"""The memory that a shard keeps alive."""

import gc
import sys
import types
from collections import Counter, defaultdict
from typing import Any

import numpy

from .._values import adapter_for

# They lead to the whole program, and are no part of a shard.
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.FrameType)


def trim_and_measure(shard: object) -> int:
    """Its bytes. A slice of something that is kept elsewhere counts with its own elements. One that alone
    keeps more alive gets memory of its own if it is a tensor, and counts with all of that if an array."""
    total = 0
    seen = set()
    arrays, tensors = defaultdict(list), defaultdict(list)
    waiting: list[Any] = [shard]
    while waiting:
        value = waiting.pop()
        if id(value) in seen or isinstance(value, _CODE):
            continue
        seen.add(id(value))
        if isinstance(value, numpy.ndarray):
            arrays[id(value.base)].append(value)
            waiting += value.flat if value.dtype == object else ()
        elif adapter_for(value):
            total += _bytes_in_tensor(value)
            if _is_plain_tensor(value):
                tensors[value.untyped_storage().data_ptr()].append(value)
        else:
            total += sys.getsizeof(value)
            waiting += gc.get_referents(value)
    for views in tensors.values():
        _trim(views)
    return total + sum(max(sum(each.nbytes for each in views), _kept_by(views)) for views in arrays.values())


def _bytes_in_tensor(tensor: Any) -> int:
    if tensor.is_sparse:
        return int(tensor._indices().nbytes + tensor._values().nbytes)
    if str(tensor.layout).startswith("torch.sparse"):
        return _bytes_in_tensor(tensor.to_sparse_coo())
    return int(tensor.nbytes)


def _kept_by(views: list[Any]) -> int:
    """The bytes of these arrays' base, if nothing else refers to it."""
    # What a count of references includes depends on the version of Python, so a fresh slice is the measure.
    if _other_references(views) > _other_references([numpy.empty(2)[:1]]):
        return 0
    base = views[0].base
    if isinstance(base, numpy.ndarray):
        return base.nbytes if base.base is None else _kept_by([base])
    if isinstance(base, memoryview) and isinstance(base.obj, bytearray):
        is_alone = sys.getrefcount(base.obj) <= sys.getrefcount((_ := memoryview(bytearray(1))).obj)
        return len(base.obj) if is_alone else 0
    return len(base) if isinstance(base, bytes) else 0


def _other_references(views: list[Any]) -> int:
    return sys.getrefcount(views[0].base) - len(views)


def _is_plain_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    is_tensor = torch is not None and type(value) is torch.Tensor
    return is_tensor and str(value.layout) == "torch.strided" and not (value.requires_grad or value.is_nested)


def _trim(views: list[Any]) -> None:
    """These share one storage."""
    import torch

    if views[0].untyped_storage().nbytes() <= sum(each.nbytes for each in views):
        return
    with torch.inference_mode(False):
        is_alone = _other_holders(views) <= _other_holders([torch.empty(2)[:1]])
    for view in views if is_alone else ():
        torch.utils.swap_tensors(view, view.clone())  # type: ignore[no-untyped-call]


def _other_holders(views: list[Any]) -> set[tuple[int, ...]]:
    """The counts of all that holds the storage and each tensor that these are views of, less their own."""
    import torch

    uses = Counter(id(each._base) for each in views if each._base is not None)
    bases = {id(each._base): each._base for each in views if each._base is not None}
    of_storage = torch._C._storage_Use_Count(views[0].untyped_storage()._cdata) - len(views) - len(bases)
    of_bases = {(base._use_count() - uses[key], sys.getrefcount(base)) for key, base in bases.items()}
    return {(of_storage,), *of_bases}

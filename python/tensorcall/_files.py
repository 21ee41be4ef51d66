"""Checkpoint files, in the format of `torch.save`."""

import os
from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import Any, Literal

from . import _native
from ._errors import SerializationError
from ._values import splitter_for

_SCALARS = {type(None), bool, int, float, complex, str, bytes, bytearray}
_CONTAINERS = {list, tuple, set, frozenset, dict, OrderedDict, Counter}


def save(obj: object, path: str | os.PathLike[str]) -> None:
    """Writes plain data, tensors and arrays to a file that `load` and `torch.load` open.

    The file is replaced all at once, and stays as it was if this fails. CUDA tensors load on the CPU.

    Raises:
        SerializationError: `obj` holds something that could only be loaded by running code.
        OSError: The file cannot be written.
    """
    path = os.fspath(path)
    try:
        _native.save(obj, path)
    except SerializationError:
        if (objection := _find_objection(obj)) is None:
            raise
        raise SerializationError(f"cannot save '{os.fsdecode(path)}': {objection}") from None


def load(
    path: str | os.PathLike[str], *, mmap: bool = False, tensors: Literal["torch", "numpy"] | None = None
) -> Any:
    """Reads a file that `save` or `torch.save` wrote. It runs no code, and tensors load on the CPU.

    Args:
        mmap: Map the file, so that tensors are read when they are used. Changing them leaves the file alone.
        tensors: Make every tensor of this kind. By default each is what it was when it was saved, or an
            array if PyTorch is not installed.

    Raises:
        SerializationError: The file is damaged or of another kind, or it holds more than data.
        OSError: The file cannot be read.
    """
    obj, attributes = _native.load(os.fspath(path), bool(mmap), tensors)
    for tensor, state in attributes:
        # An array cannot have any.
        if hasattr(tensor, "__dict__"):
            vars(tensor).update(state)
    return obj


def _find_objection(obj: object) -> str | None:
    """Names the first thing that only a pickle can hold. The extension knows of it, but not where it is."""
    done: set[int] = set()
    # The containers around the current value: how each is reached, and what is left of it.
    around: dict[int, tuple[str, Iterator[tuple[str, object]]]] = {0: ("", iter([("obj", obj)]))}
    while around:
        _, rest = next(reversed(around.values()))
        for step, value in rest:
            cls = type(value)
            if cls in _SCALARS or id(value) in done or splitter_for(value):
                continue
            if cls in _CONTAINERS and id(value) not in around:
                around[id(value)] = step, _contents(value)
                break
            where = "".join(outer for outer, _ in around.values()) + step
            return f"at {where}: {_explain(value)}"
        else:
            done.add(around.popitem()[0])
    return None


def _contents(container: Any) -> Iterator[tuple[str, object]]:
    if isinstance(container, dict):
        for key, item in container.items():
            yield ".keys()", key
            yield f"[{key!r}]", item
        for name, item in getattr(container, "__dict__", {}).items():
            yield f".{name}", item
    else:
        for index, item in enumerate(container):
            yield f"[{index}]" if isinstance(container, list | tuple) else "", item


def _explain(value: object) -> str:
    cls = type(value)
    if cls in _CONTAINERS:
        return f"this {cls.__name__} contains itself, which a file cannot hold"
    name = f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")
    if hasattr(value, "__dlpack__"):
        name += f" with dtype {getattr(value, 'dtype', None)}"
    remedy = "save its state_dict()" if hasattr(cls, "state_dict") else "convert it to plain data and tensors"
    return f"an instance of {name} could only be loaded by running code: {remedy}"

"""Checkpoint files, in the format of `torch.save`."""

import os
import reprlib
import sys
from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import Any, Literal

from . import _native
from ._errors import SerializationError
from ._log import escaped
from ._values import splitter_for

_SCALARS = {type(None), bool, int, float, complex, str, bytes, bytearray}
_CONTAINERS = {list, tuple, set, frozenset, dict, OrderedDict, Counter}
# The packages, besides PyTorch, whose arrays and scalars load as what they were.
_ARRAY_PACKAGES = {"numpy", "ml_dtypes", "jax", "jaxlib"}


class _BadPathError(SerializationError, ValueError):
    """`open` raises a ValueError for the same."""


def save(obj: object, path: str | os.PathLike[str]) -> None:
    """Writes plain data, tensors and arrays to a file that `load` and `torch.load` open.

    The file is replaced all at once, and stays as it was if this fails. CUDA tensors load on the CPU.

    Raises:
        SerializationError: `obj` holds something that could only be loaded by running code.
        OSError: The file cannot be written.
    """
    name = _checked(path, "save")
    try:
        _native.save(obj, name)
    except SerializationError:
        if (objection := _find_objection(obj)) is None:
            raise
        raise SerializationError(escaped(f"cannot save '{os.fsdecode(name)}': {objection}")) from None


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
    obj, attributes = _native.load(_checked(path, "load"), bool(mmap), tensors)
    for tensor, state in attributes:
        # An array cannot have any.
        if hasattr(tensor, "__dict__"):
            vars(tensor).update(state)
    return obj


def is_storable(value: object) -> bool:
    """For what is neither a built-in scalar nor a container. The extension module asks this too."""
    package = type(value).__module__.partition(".")[0]
    if package in _ARRAY_PACKAGES:
        return splitter_for(value) is not None
    # The writer says why it refuses a reference.
    if type(value) is _native.Reference:
        return True
    if not sys.modules.get("torch"):
        return False
    from . import _torch_files

    return _torch_files.is_storable(value)


def _checked(path: str | os.PathLike[str], verb: str) -> bytes:
    name = os.fspath(path)
    try:
        if b"\0" not in (encoded := os.fsencode(name)):
            return encoded
        reason = "a path cannot have a NUL character"
    except UnicodeEncodeError as error:
        reason = f"the file system has no name for it ({error.reason})"
    raise _BadPathError(f"cannot {verb} {name[:4096]!r}: {reason}")


def _find_objection(obj: object) -> str | None:
    """Names the first thing that only a pickle can hold. The extension knows of it, but not where it is."""
    done: set[int] = set()
    # The containers around the current value: how each is reached, and what is left of it.
    around: dict[int, tuple[str, Iterator[tuple[str, object]]]] = {0: ("", iter([("obj", obj)]))}
    while around:
        _, rest = next(reversed(around.values()))
        for step, value in rest:
            cls = type(value)
            if cls in _SCALARS or id(value) in done:
                continue
            if (cls in _CONTAINERS or is_storable(value)) and id(value) not in around:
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
            yield f"[{key[:200]!r}]" if isinstance(key, str) else f"[{reprlib.repr(key)}]", item
    elif type(container) in _CONTAINERS:
        for index, item in enumerate(container):
            yield f"[{index}]" if isinstance(container, list | tuple) else "", item
    if type(container) is OrderedDict or _is_torch_tensor(container):
        for name, item in vars(container).items():
            yield f".{name}", item


def _is_torch_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _explain(value: object) -> str:
    cls = type(value)
    if cls in _CONTAINERS or is_storable(value):
        return f"this {cls.__name__} contains itself, which a file cannot hold"
    name = f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")
    if hasattr(value, "__dlpack__"):
        name += f" with dtype {getattr(value, 'dtype', None)}"
    if hasattr(cls, "state_dict"):
        remedy = "save its state_dict()"
    elif base := next((each for each in (str, int, float, bytes, dict) if isinstance(value, each)), None):
        remedy = f"convert it with {base.__name__}()"
    else:
        remedy = "convert it to plain data and tensors"
    return f"an instance of {name} could only be loaded by running code: {remedy}"

"""All that the package does with NumPy, beyond arrays of native numbers."""

import contextlib
from functools import partial
from typing import Any

import numpy as numpy
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from numpy.typing import NDArray

from ._errors import SerializationError, UsageError
from ._region import Region
from ._values import Parts, Splitter, adapter_for

KIND = "numpy"

# The dtypes of the ml_dtypes package that PyTorch has under the same name.
_EXTENSIONS = {
    "bfloat16",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
}
# The default of max_values.
_MOST_EXPANDED = 1 << 24
_QUANTIZED = {"qint8": "int8", "quint8": "uint8", "qint32": "int32"}


def dtype_named(name: str) -> numpy.dtype[Any]:
    if name in _EXTENSIONS:
        try:
            import ml_dtypes
        except ImportError:
            raise SerializationError(
                f"a tensor of {name} can be an array only if ml_dtypes is installed"
            ) from None
        scalar: type[numpy.generic] = getattr(ml_dtypes, name)
        return numpy.dtype(scalar)
    if not isinstance(vars(numpy).get(name := _QUANTIZED.get(name, name)), type) and name != "bool":
        raise SerializationError(f"a tensor of {name} needs PyTorch, since NumPy has no such dtype")
    return numpy.dtype(name)


def splitter_for(value: Any) -> Splitter | None:
    if type(value) not in (numpy.ndarray, numpy.memmap) and not isinstance(value, numpy.generic):
        return None
    dtype = value.dtype
    if _is_number(dtype):
        return _split_numbers
    # Only a pickle can name the package that any other added dtype comes from.
    return None if dtype.hasobject or dtype.isbuiltin == 2 else _split_as_bytes


def arrives_changed(value: Any) -> bool:
    """For a value that has a splitter: whether that loses anything which a pickle would keep."""
    dtype = value.dtype
    if type(value) is numpy.memmap:
        return True
    return bool(dtype.metadata or not dtype.isnative) if _is_number(dtype) else describe_dtype(dtype) is None


def describe_dtype(dtype: numpy.dtype[Any]) -> object:
    """Its text, or an empty array of it. None if neither has all there is to it."""
    if dtype.metadata or dtype.isalignedstruct or dtype.shape or dtype.type is numpy.record:
        return None
    if dtype.names is None:
        text = dtype.name if dtype.name in _EXTENSIONS else dtype.str
        return text if dtype.name in _EXTENSIONS or (dtype.isbuiltin != 2 and dtype.kind != "T") else None
    is_whole = all(describe_dtype(dtype[name].base) is not None for name in dtype.names)
    return numpy.empty(0, dtype) if is_whole and not dtype.hasobject and _packed(dtype) == dtype else None


def dtype_from(description: Any) -> object:
    if type(description) is not str:
        return description.dtype
    return dtype_named(description) if description in _EXTENSIONS else numpy.dtype(description)


def from_bytes(descr: Any, shape: tuple[int, ...], elements: Any, is_scalar: bool) -> Any:
    dtype = descr_to_dtype(descr)
    if dtype.hasobject:
        raise SerializationError("an array of objects cannot be made from bytes")
    array: NDArray[Any] = numpy.ndarray(shape, dtype, numpy.asarray(elements))
    return array[()] if is_scalar else array


def describe(array: NDArray[Any]) -> str:
    return "a masked array" if _is_masked(array) else f"{_full_name(array.dtype)} of shape {array.shape}"


def name_to_allocate(given: Any) -> str:
    try:
        dtype = numpy.dtype("" if given is None else given)  # NumPy would take None for float64.
    except TypeError:
        raise UsageError(f"dtype is {given!r}, but must be one of PyTorch's or NumPy's") from None
    if not _is_number(dtype) or not dtype.isnative:
        raise UsageError(f"only numbers in native byte order can be allocated, and not {dtype}")
    return str(dtype.name)


def is_dense(array: NDArray[Any]) -> bool:
    return _is_number(array.dtype)


def make_empty(array: NDArray[Any]) -> None:
    """Nothing can part an array from its memory, since its views rely on it for that."""


def why_unwritable(array: NDArray[Any]) -> str | None:
    if _is_masked(array):
        return "is a masked array, which has more to it than its elements"
    if not array.flags.writeable:
        return "is read-only"
    # A view of a tensor knows nothing of what has become of that.
    owner: Any = array
    while isinstance(owner, numpy.ndarray):
        owner = owner.base
    adapter = adapter_for(owner)
    return adapter.why_unwritable(owner) if adapter else None


def region(array: NDArray[Any]) -> Region:
    return Region(array.ctypes.data, array.shape, array.strides, array.itemsize)


plainly = contextlib.nullcontext


def plain_pair(target: NDArray[Any], source: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    """The target's memory, and an array of just its dtype. The source is an array or a tensor of the same
    shape, and of that dtype in any byte order."""
    if not isinstance(source, numpy.ndarray):
        source = adapter_for(source).to_array(source, target.dtype.newbyteorder("="))
    return numpy.asarray(target), numpy.asarray(source, target.dtype)


def note_write(target: NDArray[Any]) -> None:
    """Nothing counts the writes to an array."""


def clone(source: NDArray[Any]) -> NDArray[Any]:
    return source.copy()


def copier(target: NDArray[Any], source: NDArray[Any]) -> partial[None]:
    return partial(target.__setitem__, ..., source)


def to_bytes(source: NDArray[Any]) -> bytes:
    return source.tobytes()


def to_plain_bits(array: NDArray[Any]) -> NDArray[Any]:
    """What PyTorch can wrap: writable, row-major, in native byte order, and of a dtype that it knows."""
    plain = numpy.require(array, array.dtype.newbyteorder("="), ["C", "A", "W", "E"])
    # An axis of one element may have any stride.
    plain = plain.reshape(-1).reshape(plain.shape) if plain.size > 1 else plain.copy()
    return plain.view(f"i{plain.itemsize}") if plain.itemsize <= 8 else plain


def _is_masked(array: NDArray[Any]) -> bool:
    return type(array) is not numpy.ndarray and isinstance(array, numpy.ma.MaskedArray)


def _full_name(dtype: numpy.dtype[Any]) -> str:
    """All that matters but byte order and padding. A record's own name gives only its size."""
    if dtype.names is not None:
        return "{" + ", ".join(f"{name!r}: {_full_name(dtype[name])}" for name in dtype.names) + "}"
    return f"{_full_name(dtype.base)}{list(dtype.shape)}" if dtype.shape else dtype.name


def _is_number(dtype: numpy.dtype[Any]) -> bool:
    return dtype.name in _EXTENSIONS or (
        dtype.kind in "biufc" and dtype.char not in "gG" and dtype.isbuiltin != 2
    )


def _distinct(array: NDArray[Any]) -> NDArray[Any]:
    """What it is broadcast from. Only that may be copied, since the whole has not been held against the
    receiver's limits yet."""
    distinct: NDArray[Any] = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    return distinct


def require_room_to_expand(array: NDArray[Any]) -> None:
    """For an array of objects, which becomes a list of them before the receiver's limits are known."""
    if array.size > max(_MOST_EXPANDED, _distinct(array).size):
        raise SerializationError(
            f"a broadcast array of objects may have {_MOST_EXPANDED} elements, and this one has "
            f"{array.size}. Send what it is a view of, or a copy if the receiver's max_values allows "
            "that many"
        )


def _split_numbers(value: Any) -> Parts:
    array = numpy.asarray(value)
    name = array.dtype.name
    if name in _EXTENSIONS:
        array = array.view(f"u{array.itemsize}")
    # Rare layouts are copied: another byte order, or elements that are not aligned or evenly spaced.
    is_even = array.flags.aligned and all(stride % array.itemsize == 0 for stride in array.strides)
    native = _distinct(array).astype(array.dtype.name, copy=not is_even).view(array.dtype.name)
    if native.shape != array.shape:
        native = numpy.broadcast_to(native, array.shape)
    return "retyped", (native, name, isinstance(value, numpy.generic))


def _packed(record: numpy.dtype[Any]) -> numpy.dtype[Any]:
    fields: Any = record.fields
    # A field's entry is its dtype, its offset and perhaps its title.
    names = [(name, fields[name][2:]) for name in record.names or ()]
    return numpy.dtype([((*title, name) if title else name, record[name]) for name, title in names])


def _split_as_bytes(value: Any) -> Parts:
    shape, array = numpy.shape(value), _distinct(numpy.asarray(value))
    # A selection of fields is a view that still has the others' bytes between its own.
    if array.dtype.names and not array.dtype.isalignedstruct:
        array = array.astype(_packed(array.dtype), copy=False)
    array = numpy.asarray(array, order="C")
    elements = array.reshape(-1).view(numpy.uint8) if array.nbytes else numpy.empty(0, numpy.uint8)
    if array.nbytes and array.shape != shape:
        elements = numpy.broadcast_to(elements.reshape(*array.shape, -1), (*shape, array.itemsize))
    return "numpy_array", (dtype_to_descr(array.dtype), shape, elements, isinstance(value, numpy.generic))

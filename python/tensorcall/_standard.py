"""Harmless values of the standard library, NumPy and PyTorch, which pass with no listing.

Each travels as a name and its parts, and no pickle is involved. A peer chooses those parts, so a builder
takes nothing that it would have to iterate or parse at length.
"""

import builtins
import importlib
import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from ._errors import SerializationError

T = TypeVar("T")
Items = tuple[Any, ...]

_FACTORIES = (bool, bytearray, bytes, complex, dict, float, frozenset, int, list, set, str, tuple)
_DAY = ("year", "month", "day")
_TIME = ("hour", "minute", "second", "microsecond", "tzinfo", "fold")


class _Form(NamedTuple):
    # It returns None for a value that has more to it than such parts.
    split: Callable[[Any], Items | None]
    # It gets the class, and then the parts.
    build: Callable[..., object] = lambda cls, *parts: cls(*parts)


def split(value: object) -> Items | None:
    """The name and the parts, or None if it is no such value."""
    name = _name_of(value)
    if name is None or (parts := _FORMS[name].split(value)) is None:
        return None
    return name, *parts


def build(name: str, *parts: Any) -> object:
    if (form := _FORMS.get(_exactly(str, name))) is None:
        raise SerializationError(f"it holds a {name!r:.100}, which this release does not know")
    module, _, attribute = name.rpartition(".")
    try:
        cls = getattr(importlib.import_module(module), attribute)
    except ImportError:  # Without PyTorch a constant is its name, a tensor an array, and a result a tuple.
        if form in (_CONSTANT, _ATTRIBUTES):
            return parts[0]
        return parts[1:] if name == "torch.return_types" else parts
    return form.build(cls, *parts)


def _name_of(value: object) -> str | None:
    cls = type(value)
    if value is ...:
        return "builtins.Ellipsis"
    if cls.__module__ == "torch.return_types":
        return cls.__module__
    if isinstance(value, getattr(sys.modules.get("numpy"), "dtype", ())):
        return "numpy.dtype"
    # Some releases define a class in a private module of its package.
    for module in cls.__module__, str(cls.__module__).partition(".")[0]:
        name = f"{module}.{cls.__name__}"
        if name in _FORMS and getattr(sys.modules.get(module), cls.__name__, None) is cls:
            return name
    return None


def _exactly(cls: type[T], part: object) -> T:
    if type(part) is not cls:
        raise SerializationError(f"it has a {type(part).__name__} in the place of a {cls.__name__}")
    return part


def _build_time(cls: Any, *parts: Any) -> object:
    return cls(*parts[:-1], fold=parts[-1])


def _split_defaultdict(mapping: Any) -> Items | None:
    factory = mapping.default_factory
    return (factory and factory.__name__, dict(mapping)) if factory in (None, *_FACTORIES) else None


def _build_defaultdict(cls: Any, name: str | None, entries: object) -> object:
    factory = None if name is None else vars(builtins).get(name, NotImplemented)
    if factory not in (None, *_FACTORIES):
        raise SerializationError("it holds a defaultdict whose factory is no built-in type")
    return cls(factory, _exactly(dict, entries))


def _build_uuid(cls: Any, number: int, is_safe: object) -> object:
    return cls(int=number, is_safe=sys.modules["uuid"].SafeUUID(is_safe))


def _split_dtype(dtype: Any) -> Items | None:
    from ._numpy import describe_dtype

    return None if (description := describe_dtype(dtype)) is None else (description,)


def _build_dtype(_: type, description: object) -> object:
    from ._numpy import dtype_from

    return dtype_from(description)


def _split_objects(array: Any) -> Items | None:
    from ._numpy import require_room_to_expand

    if array.dtype.hasobject:
        require_room_to_expand(array)
    if array.dtype.kind != "O" or array.dtype.metadata:
        return None
    order = "F" if array.flags.fnc else "C"
    return array.shape, order, array.ravel(order).tolist()


def _build_objects(_: type, shape: object, order: str, items: object) -> object:
    flat = sys.modules["numpy"].fromiter(_exactly(list, items), object)
    return flat.reshape(_exactly(tuple, shape), order=order)


def _split_attributes(tensor: Any) -> Items | None:
    from ._torch import split_attributes

    return split_attributes(tensor)


def _build_attributes(_: type, plain: object, attributes: object) -> object:
    from ._torch import rebuild_subclass

    return rebuild_subclass(None, plain, _exactly(dict, attributes))


def _build_constant(cls: type, name: str) -> object:
    return _exactly(cls, vars(sys.modules["torch"]).get(name))


def _build_named_result(module: Any, name: str, *items: object) -> object:
    if (cls := vars(module).get(name)) not in module.all_return_types:
        raise SerializationError(f"this PyTorch has no result type {name!r:.100}")
    return cls(items)


_BOUNDS = _Form(attrgetter("start", "stop", "step"))
_TEXT = _Form(lambda value: (str(value),), lambda cls, text: cls(_exactly(str, text)))
_CONSTANT = _Form(lambda constant: (str(constant).removeprefix("torch."),), _build_constant)
_ATTRIBUTES = _Form(_split_attributes, _build_attributes)

_FORMS = {
    "builtins.Ellipsis": _Form(lambda _: (), lambda ellipsis: ellipsis),
    "builtins.range": _BOUNDS,
    "builtins.slice": _BOUNDS,
    "collections.defaultdict": _Form(_split_defaultdict, _build_defaultdict),
    "collections.deque": _Form(
        lambda deque: (list(deque), deque.maxlen), lambda cls, items, most: cls(_exactly(list, items), most)
    ),
    "datetime.date": _Form(attrgetter(*_DAY)),
    "datetime.datetime": _Form(attrgetter(*_DAY, *_TIME), _build_time),
    "datetime.time": _Form(attrgetter(*_TIME), _build_time),
    "datetime.timedelta": _Form(attrgetter("days", "seconds", "microseconds")),
    "datetime.timezone": _Form(lambda zone: zone.__getinitargs__()),
    "decimal.Decimal": _TEXT,
    "fractions.Fraction": _Form(
        attrgetter("numerator", "denominator"), lambda cls, above, below: cls(above, _exactly(int, below))
    ),
    "numpy.dtype": _Form(_split_dtype, _build_dtype),
    "numpy.ndarray": _Form(_split_objects, _build_objects),
    "pathlib.PosixPath": _TEXT,
    "pathlib.PurePosixPath": _TEXT,
    "pathlib.PureWindowsPath": _TEXT,
    "torch.Tensor": _ATTRIBUTES,
    "torch.layout": _CONSTANT,
    "torch.memory_format": _CONSTANT,
    "torch.nn.modules.module._IncompatibleKeys": _Form(tuple),
    "torch.nn.parameter.Parameter": _ATTRIBUTES,
    "torch.nn.utils.rnn.PackedSequence": _Form(tuple),
    "torch.qscheme": _CONSTANT,
    "torch.return_types": _Form(lambda result: (type(result).__name__, *result), _build_named_result),
    "types.SimpleNamespace": _Form(
        lambda space: (dict(vars(space)),), lambda cls, names: cls(**_exactly(dict, names))
    ),
    "uuid.UUID": _Form(lambda uuid: (uuid.int, uuid.is_safe.value), _build_uuid),
    "zoneinfo.ZoneInfo": _Form(lambda zone: zone.key and (zone.key,)),
}

"""Stores a result in tensors that exist already."""

from collections.abc import Iterator, Mapping
from typing import Any

from ._errors import SerializationError, UsageError
from ._values import adapter_for


def check_destination(destination: Any, path: str = "into") -> None:
    if isinstance(destination, Mapping | list | tuple):
        for key, item in destination.items() if isinstance(destination, Mapping) else enumerate(destination):
            check_destination(item, f"{path}[{key!r}]")
    elif destination is not None and not (
        (adapter := adapter_for(destination)) and adapter.is_writable(destination)
    ):
        raise UsageError(f"{path} must be a writable dense tensor or array, a list, tuple or dict, or None")


def receive_into(destination: Any, result: Any) -> Any:
    """Returns the result, with the destination's tensors in place of its own. Where the destination has None,
    the result's value stays. Nothing is written unless everything fits."""
    pairs = list(_pairs(destination, result, "into"))
    for target, source in pairs:
        adapter_for(target).copy(target, source)
    return _replaced(destination, result)


def _pairs(destination: Any, result: Any, path: str) -> Iterator[tuple[Any, Any]]:
    def mismatch(found: str) -> SerializationError:
        return SerializationError(
            f"the call ran, but its result does not fit {path}: {found}", may_have_run=True
        )

    if isinstance(destination, Mapping):
        if not isinstance(result, Mapping):
            raise mismatch(f"expected a dict, found {type(result).__name__}")
        if differing := destination.keys() ^ result.keys():
            raise mismatch(f"only one of them has the key {min(differing, key=repr)!r}")
        for key, item in result.items():
            yield from _pairs(destination[key], item, f"{path}[{key!r}]")
    elif isinstance(destination, list | tuple):
        if not isinstance(result, list | tuple) or len(result) != len(destination):
            raise mismatch(f"expected a list or tuple of length {len(destination)}")
        for index, item in enumerate(result):
            yield from _pairs(destination[index], item, f"{path}[{index}]")
    elif destination is not None:
        if _describe(result) != _describe(destination):
            raise mismatch(f"expected {_describe(destination)}, found {_describe(result)}")
        yield destination, result


def _describe(value: Any) -> str:
    adapter = adapter_for(value)
    return f"{adapter.dtype_name(value)} of shape {tuple(value.shape)}" if adapter else type(value).__name__


def _replaced(destination: Any, result: Any) -> Any:
    if isinstance(destination, Mapping):
        result.update({key: _replaced(destination[key], item) for key, item in result.items()})
        return result
    if isinstance(destination, list | tuple):
        items = list(map(_replaced, destination, result))
        return items if isinstance(result, list) else getattr(result, "_make", tuple)(items)
    return result if destination is None else destination

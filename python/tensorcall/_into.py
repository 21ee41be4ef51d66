"""Stores a result in tensors that exist already: all of it or nothing, unless they are borrowed."""

import contextlib
import copy
from collections import deque
from collections.abc import Mapping, MutableMapping
from functools import partial
from typing import Any

from . import _native
from ._errors import SerializationError, UsageError
from ._overlap import Write, without_conflicts
from ._values import Borrowed, adapter_for, as_array_if_scalar


def check_destination(destination: Any, path: str = "into") -> None:
    if isinstance(destination, Mapping | list | tuple):
        for key, item in destination.items() if isinstance(destination, Mapping) else enumerate(destination):
            check_destination(item, f"{path}[{key!r}]")
    elif destination is not None:
        _check_target(destination, path, has_run=False)


def outline(destination: Any) -> Any:
    """The same targets in new dicts and lists, which is the form that the extension module reads."""
    if isinstance(destination, Mapping):
        return {key: outline(item) for key, item in destination.items()}
    if isinstance(destination, list | tuple):
        return list(map(outline, destination))
    return destination.tensor if type(destination) is Borrowed else destination


def lending(options: _native.CallOptions, destination: Any) -> _native.CallOptions:
    """Options that let one call's reply be read straight into the borrowed targets. `receive_into` then finds
    those written, and copies the rest."""
    borrowed = _lend(destination, "into")
    return options if borrowed is None else options.with_into(borrowed)


def _lend(destination: Any, path: str) -> Any:
    """An outline with None for each part that has no borrowed target on the CPU."""
    if isinstance(destination, Mapping):
        entries = {key: _lend(item, f"{path}[{key!r}]") for key, item in destination.items()}
        return entries if any(item is not None for item in entries.values()) else None
    if isinstance(destination, list | tuple):
        items = [_lend(item, f"{path}[{index}]") for index, item in enumerate(destination)]
        return items if any(item is not None for item in items) else None
    if type(destination) is not Borrowed:
        return None
    target = destination.tensor
    _check_target(target, path, has_run=False)
    adapter = adapter_for(target)
    with adapter.plainly():
        # A call that fails may have written to it too.
        adapter.note_write(target)
        return target if getattr(target, "is_cpu", True) else None


def receive_into(destination: Any, result: Any) -> Any:
    """Returns the result, with the destination's tensors in place of its own. Where the destination has None,
    the result's value stays. All that can fail comes before the first write."""
    pairs: list[tuple[str, Any, Any]] = []
    merged = _match(destination, result, "into", pairs)
    with contextlib.ExitStack() as stack:
        for adapter in {adapter_for(target) for _, target, _ in pairs}:
            stack.enter_context(adapter.plainly())
        writes = [
            Write(path, *adapter_for(target).plain_pair(target, source)) for path, target, source in pairs
        ]
        copies = [write.adapter.copier(write.target, write.source) for write in without_conflicts(writes)]
        for _, target, _ in pairs:
            adapter_for(target).note_write(target)
        # No Python code runs in this loop, so neither does a signal handler: Ctrl-C comes before or after it.
        deque(map(partial.__call__, copies), maxlen=0)
    return merged


def _check_target(target: Any, path: str, *, has_run: bool) -> None:
    adapter = adapter_for(target)
    flaw = adapter.why_unwritable(target) if adapter else f"is a {type(target).__name__}"
    flaw = flaw or getattr(type(target), "_tensorcall_why_unwritable", None)
    if not flaw and adapter.region(target).overlaps_itself():
        flaw = "has elements that may share memory"
    if flaw:
        raise UsageError(
            f"{path} must be a writable dense tensor or array, a list, tuple or dict, or None, but it {flaw}",
            may_have_run=has_run,
        )


def _match(destination: Any, result: Any, path: str, pairs: list[tuple[str, Any, Any]]) -> Any:
    """Lists each target with its path and source, and returns what the call will. The result is left as it
    is, since in a collective it may be the caller's own."""

    def mismatch(found: str) -> SerializationError:
        return SerializationError(
            f"the call ran, but its result does not fit {path}: {found}", may_have_run=True
        )

    if destination is None:
        return result
    if isinstance(destination, Mapping):
        if not isinstance(result, Mapping):
            raise mismatch(f"expected a dict, found {type(result).__name__}")
        if differing := destination.keys() ^ result.keys():
            raise mismatch(f"only one of them has the key {min(differing, key=repr)!r}")
        entries = {
            key: _match(destination[key], item, f"{path}[{key!r}]", pairs) for key, item in result.items()
        }
        return _with_entries(result, entries)
    if isinstance(destination, list | tuple):
        if not isinstance(result, list | tuple) or len(result) != len(destination):
            raise mismatch(f"expected a list or tuple of length {len(destination)}")
        items = [
            _match(destination[index], item, f"{path}[{index}]", pairs) for index, item in enumerate(result)
        ]
        if hasattr(result, "n_fields"):  # One of PyTorch's named results.
            return type(result)(items)
        return items if isinstance(result, list) else getattr(result, "_make", tuple)(items)
    # It may have been freed or made read-only since it was first checked.
    _check_target(destination, path, has_run=True)
    source = as_array_if_scalar(result)
    if (expected := _describe(destination)) != (found := _describe(source)):
        raise mismatch(f"expected {expected}, found {found}")
    pairs.append((path, destination, source))
    return destination


def _describe(value: Any) -> str:
    adapter = adapter_for(value)
    return adapter.describe(value) if adapter else type(value).__name__


def _with_entries(mapping: Mapping[Any, Any], entries: dict[Any, Any]) -> Mapping[Any, Any]:
    """Of the mapping's own class, with its attributes, unless that cannot be changed."""
    if type(mapping) is not dict and isinstance(mapping, MutableMapping):
        with contextlib.suppress(TypeError):  # A frozen subclass of dict says so only when it is tried.
            changed = copy.copy(mapping)
            for key, item in entries.items():
                changed[key] = item
            return changed
    return entries

"""Takes a model apart into named tensors, and puts it together again."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy

from .._errors import UsageError
from .._values import adapter_for

# The named tensors, and what `assemble` needs besides. In a list, the names are empty.
Parts = tuple[list[tuple[str, Any]], Any]

INTEGER_RULES = ("max", "mean")

# All ranks share a table's rows already. To average copies of them would undo the steps taken meanwhile.
leaves_out_tables = ContextVar("leaves_out_tables", default=False)


def state_of(model: Any) -> Any:
    token = leaves_out_tables.set(True)
    try:
        return model.state_dict() if hasattr(model, "state_dict") else model
    finally:
        leaves_out_tables.reset(token)


def take_apart(model: Any, order: Sequence[str] = ()) -> Parts:
    """A dict with the names in `order` is put in that order."""
    model = state_of(model)
    if isinstance(model, Mapping):
        form = "dict"
        names = order if model.keys() == set(order) else model
        if odd := [name for name in names if not (name and isinstance(name, str))]:
            raise UsageError(f"the names of tensors must be text, and one is {odd[0]!r}")
        named = [(name, _dense(model[name], repr(name))) for name in names]
    elif isinstance(model, list | tuple):
        form = "list"
        named = [("", _dense(each, f"item {index}")) for index, each in enumerate(model)]
    elif adapter_for(model):
        form = "tensor"
        named = [("", _dense(model, "it"))]
    else:
        raise UsageError(f"this is a {type(model).__name__}, but must be a dict or list of tensors or arrays")
    is_torch = any(not isinstance(tensor, numpy.ndarray) for _, tensor in named)
    metadata = {"form": form, "kind": "torch" if is_torch else "numpy"}
    # The versions of modules, by which load_state_dict converts old state.
    if hasattr(model, "_metadata"):
        metadata["modules"] = model._metadata
    return named, metadata


def on_host(parts: Parts) -> Parts:
    named, metadata = parts
    copies: dict[object, Any] = {}

    def copy(tensor: Any) -> Any:
        if not is_on_device(tensor):
            return tensor
        # Tied tensors stay so.
        key = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if key not in copies:
            copies[key] = tensor.cpu()
        return copies[key]

    return [(name, copy(tensor)) for name, tensor in named], metadata


def is_on_device(tensor: Any) -> bool:
    return not (isinstance(tensor, numpy.ndarray) or tensor.is_cpu)


def assemble(parts: Parts) -> Any:
    named, metadata = parts
    # From C++ it may be anything.
    notes = metadata if isinstance(metadata, dict) else {}
    if notes.get("form") == "tensor":
        return named[0][1]
    if notes.get("form") != "dict" and not any(name for name, _ in named):
        return [tensor for _, tensor in named]
    if "modules" not in notes:
        return dict(named)
    state: Any = OrderedDict(named)
    state._metadata = notes["modules"]
    return state


def _dense(value: Any, title: str) -> Any:
    if isinstance(value, numpy.ndarray | numpy.generic):
        value = numpy.asarray(value)
    adapter = adapter_for(value)
    if not (adapter and adapter.is_dense(value)):
        raise UsageError(
            f"{title} must be a dense tensor or array of numbers, and is a {type(value).__name__}"
        )
    return value if isinstance(value, numpy.ndarray) else value.detach()

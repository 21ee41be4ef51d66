"""Takes a model apart into named tensors, and puts it together again."""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy

from .._errors import UsageError
from .._values import adapter_for
from ._slices import Slice

# In a list, the names are empty.
Named = list[tuple[str, Any]]
Pairs = Collection[tuple[str, Any]]
# The named tensors, and what `assemble` needs besides.
Parts = tuple[Named, Any]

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
    pairs = named_values(model)
    if isinstance(model, Mapping) and model.keys() == set(order):
        pairs = [(name, model[name]) for name in order]
    named = [(name, as_dense(value, title_of(name, index))) for index, (name, value) in enumerate(pairs)]
    return named, metadata_of(model, named)


def named_values(state: Any) -> Pairs:
    if isinstance(state, Mapping):
        require_names(state.keys())
        return state.items()
    if isinstance(state, list | tuple):
        return [("", each) for each in state]
    if adapter_for(state):
        return [("", state)]
    raise UsageError(f"this is a {type(state).__name__}, but must be a dict or list of tensors or arrays")


def require_names(names: Iterable[Any]) -> None:
    if odd := [name for name in names if not (isinstance(name, str) and name)]:
        raise UsageError(f"the names of tensors must be text, and one is {odd[0]!r}")


def title_of(name: str, index: int) -> str:
    return repr(name) if name else f"item {index}"


def metadata_of(state: Any, named: Pairs) -> dict[str, Any]:
    form = "dict" if isinstance(state, Mapping) else "list" if isinstance(state, list | tuple) else "tensor"
    metadata = {"form": form, "kind": kind_of(named)}
    # The versions of modules, by which load_state_dict converts old state.
    if hasattr(state, "_metadata"):
        metadata["modules"] = state._metadata
    return metadata


def kind_of(named: Pairs) -> str:
    tensors = (value.tensor if isinstance(value, Slice) else value for _, value in named)
    return "numpy" if all(isinstance(each, numpy.ndarray | numpy.generic) for each in tensors) else "torch"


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


def as_dense(value: Any, title: str) -> Any:
    if isinstance(value, numpy.ndarray | numpy.generic):
        value = numpy.asarray(value)
    adapter = adapter_for(value)
    if not (adapter and adapter.is_dense(value)):
        raise UsageError(
            f"{title} must be a dense tensor or array of numbers, and is a {type(value).__name__}"
        )
    return value if isinstance(value, numpy.ndarray) else value.detach()

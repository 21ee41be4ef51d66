"""Any picklable values as a packet of plain data and tensors, which the agent carries as it is."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, strided
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from .._classes import Classes
from .._errors import UsageError
from .._native import Converted
from .._pickling import Pickler, Unpickler
from .._values import Borrowed
from ._contexts import Context
from ._recording import record_receipt, record_sending, watch_overlapping
from ._views import find_overlaps, reduce_view, restore_overlaps

# A record or None; a pickle and the overlaps of the parts, or None; and the parts. Without a pickle, the
# parts are the values.
Packet = tuple[Any, ...]

_PLAIN = frozenset({type(None), bool, int, float, str, bytes})
_ANY_CLASS = Classes(allow_pickle=True)
# By class, how a program wants its objects pickled in calls.
reducers: dict[type, Callable[[Any], Any]] = {}


class Travels:
    """Can be pickled in a call, and nowhere else."""

    __slots__ = ()

    def _reduce_in_call(self) -> tuple[Any, ...]:
        raise NotImplementedError


def pack(values: tuple[object, ...], context: Context | None, is_result: bool = False) -> Packet:
    stream, parts = (None, values) if _are_plain(values) else dump(values, context is not None)
    return (context and record_sending(context, parts, is_result), stream, *parts)


def pack_result(values: tuple[object, ...], context: Context | None) -> Packet | Converted:
    """Other threads can run while it is pickled, so its tensors are copied first."""
    if _are_plain(values):
        return (context and record_sending(context, values, is_result=True), None, *values)
    converted = Converted(values)
    converted.result = pack(values, context, is_result=True)
    return converted


def unpack(packet: Packet) -> Sequence[Any]:
    parts = packet[2:] if packet[0] is None else record_receipt(packet[0], packet[2:])
    if packet[1] is None:
        return parts
    stream, overlaps = packet[1]
    restore_overlaps(parts, overlaps)
    for _, views in overlaps:
        watch_overlapping([parts[index] for index, *_ in views])
    values: Sequence[Any] = Unpickler(stream, parts).load()
    return values


def _are_plain(values: tuple[Any, ...]) -> bool:
    tensors = 0
    for value in values:
        if type(value) not in _PLAIN:
            if type(value) is not Tensor or value.__dict__ or not _is_compact(value):
                return False
            tensors += 1
    return tensors < 2 or not find_overlaps(values)


def _is_compact(tensor: Tensor) -> bool:
    return tensor.layout is strided and tensor.is_contiguous()


def dump(values: object, is_recorded: bool) -> tuple[tuple[bytes, object], list[object]]:
    owned: set[int] = set()
    while True:
        pickler = _Pickler(is_recorded, owned)
        stream = pickler.dumps(values)
        # A parameter may have come before its module.
        if owned.isdisjoint(pickler.recorded_parameters):
            break
    if (
        kind := next((kind for key, kind in pickler.unrecorded.items() if key not in owned), None)
    ) is not None:
        raise UsageError(
            f"no gradient can flow back through a call for a {kind}, since its class pickles it. Send its "
            "detach(), or the plain tensors that it is made of"
        )
    return (stream, find_overlaps(pickler.leaves)), pickler.leaves


class _Pickler(Pickler):
    """A module or an optimizer arrives as a copy that trains on its own, so its parameters must be leaves,
    and are not recorded. `owned` gathers their ids."""

    def __init__(self, is_recorded: bool, owned: set[int]) -> None:
        super().__init__(_ANY_CLASS)
        self._is_recorded = is_recorded
        self._owned = owned
        self.recorded_parameters: set[int] = set()
        # By id, the kinds of tensors that need a gradient, and would get none.
        self.unrecorded: dict[int, str] = {}

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is _Leaf:
            return self.reduce_to_leaf(value.tensor)
        if kind is Tensor and not vars(value) and not value.is_meta and not value.is_nested:
            if value.layout is not strided or value.is_contiguous():
                return self.reduce_to_leaf(value)
            rebuild, tensor, arguments = reduce_view(value, self._is_recorded)
            return rebuild, (_Leaf(tensor), *arguments)
        if kind is Parameter and self._is_recorded and value.requires_grad:
            plain = _attached(value) if self._records(value) else value.detach()
            return _as_parameter, (plain,), vars(value) or None, None, None, _set_attributes
        if kind is Borrowed and self._is_recorded and getattr(value.tensor, "requires_grad", False):
            return self.reduce_to_leaf(value.tensor)
        if kind in reducers:
            return reducers[kind](value)
        if isinstance(value, Travels):
            return value._reduce_in_call()
        if self._is_recorded and isinstance(value, Module):
            self._own(value._parameters.values())
        elif self._is_recorded and isinstance(value, Optimizer):
            self._own(each for group in value.param_groups for each in group["params"])
        reduced = super().reducer_override(value)
        if (
            reduced is NotImplemented
            and self._is_recorded
            and isinstance(value, Tensor)
            and value.requires_grad
        ):
            self.unrecorded[id(value)] = "nested tensor" if value.is_nested else kind.__name__
        return reduced

    def plain_of(self, tensor: Tensor, detached: Tensor) -> object:
        if not (self._is_recorded and detached.requires_grad):
            return detached
        if isinstance(tensor, Parameter) and not self._records(tensor):
            return _Trainable(detached.detach())
        return _attached(tensor)

    def _own(self, parameters: Iterable[object]) -> None:
        self._owned.update(id(each) for each in parameters if isinstance(each, Parameter))

    def _records(self, parameter: Tensor) -> bool:
        if id(parameter) in self._owned:
            return False
        self.recorded_parameters.add(id(parameter))
        return True


class _Leaf:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class _Trainable:
    """Arrives as a Parameter, and is not recorded."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return _as_parameter, (self.tensor,)


def _attached(tensor: Tensor) -> Tensor:
    """A plain tensor through which a gradient reaches this one."""
    with torch._C.DisableTorchFunction(), torch.enable_grad():
        return tensor.as_subclass(Tensor) if tensor.layout is strided else tensor.clone()


def _as_parameter(tensor: Tensor) -> Tensor:
    """One that leads back to its sender is no leaf. This mark is how PyTorch makes any tensor a Parameter."""
    if tensor.is_leaf:
        return Parameter(tensor.detach())
    vars(tensor)["_is_param"] = True
    return tensor


def _set_attributes(tensor: Tensor, attributes: dict[str, object]) -> None:
    vars(tensor).update(attributes)

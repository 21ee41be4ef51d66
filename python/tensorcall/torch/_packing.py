"""Any picklable values as a packet of plain data and tensors, which the agent carries as it is."""

import io
import pickle
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from torch import Tensor, strided
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from .._native import Converted, Reference
from .._values import Borrowed
from ._contexts import Context
from ._recording import record_receipt, record_sending
from ._views import reduce_view

# A record or None, a pickle or None, and the parts. Without a pickle, the parts are the values.
Packet = tuple[Any, ...]

_PLAIN = frozenset({type(None), bool, int, float, str, bytes})


class Travels:
    """Can be pickled in a call, and nowhere else."""

    __slots__ = ()

    def _reduce_in_call(self) -> tuple[Any, ...]:
        raise NotImplementedError


def pack(values: tuple[object, ...], context: Context | None) -> Packet:
    stream, parts = (None, values) if _are_plain(values) else _dump(values, context is not None)
    return (context and record_sending(context, parts), stream, *parts)


def pack_result(values: tuple[object, ...], context: Context | None) -> Packet | Converted:
    """Other threads can run while it is pickled, so its tensors are copied first."""
    if _are_plain(values):
        return (context and record_sending(context, values), None, *values)
    converted = Converted(values)
    converted.result = pack(values, context)
    return converted


def unpack(packet: Packet) -> Sequence[Any]:
    parts = packet[2:] if packet[0] is None else record_receipt(packet[0], packet[2:])
    return parts if packet[1] is None else _Unpickler(packet[1], parts).load()


def _are_plain(values: tuple[object, ...]) -> bool:
    for value in values:  # noqa: SIM110 - a generator is slower
        if type(value) not in _PLAIN and not (
            type(value) is Tensor and value.layout is strided and value.is_contiguous()
        ):
            return False
    return True


def _is_compact(tensor: Tensor) -> bool:
    return tensor.layout is strided and tensor.is_contiguous()


def _dump(values: object, is_recorded: bool) -> tuple[bytes, list[object]]:
    owned: set[int] = set()
    while True:
        stream = io.BytesIO()
        pickler = _Pickler(stream, is_recorded, owned)
        pickler.dump(values)
        # A parameter may have come before its module.
        if not owned or owned.isdisjoint(map(id, pickler.parts)):
            return stream.getvalue(), pickler.parts


# A pickle names it, and its reader supplies what it stands for.
def _part(index: int) -> NoReturn:
    raise NotImplementedError


class _Pickler(pickle.Pickler):
    """A module or an optimizer arrives as a copy that trains on its own, so its parameters must be leaves,
    and are not recorded. `owned` gathers their ids."""

    def __init__(self, stream: io.BytesIO, is_recorded: bool, owned: set[int]) -> None:
        super().__init__(stream, protocol=5)
        self.parts: list[object] = []
        self._is_recorded = is_recorded
        self._owned = owned

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor or (type(value) is Parameter and self._records(value)):
            if value.layout is not strided or value.is_contiguous():
                return self._reduce_to_part(value)
            rebuild, tensor, arguments = reduce_view(value, self._is_recorded)
            return rebuild, (_Part(tensor), *arguments)
        if type(value) is Parameter and not (self._is_recorded or vars(value)) and _is_compact(value):
            return self._reduce_to_part(value)
        if type(value) is Borrowed:
            needs_gradient = self._is_recorded and getattr(value.tensor, "requires_grad", False)
            return self._reduce_to_part(value.tensor if needs_gradient else value)
        if type(value) is _Part:
            return self._reduce_to_part(value.tensor)
        if type(value) is Reference:
            return self._reduce_to_part(value)
        if isinstance(value, Travels):
            return value._reduce_in_call()
        if self._is_recorded and isinstance(value, Module):
            self._own(value._parameters.values())
        elif self._is_recorded and isinstance(value, Optimizer):
            self._own(each for group in value.param_groups for each in group["params"])
        return NotImplemented

    def _own(self, parameters: Iterable[object]) -> None:
        self._owned.update(id(each) for each in parameters if type(each) is Parameter)

    def _records(self, parameter: Parameter) -> bool:
        return self._is_recorded and parameter.requires_grad and id(parameter) not in self._owned

    def _reduce_to_part(self, value: object) -> tuple[Any, ...]:
        self.parts.append(value)
        return _part, (len(self.parts) - 1,)


class _Part:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: bytes, parts: Sequence[object]) -> None:
        super().__init__(io.BytesIO(stream))
        self._parts = parts

    def find_class(self, module: str, name: str) -> Any:
        return (
            self._parts.__getitem__
            if name == "_part" and module == __name__
            else super().find_class(module, name)
        )

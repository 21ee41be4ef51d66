"""Any picklable values as a packet of plain data and tensors, which the agent carries as it is."""

import io
import pickle
from collections.abc import Sequence
from typing import Any, NoReturn

from torch import Tensor, stack, strided
from torch.nn import Module, Parameter

from .._native import Reference
from ._contexts import Context
from ._recording import record_receipt, record_sending

# A record or None, a pickle or None, and the parts. Without a pickle, the parts are the values.
Packet = tuple[Any, ...]

_PLAIN = frozenset({type(None), bool, int, float, str, bytes})


class Travels:
    """Can be pickled in a call, and nowhere else."""

    __slots__ = ()

    def _reduce_in_call(self) -> tuple[Any, ...]:
        raise NotImplementedError


def pack(values: tuple[object, ...], context: Context | None) -> Packet:
    stream = None
    parts: Sequence[object] = values
    for value in values:
        if not (
            value.layout is strided and value.is_contiguous()
            if type(value) is Tensor
            else type(value) in _PLAIN
        ):
            stream, parts = _dump(values, context is not None)
            break
    return (context and record_sending(context, parts), stream, *parts)


def unpack(packet: Packet) -> Sequence[Any]:
    parts = packet[2:] if packet[0] is None else record_receipt(packet[0], packet[2:])
    return parts if packet[1] is None else _Unpickler(packet[1], parts).load()


def _dump(values: object, is_recorded: bool) -> tuple[bytes, list[object]]:
    stream = io.BytesIO()
    pickler = _Pickler(stream, is_recorded)
    pickler.dump(values)
    return stream.getvalue(), pickler.parts


# A pickle names it, and its reader supplies what it stands for.
def _part(index: int) -> NoReturn:
    raise NotImplementedError


def _not_contiguous(tensor: Tensor) -> Tensor:
    """Only the elements of a view travel, and PyTorch's users expect it to arrive with gaps."""
    if not tensor.is_contiguous():
        return tensor
    if tensor.is_leaf and tensor.requires_grad:
        return _not_contiguous(tensor.detach()).detach().requires_grad_()
    return stack((tensor, tensor), dim=-1)[..., 0]


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, is_recorded: bool) -> None:
        super().__init__(stream, protocol=5)
        self.parts: list[object] = []
        self._is_recorded = is_recorded
        self._in_modules: set[int] = set()

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor or (type(value) is Parameter and self._records(value)):
            if value.layout is strided and not value.is_contiguous():
                return _not_contiguous, (_Part(value),)
            return self._reduce_to_part(value)
        if type(value) is _Part:
            return self._reduce_to_part(value.tensor)
        if type(value) is Reference:
            return self._reduce_to_part(value)
        if isinstance(value, Travels):
            return value._reduce_in_call()
        if self._is_recorded and isinstance(value, Module):
            self._in_modules.update(map(id, value._parameters.values()))
        return NotImplemented

    # A module arrives as a copy that can be trained on its own, so its parameters must be leaves.
    def _records(self, parameter: Parameter) -> bool:
        return self._is_recorded and parameter.requires_grad and id(parameter) not in self._in_modules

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

"""What files need of PyTorch beyond what messages do. It is imported only once PyTorch is."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from ._torch import _SMALL_TYPES, Retyped, region
from ._values import splitter_for

_STORED_INTEGERS = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}


class Parts(NamedTuple):
    """The tag and the items of a sparse or quantized tensor, or no tag and a dense tensor on the CPU."""

    tag: str
    items: tuple[Any, ...]
    is_parameter: bool
    is_negated: bool = False


def is_storable(value: object) -> bool:
    if isinstance(value, Tensor):
        return type(value) in (Tensor, Parameter, *_SMALL_TYPES) and splitter_for(value.detach()) is not None
    return type(value) in (torch.Size, torch.dtype, torch.device, Retyped)


class Tensors:
    """Takes the tensors of one file apart, into views that share memory as they do."""

    def __init__(self) -> None:
        # By the device and address of a storage: that storage, so that no other takes its address, its
        # counterpart on the host, and the spans that have been copied there.
        self._copies: dict[tuple[torch.device, int], tuple[object, Tensor, set[tuple[int, int]]]] = {}

    def take_apart(self, tensor: Tensor) -> Parts:
        plain, is_parameter = tensor.detach(), isinstance(tensor, Parameter)
        if plain.layout == torch.strided and not plain.is_quantized:
            if is_negated := plain.is_neg():
                plain = torch._neg_view(plain)
            return Parts("", (self._on_host(plain),), is_parameter, is_negated)
        splitter = splitter_for(plain)
        assert splitter is not None
        tag, items = splitter(plain)
        if plain.is_quantized:
            # The splitter has copied the integers.
            stored = _view_like(plain, plain.untyped_storage(), _STORED_INTEGERS[plain.dtype])
            items = Retyped(self._on_host(stored), str(plain.dtype).removeprefix("torch.")), *items[1:]
        return Parts(tag, items, is_parameter)

    def _on_host(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cuda:
            return tensor
        storage = tensor.untyped_storage()
        start, end = (address - storage.data_ptr() for address in region(tensor).span())
        # The extension module copies an empty tensor, and refuses one whose storage has been freed.
        if not 0 <= start < end <= storage.nbytes():
            return tensor
        key = tensor.device, storage.data_ptr()
        if key not in self._copies or len(self._copies[key][1]) < end:
            # The pages that no view reaches are never touched, and take no memory.
            self._copies[key] = storage, torch.empty(storage.nbytes(), dtype=torch.uint8, device="cpu"), set()
        _, host, copied = self._copies[key]
        if not {(start, end), (0, len(host))} & copied:
            host[start:end].copy_(
                torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)[start:end]
            )
            copied.add((start, end))
        view = _view_like(tensor, host.untyped_storage(), tensor.dtype)
        return view.conj() if tensor.is_conj() else view


def _view_like(model: Tensor, storage: torch.UntypedStorage, dtype: torch.dtype) -> Tensor:
    view = torch.empty(0, dtype=dtype, device=storage.device)
    return view.set_(storage, model.storage_offset(), model.shape, model.stride())


def as_parameter(quantized: Tensor) -> Parameter:
    return Parameter(quantized, requires_grad=False)


def move_to(tensor: Tensor, record: Tensor, offset: int, strides: list[int], is_negated: bool) -> None:
    """Makes a loaded tensor a view of the storage that has all the bytes of its record."""
    with torch.no_grad():
        tensor.set_(record.untyped_storage(), offset, tensor.shape, strides)
    if is_negated:
        torch._C._set_neg(tensor, True)

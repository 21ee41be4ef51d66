"""TensorDicts travel as plain nests of tensors, so neither side has to allow pickles."""

from typing import Any

import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase, is_tensor_collection


def pack(td: Any) -> tuple[list[int], dict[str, object]]:
    """A TensorDict becomes its batch size and its entries. Each entry that is no tensor names its kind."""
    return list(td.batch_size), {key: _pack_entry(value) for key, value in td.items()}


def _pack_entry(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, NonTensorData):
        return "data", value.data
    if isinstance(value, NonTensorStack):
        return "stack", [_pack_entry(row) for row in value.unbind(0)]
    if is_tensor_collection(value):
        return "nested", pack(value)
    return "data", value


def unpack(packed: Any) -> TensorDictBase:
    match packed:
        case list(batch_size), dict(entries):
            return TensorDict(
                {key: _unpack_entry(each, batch_size) for key, each in entries.items()}, batch_size
            )
    raise TypeError(
        f"a {type(packed).__name__} arrived in the place of a TensorDict: call with a PolicyClient"
    )


def _unpack_entry(packed: Any, batch_size: list[int]) -> Any:
    match packed:
        case torch.Tensor():
            return packed
        case "data", data:
            return NonTensorData(data, batch_size=batch_size)
        case "stack", list(rows):
            return NonTensorStack(*(_unpack_entry(row, batch_size[1:]) for row in rows))
        case "nested", nested:
            return unpack(nested)
    raise TypeError(f"a TensorDict's entry arrived as a {type(packed).__name__}, and not as a torch tensor")

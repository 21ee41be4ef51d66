"""In place of `torch.distributed.rpc.internal`: the pickler of calls, for programs that use it themselves."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

from ..._pickling import Unpickler
from .._packing import dump, reducers

__all__ = ["RPCExecMode", "_internal_rpc_pickler", "deserialize", "serialize"]


class RPCExecMode(enum.Enum):
    SYNC = "sync"
    ASYNC = "async"
    ASYNC_JIT = "async_jit"
    REMOTE = "remote"


def serialize(obj: object) -> tuple[bytes, list[object]]:
    """A pickle, and the tensors and references that it leaves out."""
    (stream, _), parts = dump(obj, is_recorded=False)
    return stream, parts


def deserialize(binary_data: bytes, tensor_table: Sequence[object]) -> Any:
    return Unpickler(binary_data, tensor_table).load()


class _InternalPickler:
    serialize = staticmethod(serialize)
    deserialize = staticmethod(deserialize)

    def _register_reducer(self, obj_class: type, reducer: Callable[[Any], Any]) -> None:
        """It applies to exactly that class, in calls alone. The first one for a class stays."""
        reducers.setdefault(obj_class, reducer)


_internal_rpc_pickler = _InternalPickler()

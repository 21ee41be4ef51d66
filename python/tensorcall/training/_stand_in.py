"""The base of the tensors that stand for something of a table's."""

from typing import Any

import torch
from torch import Tensor


class StandIn(Tensor):
    """It means more than its elements only in this process, so it is pickled as a plain tensor."""

    # `into` writes to memory directly, and looks for this.
    _tensorcall_why_unwritable = (
        "stands for an embedding table or its gradient, whose rows it would not reach: put None in its place"
    )

    def plain(self) -> Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            return self.as_subclass(Tensor)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

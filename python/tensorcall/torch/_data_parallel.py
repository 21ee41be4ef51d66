"""Which leaves belong to a DistributedDataParallel module. Its hooks are in C++ and cannot be seen from a
parameter, so the end of its forward pass is wrapped while RPC is initialized."""

import threading
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel, distributed

from .._errors import UsageError
from ._compiling import skips_frames

_pytorchs_post_forward: Any = DistributedDataParallel._post_forward
_pytorchs_rrefs = {name: vars(distributed).get(name) for name in ("RRef", "RPC_AVAILABLE")}
_lock = threading.Lock()
_replicas: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


@skips_frames
def _post_forward(replica: DistributedDataParallel, output: object) -> Any:
    # The other reducer is made of ordinary hooks, and must stay traceable.
    if not replica._use_python_reducer:
        with _lock:
            _replicas.add(replica)
    return _pytorchs_post_forward(replica, output)


def watch_replicas(watches: bool) -> None:
    module: Any = DistributedDataParallel
    module._post_forward = _post_forward if watches else _pytorchs_post_forward


def look_into_rrefs(kind: type | None) -> None:
    """To find unused parameters, the module looks for the tensors in its output, and into an RRef. It knows
    one class of those, or none in a PyTorch without RPC. None restores that."""
    vars(distributed).update({"RRef": kind, "RPC_AVAILABLE": True} if kind else _pytorchs_rrefs)


def has_replicas() -> bool:
    """If so, this process's part of a backward pass may wait for other ranks at its end."""
    return bool(_replicas)


def replicas_of(leaves: Iterable[Tensor]) -> list[DistributedDataParallel]:
    """The modules that have any of the leaves."""
    if not _replicas:
        return []
    with _lock:
        known = list(_replicas)
    ids = set(map(id, leaves))
    found = [replica for replica in known if not ids.isdisjoint(map(id, replica.parameters()))]
    for replica in found:
        if replica._delay_all_reduce_params:
            _refuse("delay_all_reduce_named_params")
        if getattr(replica, "require_manual_backward_finalization", False):
            _refuse("require_manual_backward_finalization")
    return found


def _refuse(option: str) -> None:
    raise UsageError(
        f"DistributedDataParallel with {option} averages gradients where an autograd context does not get "
        "them: leave that option out"
    )

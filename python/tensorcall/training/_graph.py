"""What the running backward pass trains."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import graph

_RUN_BACKWARD = graph._engine_run_backward.__code__


def leaves_of_this_pass() -> Iterator[Tensor | None]:
    """The tensors into which it accumulates gradients. None stands for those that cannot be seen."""
    nodes = _roots_below(sys._getframe())
    # A device's thread may end a pass that another thread has begun.
    nodes = nodes or [each for top in sys._current_frames().values() for each in _roots_below(top)]
    if not nodes:
        yield None
    seen = {None, *nodes}
    while nodes:
        node = nodes.pop()
        if hasattr(node, "variable"):
            if torch._C._will_engine_execute_node(node):
                yield node.variable
        # A reentrant checkpoint has a graph of its own, which exists only while it runs.
        elif "Checkpoint" in node.name():
            yield None
        for each, _ in node.next_functions:
            if each not in seen:
                seen.add(each)
                nodes.append(each)


def _roots_below(frame: FrameType | None) -> list[Any]:
    """A hook can follow the graph only towards its leaves. Only the engine's caller knows the roots."""
    while frame is not None and frame.f_code is not _RUN_BACKWARD:
        frame = frame.f_back
    roots = () if frame is None else frame.f_locals["t_outputs"]
    nodes = (each.grad_fn if isinstance(each, Tensor) else each.node for each in roots)
    return [each for each in nodes if each is not None]

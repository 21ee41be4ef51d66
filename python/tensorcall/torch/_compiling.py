"""Keeps `torch.compile` out of this package. It would trace the recording of a call, and so lose the
gradient."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

from .._errors import UsageError

F = TypeVar("F", bound=Callable[..., Any])


def skips_frames(function: F) -> F:
    """The compiler starts on neither the function nor what it calls. It may still inline the function."""
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    return function


def never_compiled(function: F) -> F:
    """A call of the function is a graph break. Unlike `torch.compiler.disable`, this adds no wrapper to each
    call, and does not import the compiler, which takes seconds."""
    vars(function)["_torchdynamo_disable"] = True
    return skips_frames(function)


def refuse_compiled_autograd() -> None:
    """It runs nodes in an order of its own, in which workers would wait for each other."""
    if getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False):
        raise UsageError(
            "compiled autograd cannot run a distributed backward pass: call backward outside the compiled "
            "function, or turn torch._dynamo.config.compiled_autograd off"
        )

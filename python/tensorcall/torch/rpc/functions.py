"""Decorators for functions that are called remotely."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from .._worker import ASYNC_MARK

__all__ = ["async_execution"]

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def async_execution(fn: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Marks a function that returns a torch Future. The reply is that future's value, and no thread waits for
    it. It goes under `staticmethod` or `classmethod`."""

    @functools.wraps(fn)
    def marked(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        return fn(*args, **kwargs)

    setattr(marked, ASYNC_MARK, fn)
    return marked

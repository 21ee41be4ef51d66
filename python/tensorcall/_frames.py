"""Keeps a handler's local variables alive until its result has been copied.

Python frees them after `with lock: return weights` has released the lock, and PyTorch lets go of the GIL to
free a tensor. Another thread could then take the lock and write to the weights. A frame that something refers
to keeps its variables, so this gets hold of the handler's frame as that starts.
"""

import dis
import inspect
import sys
import threading
from functools import lru_cache, partial
from types import CodeType, FrameType, FunctionType, MethodType


class _ThisThread(threading.local):
    wanted: CodeType | None = None
    frame: FrameType | None = None


_this_thread = _ThisThread()
_END_OF_WITH = dis.opmap["WITH_EXCEPT_START"]
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def code_that_may_lock(function: object) -> CodeType | None:
    """None unless it is a function in Python that has a `with` statement."""
    while True:
        if type(function) is FunctionType:
            if (wrapped := function.__dict__.get("__wrapped__")) is None:
                # The byte may also be an instruction's argument, which costs only needless care.
                return function.__code__ if _END_OF_WITH in function.__code__.co_code else None
            function = wrapped
        elif isinstance(function, MethodType | partial):
            function = function.__func__ if isinstance(function, MethodType) else function.func
        else:
            return None


def code_to_watch(function: object) -> CodeType | None:
    """None unless it is also a plain function that has variables."""
    code = code_that_may_lock(function)
    return code if code and _has_variables(code) else None


def _has_variables(code: CodeType) -> bool:
    """A generator or a coroutine has none until it is resumed."""
    return bool(code.co_varnames or code.co_cellvars) and not code.co_flags & _SUSPENDS


def variables_of(frame: FrameType | None) -> tuple[object, ...]:
    return () if frame is None else tuple(frame.f_locals.values())


def take_variables() -> tuple[object, ...]:
    """Ends `watch`, and returns the values of that call's variables."""
    if _this_thread.wanted is not None:
        _stop_waiting()
    if (frame := _this_thread.frame) is None:
        return ()
    _this_thread.frame = None
    return variables_of(frame)


def _on_start(frame: FrameType) -> None:
    if frame.f_code is _this_thread.wanted:
        _this_thread.frame = frame
        _stop_waiting()


if sys.version_info >= (3, 12):

    @lru_cache(maxsize=1)
    def _tool() -> int:
        tool = next(each for each in (4, 3, 5, 2, 1, 0) if sys.monitoring.get_tool(each) is None)
        sys.monitoring.use_tool_id(tool, "tensorcall")
        sys.monitoring.register_callback(
            tool, sys.monitoring.events.PY_START, lambda *_: _on_start(sys._getframe(1))
        )
        return tool

    def watch(code: CodeType) -> None:
        """For this thread's next call of that code."""
        sys.monitoring.set_local_events(_tool(), code, sys.monitoring.events.PY_START)
        _this_thread.wanted = code

    def _stop_waiting() -> None:
        _this_thread.wanted = None

else:

    def watch(code: CodeType) -> None:
        """For this thread's next call of that code. It takes the place of no profiler."""
        if sys.getprofile() is None:
            _this_thread.wanted = code
            sys.setprofile(lambda frame, *_: _on_start(frame))

    def _stop_waiting() -> None:
        sys.setprofile(None)
        _this_thread.wanted = None

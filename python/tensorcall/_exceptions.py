"""Rebuilds a handler's exception from its class and text. No constructor runs, and nothing is unpickled."""

from typing import NoReturn, TypeVar

from ._errors import Error, RemoteError

E = TypeVar("E", bound=BaseException)


class _Verbatim(str):
    """KeyError shows the repr of its argument, and the text is that repr already."""

    __repr__ = str.__str__


def rebuild_exception(cls: object, remote: RemoteError) -> BaseException:
    """Returns an instance of `cls` that is caused by `remote`, or `remote` itself."""
    # A nested call's error is not the caller's own, and a loop would take StopIteration for its end.
    if not isinstance(cls, type) or not issubclass(cls, Exception):
        return remote
    if issubclass(cls, Error | StopIteration | StopAsyncIteration):
        return remote
    try:
        error = _with_text(cls, remote.text)
        error.__cause__ = remote
    except Exception:
        return remote
    return error


def raise_a_copy(error: BaseException) -> NoReturn:
    """For an error that a future keeps. Raising that would give it a traceback, whose frames may hold both
    the future and the call's arguments, and only the collector would free those."""
    copy = _new(type(error))
    copy.args = error.args
    vars(copy).update(vars(error))
    try:
        raise copy.with_traceback(error.__traceback__) from error.__cause__
    finally:
        del copy


def _new(cls: type[E]) -> E:
    """An OSError has a layout of its own, which that of an earlier base, as in a TimeoutError, lacks."""
    return OSError.__new__(cls) if issubclass(cls, OSError) else cls.__new__(cls)


def _with_text(cls: type[Exception], text: str) -> Exception:
    error = _blank(cls, _Verbatim(text) if issubclass(cls, KeyError) else text)
    if _reads(error, text):
        return error
    members = {
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__str__": BaseException.__str__,
        "__reduce__": lambda _: (_with_text, (cls, text)),
    }
    return _blank(type(cls.__name__, (cls,), members), text)


def _blank(cls: type[Exception], text: str) -> Exception:
    error = _new(cls)
    error.args = (text,) if text else ()
    vars(error)["may_have_run"] = True
    return error


def _reads(error: Exception, text: str) -> bool:
    """False for a class that makes its text from attributes, which did not travel."""
    try:
        return str(error) == text
    except Exception:
        return False

"""A failed call's error, as the caller of PyTorch's RPC expects it."""

import pkgutil
import re
from typing import NoReturn

from .._errors import Error, RemoteError


def raise_as_pytorch_would(error: Exception, function: str) -> NoReturn:
    """The agent knows a call only by its kind. And it rebuilds a remote exception without the constructor,
    which PyTorch calls with the text."""
    remote = error.__cause__ or error
    if isinstance(remote, Error):
        remote.args = (re.sub("'rpc(_on)?'", lambda _: repr(function), str(remote), count=1),)
    if isinstance(remote, RemoteError) and (remote is error or not _construct(error, remote.text)):
        error = _of_both_classes(remote)
    try:
        raise error
    finally:
        # Its traceback has this frame, and the arguments of the call should not wait for the collector.
        del error, remote


def _construct(error: Exception, text: str) -> bool:
    try:
        vars(error).update(vars(type(error)(text)))
    except Exception:
        return False
    return True


def _of_both_classes(remote: RemoteError) -> Exception:
    """For a StopIteration, and a class that takes more than a text, PyTorch raises a RuntimeError. This is
    one, and is of the original's class too, if that can be imported and would not end the process."""
    name = remote.type_name
    try:
        kind = pkgutil.resolve_name(name if "." in name else f"builtins:{name}")
        if not issubclass(kind, Exception) or issubclass(kind, Error):
            return remote
        members = {
            "__module__": kind.__module__,
            "__qualname__": kind.__qualname__,
            "__str__": BaseException.__str__,
            "__reduce__": lambda _: (_of_both_classes, (remote,)),
        }
        error: Exception = kind.__new__(type(kind.__name__, (kind, RemoteError), members))
        error.args = remote.args
        vars(error).update(vars(remote))
        error.__cause__ = remote
    except Exception:
        return remote
    return error

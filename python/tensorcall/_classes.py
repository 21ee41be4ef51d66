"""Objects beyond plain data and tensors: how they are pickled, and which an agent rebuilds."""

import builtins
import collections
import copyreg
import enum
import importlib
import io
import pickle
from functools import reduce
from typing import Any, NoReturn

from ._errors import RemoteError, SerializationError, UsageError
from ._exceptions import rebuild_exception
from ._roles import Description, Role, describe
from ._values import adapter_for, splitter_for

# What pickles of plain data name, and what a defaultdict is usually made with.
_PLAIN = (
    bool,
    complex,
    dict,
    float,
    int,
    list,
    set,
    str,
    tuple,
    collections.Counter,
    collections.OrderedDict,
)


def name_of(cls: type) -> str:
    """Such as "ValueError" or "package.module.Outer.Inner"."""
    return _joined(cls.__module__, cls.__qualname__)


def dump(whole: object, foreign: object) -> tuple[str, bytes, list[object]]:
    """Returns a name for `foreign`, which is why `whole` needs a pickle, that pickle, and its tensors."""
    if type(foreign) in (list, tuple, dict, collections.OrderedDict):
        name = f"{name_of(type(foreign))} that contains itself"
    elif hasattr(adapter := adapter_for(foreign), "oddity") and (oddity := adapter.oddity(foreign)):
        name = f"{oddity} tensor"
    else:
        name = name_of(type(foreign))
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    try:
        pickler.dump(whole)
    except SerializationError:
        raise
    except Exception as error:
        raise SerializationError(f"it holds a {name}, and pickling failed: {error}") from error
    return name, stream.getvalue(), pickler.leaves


class Classes:
    """The classes that one agent accepts."""

    def __init__(self, allow_pickle: bool) -> None:
        self._allow_pickle = allow_pickle
        self._listed: dict[str, type] = {}

    def add(self, cls: type) -> None:
        if not isinstance(cls, type):
            raise UsageError(f"only classes can be allowed, and {cls!r} is not one")
        self._listed[name_of(cls)] = cls

    def reader(self, name: str, stream: bytes, leaves: list[object]) -> "Reader":
        # So by default no byte from a peer reaches Python's unpickler.
        if not self._allow_pickle and not self._listed:
            _refuse(name)
        return Reader(io.BytesIO(stream), leaves, self._listed, self._allow_pickle)

    def exception(self, message: str, type_name: str, text: str, traceback: str) -> BaseException:
        """What to raise for an exception that a handler raised."""
        remote = RemoteError(message, type_name, text, traceback)
        # Only a Python handler sends a traceback, and a C++ class may have any name.
        return rebuild_exception(self._find_exception(type_name) if traceback else None, remote)

    def _find_exception(self, name: str) -> object:
        found = self._listed.get(name) or vars(builtins).get(name)
        return _import(name) if found is None and self._allow_pickle else found


def _joined(module: str, qualname: str) -> str:
    # The main script has another name in a process that multiprocessing spawned.
    return qualname if module == "builtins" else f"{module.replace('__mp_main__', '__main__')}.{qualname}"


def _import(name: str) -> object:
    """None if there is no such thing. The name does not say where its module ends."""
    parts = name.split(".")
    for count in range(len(parts) - 1, 0, -1):
        try:
            return reduce(getattr, parts[count:], importlib.import_module(".".join(parts[:count])))
        except Exception:
            continue
    return None


def _refuse(name: str) -> NoReturn:
    raise SerializationError(
        f"it holds a {name}, which the receiver does not accept. There, list a class with agent.allow(...), "
        "or accept any object with ProcessGroupAgent(allow_pickle=True)"
    )


# A pickle names these three, and its reader supplies what they stand for.


def _leaf(index: int) -> NoReturn:
    raise NotImplementedError


def _local_class(name: str) -> NoReturn:
    raise NotImplementedError


def _tensor_subclass(cls: type | None, plain: object, attributes: dict[str, Any]) -> object:
    return adapter_for(plain).rebuild_subclass(cls, plain, attributes)


class _Pickler(pickle.Pickler):
    """Leaves tensors out of the stream, so that they travel as they do in any other message."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, protocol=5)
        self.leaves: list[object] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type):
            return (_local_class, (name_of(value),)) if "<locals>" in value.__qualname__ else NotImplemented
        if isinstance(value, enum.Enum):  # Some versions of Python would name `getattr`.
            return type(value), (value.value,)
        is_leaf = splitter_for(value) is not None
        if hasattr(adapter := adapter_for(value), "reduce_subclass") and (
            parts := adapter.reduce_subclass(value)
        ):
            return _tensor_subclass, (None if is_leaf else type(value), *parts)
        if not is_leaf:
            return NotImplemented
        self.leaves.append(value)
        return _leaf, (len(self.leaves) - 1,)


class Reader(pickle.Unpickler):
    """Before it calls `load`, the extension module checks the stream, and has what that names described."""

    def __init__(
        self, stream: io.BytesIO, leaves: list[object], listed: dict[str, type], allow_any: bool
    ) -> None:
        super().__init__(stream)
        self._listed = listed
        self._allow_any = allow_any
        self._leaf = leaves.__getitem__

    def find_class(self, module: str, qualname: str) -> Any:
        if module == __name__ and qualname == "_leaf":
            return self._leaf
        name = _joined(module, qualname)
        if found := self._listed.get(name) or _ALWAYS.get(name):
            return found
        if module == __name__ and qualname == "_local_class":
            listed = self._listed
            return lambda name: listed.get(name) or _refuse_local(name)
        if not self._allow_any:
            _refuse(name)
        return super().find_class(module.replace("__mp_main__", "__main__"), qualname)

    def describe(self, module: str, qualname: str) -> Description:
        found = self.find_class(module, qualname)
        if found is self._leaf or found is _tensor_subclass:
            return Role.TENSOR, False
        if (module, qualname) == (__name__, "_local_class"):
            return Role.CLASS_FINDER, False
        return describe(found)

    def describe_local(self, name: str) -> Description:
        return describe(self._listed.get(name) or _refuse_local(name))

    def describe_extension(self, code: int) -> Description:
        if (names := vars(copyreg)["_inverted_registry"].get(code)) is None:
            raise SerializationError(
                f"it names a class by the extension code {code}, which is not registered"
            )
        return self.describe(*names)


def _refuse_local(name: str) -> NoReturn:
    raise SerializationError(
        f"it holds a {name}, which cannot be imported. List it with agent.allow(...) on the receiver"
    )


_ALWAYS: dict[str, object] = {name_of(cls): cls for cls in _PLAIN} | {
    f"{__name__}._tensor_subclass": _tensor_subclass
}

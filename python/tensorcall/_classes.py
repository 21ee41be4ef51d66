"""Which objects beyond plain data and tensors an agent rebuilds."""

import builtins
import collections
import copyreg
import importlib
import io
import math
import pickle
from collections.abc import Iterable
from functools import reduce
from typing import Any, NoReturn

from . import _pickling, _standard
from ._errors import RemoteError, SerializationError, UsageError
from ._exceptions import rebuild_exception
from ._pickle_roles import Description, Role, describe
from ._pickling import joined, name_of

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


# The bytes of arrays that a pickle of listed classes may repeat.
_MOST_COPIED = 1 << 30

_ROLES: dict[object, Description] = {
    _pickling.tensor_subclass: (Role.TENSOR, False),
    _pickling.enum_member: (Role.TEXT, False),
    _standard.build: (Role.CLOSED, True),
}
_ALWAYS = {name_of(each): each for each in (*_PLAIN, *_ROLES)}


class Classes:
    """The classes and functions that one agent accepts."""

    def __init__(self, allow_pickle: bool, allow: Iterable[object] = ()) -> None:
        if not isinstance(allow_pickle, bool):
            raise UsageError(f"allow_pickle is {allow_pickle!r}, but must be True or False")
        self.allow_pickle = allow_pickle
        self.listed: dict[str, object] = {}
        for named in [allow] if callable(allow) else allow:
            self.add(named)

    def add(self, named: object) -> None:
        self.listed[name_of(named) if isinstance(named, type) else _name_in_a_pickle(named)] = named

    def accepts(self, cls: type) -> bool:
        name = name_of(cls)
        return name in self.listed or (self.allow_pickle and "<locals>" not in name)

    def reader(self, name: str, stream: bytes, leaves: list[object]) -> "Reader":
        return Reader(self, name, stream, leaves)

    def exception(self, message: str, type_name: str, text: str, traceback: str) -> BaseException:
        """What to raise for an exception that a handler raised."""
        remote = RemoteError(message, type_name, text, traceback)
        # Only a Python handler sends a traceback, and a C++ class may have any name.
        return rebuild_exception(self._find_exception(type_name) if traceback else None, remote)

    def _find_exception(self, name: str) -> object:
        found = self.listed.get(name) or vars(builtins).get(name)
        return _import(name) if found is None and self.allow_pickle else found


class _NameReader(pickle.Unpickler):
    def find_class(self, module: str, qualname: str) -> Any:
        return [joined(module, qualname)]


def _name_in_a_pickle(named: object) -> str:
    """A function, a ufunc or a constant may know itself by another name than the one that it is pickled
    by."""
    try:
        found = _NameReader(io.BytesIO(pickle.dumps(named, 5))).load()
    except Exception:
        found = None
    if type(named) is list or type(found) is not list:
        raise UsageError(
            f"only classes and functions that are pickled by name can be allowed, and not {named!r}"
        )
    return str(found[0])


def _import(name: str) -> object:
    """None if there is no such thing. The name does not say where its module ends."""
    parts = name.split(".")
    for count in range(len(parts) - 1, 0, -1):
        try:
            return reduce(getattr, parts[count:], importlib.import_module(".".join(parts[:count])))
        except Exception:
            continue
    return None


def _refuse(what: str, to_list: str, reason: str = "") -> NoReturn:
    raise SerializationError(
        f"it holds a {what}, which the receiver does not accept{reason}. There, call agent.allow({to_list}) "
        "if peers may call that with any arguments, or accept any object with "
        "ProcessGroupAgent(allow_pickle=True)"
    )


class Reader(_pickling.Unpickler):
    """Before it calls `load`, the extension module checks the stream, and has what that names described."""

    def __init__(self, classes: Classes, name: str, stream: bytes, leaves: list[object]) -> None:
        super().__init__(stream, leaves, math.inf if classes.allow_pickle else _MOST_COPIED)
        self.find_local = lambda name: classes.listed.get(name) or _pickling.refuse_local(name)
        self._classes = classes
        self._name = name

    def load(self) -> Any:
        # So by default no byte from a peer reaches Python's unpickler.
        if not self._classes.allow_pickle and not self._classes.listed:
            _refuse(self._name, self._name.partition(" ")[0])
        return super().load()

    def find_global(self, module: str, qualname: str) -> Any:
        name = joined(module, qualname)
        for known in self._classes.listed, _ALWAYS:
            if name in known:
                return known[name]
        if not self._classes.allow_pickle:
            _refuse(name, name, f", for a {self._name}" if " " in self._name else "")
        return super().find_global(module, qualname)

    def describe(self, module: str, qualname: str) -> Description:
        found = self.find_class(module, qualname)
        if found is self.leaf:
            return Role.TENSOR, False
        if (module, qualname) == (_pickling.__name__, "local_class"):
            return Role.CLASS_FINDER, False
        return next((role for each, role in _ROLES.items() if each is found), None) or describe(found)

    def describe_local(self, name: str) -> Description:
        return describe(self.find_local(name))

    def describe_extension(self, code: int) -> Description:
        if (names := vars(copyreg)["_inverted_registry"].get(code)) is None:
            raise SerializationError(
                f"it names a class by the extension code {code}, which is not registered"
            )
        return self.describe(*names)

"""The pickler of the native API and of the drop-in. It leaves tensors out of the stream, so that they travel
as they do in any other message, and otherwise gives what `pickle` gives."""

import collections
import copyreg
import enum
import importlib
import io
import pickle
from collections.abc import Sequence
from functools import reduce
from typing import Any, NoReturn

from . import _standard
from ._errors import SerializationError
from ._values import Accepts, adapter_for, is_leaf


def name_of(named: Any) -> str:
    """Of a class or a function, such as "ValueError" or "package.module.Outer.Inner"."""
    return joined(named.__module__, named.__qualname__)


def joined(module: str, qualname: str) -> str:
    return qualname if module == "builtins" else f"{_in_any_process(module)}.{qualname}"


def _in_any_process(module: str) -> str:
    """The main script has another name in a process that multiprocessing spawned."""
    return "__main__" if module == "__mp_main__" else module


def dump(whole: object, foreign: object, classes: Accepts | None) -> tuple[str, bytes, list[object]]:
    """Returns a name for `foreign`, which is why `whole` needs a pickle, that pickle, and its tensors."""
    if type(foreign) in (list, tuple, dict, collections.OrderedDict):
        name = f"{name_of(type(foreign))} that contains itself"
    elif hasattr(adapter := adapter_for(foreign), "oddity") and (oddity := adapter.oddity(foreign)):
        name = f"{oddity} tensor"
    else:
        name = name_of(foreign if isinstance(foreign, type) else type(foreign))
    pickler = Pickler(classes)
    try:
        return name, pickler.dumps(whole), pickler.leaves
    except SerializationError:
        raise
    except Exception as error:
        raise SerializationError(f"it holds a {name}, and pickling failed: {error}") from error


# A pickle names these two, and its reader supplies what they stand for.


def leaf(index: int) -> NoReturn:
    raise NotImplementedError


def local_class(name: str) -> NoReturn:
    raise NotImplementedError


# It names these too.


def tensor_subclass(cls: type | None, plain: object, state: object) -> object:
    from ._torch import rebuild_subclass

    return rebuild_subclass(cls, plain, state)


def enum_member(cls: type[enum.Enum], name: str) -> enum.Enum:
    return cls.__members__[name]


class Pickler(pickle.Pickler):
    """For one message."""

    def __init__(self, classes: Accepts | None) -> None:
        self._stream = io.BytesIO()
        super().__init__(self._stream, protocol=5)
        self._classes = classes
        self._standard: dict[int, object] = {}
        self.leaves: list[object] = []

    def dumps(self, value: object) -> bytes:
        self.dump(value)
        return self._stream.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type):
            return (local_class, (name_of(value),)) if "<locals>" in value.__qualname__ else NotImplemented
        if isinstance(value, enum.Enum) and type(value) not in copyreg.dispatch_table:
            reduced = value.__reduce_ex__(5)
            return (enum_member, reduced[1]) if reduced[0] is getattr else reduced
        is_plain = is_leaf(value, self._classes)
        if hasattr(adapter := adapter_for(value), "reduce_subclass"):
            if type(value) not in copyreg.dispatch_table and (parts := adapter.reduce_subclass(value)):
                plain, state = parts
                return tensor_subclass, (
                    None if is_plain else type(value),
                    self.plain_of(value, plain),
                    state,
                )
        # The pickler asks about a value again only from within that value, which its parts cannot express.
        elif not is_plain and id(value) not in self._standard and (items := _standard.split(value)):
            self._standard[id(value)] = value
            return _standard.build, items
        return self.reduce_to_leaf(value) if is_plain else NotImplemented

    def plain_of(self, tensor: Any, detached: Any) -> object:
        """What is pickled for the elements of a tensor that has a subclass or attributes."""
        return detached

    def reduce_to_leaf(self, value: object) -> tuple[Any, ...]:
        self.leaves.append(value)
        return leaf, (len(self.leaves) - 1,)


class Unpickler(pickle.Unpickler):
    """It imports whatever the stream names."""

    def __init__(self, stream: bytes, leaves: Sequence[object]) -> None:
        super().__init__(io.BytesIO(stream))
        self.leaf = leaves.__getitem__

    def find_class(self, module: str, qualname: str) -> Any:
        if module == __name__ and qualname == "leaf":
            return self.leaf
        if module == __name__ and qualname == "local_class":
            return self.find_local
        return self.find_global(module, qualname)

    # The base's own search knows of dotted names only once `load` has read the protocol.
    def find_global(self, module: str, qualname: str) -> Any:
        return reduce(getattr, qualname.split("."), importlib.import_module(_in_any_process(module)))

    def find_local(self, name: str) -> object:
        raise SerializationError(
            f"it holds a {name}, which cannot be imported. Define it at a module's top level"
        )

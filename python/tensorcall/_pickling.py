"""The pickler of the native API and of the drop-in. It leaves tensors out of the stream, so that they travel
as they do in any other message, and otherwise gives what `pickle` gives."""

import collections
import copyreg
import enum
import importlib
import io
import math
import pickle
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NoReturn

from . import _standard
from ._errors import SerializationError
from ._values import Accepts, Borrowed, adapter_for, is_leaf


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


def _state_of(tensor: object) -> Any:
    """A plain tensor and what that lacks, or None if it is pickled in any other way."""
    reduce_subclass = getattr(adapter_for(tensor), "reduce_subclass", None)
    return reduce_subclass(tensor) if reduce_subclass and type(tensor) not in copyreg.dispatch_table else None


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
        # Its attributes may need the pickle, and its elements then stay borrowed.
        if (
            type(value) is Borrowed
            and getattr(value.tensor, "__dict__", None)
            and (parts := _state_of(value.tensor))
        ):
            return tensor_subclass, (None, Borrowed(parts[0]), parts[1])
        is_plain = is_leaf(value, self._classes)
        if hasattr(adapter_for(value), "reduce_subclass"):
            if parts := _state_of(value):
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

    def __init__(self, stream: bytes, leaves: Sequence[object], most_copied: float = math.inf) -> None:
        super().__init__(io.BytesIO(stream))
        # The memo keeps these, so a method of its own would leave the result to the garbage collector.
        self.leaf = _apart(leaves, most_copied).__getitem__
        self.find_local: Callable[[str], object] = refuse_local

    def find_class(self, module: str, qualname: str) -> Any:
        if module == __name__ and qualname == "leaf":
            return self.leaf
        if module == __name__ and qualname == "local_class":
            return self.find_local
        return self.find_global(module, qualname)

    # The base's own search knows of dotted names only once `load` has read the protocol.
    def find_global(self, module: str, qualname: str) -> Any:
        return reduce(getattr, qualname.split("."), importlib.import_module(_in_any_process(module)))


def refuse_local(name: str) -> NoReturn:
    raise SerializationError(
        f"it holds a {name}, which cannot be imported. Define it at the top level of a module or, in the "
        "native API, list it with agent.allow(...) on the receiver"
    )


def _apart(leaves: Sequence[Any], most_copied: float) -> list[object]:
    """Two arrays on the same memory travel once, and arrive as one. The objects that hold them may count on
    each having its own, as it would after a pickle: pandas does, to copy on write."""
    apart, seen = list(leaves), set()
    for index, each in enumerate(leaves):
        if id(each) in seen and getattr(adapter_for(each), "KIND", None) == "numpy":
            if (most_copied := most_copied - each.nbytes) < 0:
                raise SerializationError("its objects repeat arrays too often: send each array once")
            apart[index] = each.copy("K")
        seen.add(id(each))
    return apart

"""What a class that a pickle names makes of its arguments, for native/pickle_check.cpp."""

import collections
import enum
import inspect

# In a class's __flags__. No class that is written in Python has it.
_IMMUTABLE = 1 << 8


class Role(enum.IntEnum):
    INSTANCE = 0
    HOLDER = 1
    SEQUENCE = 2
    SET = 3
    MAPPING = 4
    TEXT = 5
    TENSOR = 6
    CLASS_FINDER = 7
    CLOSED = 8


# A role, and whether the hash of an instance may look at what that holds.
Description = tuple[Role, bool]

# With the method that takes the arguments.
_BUILT_IN = (
    (str | int | float | complex, "__new__", Role.TEXT),
    (tuple, "__new__", Role.SEQUENCE),
    (frozenset, "__new__", Role.SET),
    (list | collections.deque, "__init__", Role.SEQUENCE),
    (set, "__init__", Role.SET),
    (dict, "__init__", Role.MAPPING),
)


def describe(cls: object) -> Description:
    # What a listed function does with its arguments is up to that function.
    if not isinstance(cls, type):
        return Role.INSTANCE, False
    return _role(cls), getattr(cls, "__hash__", None) not in (None, object.__hash__)


def _role(cls: type) -> Role:
    if issubclass(cls, enum.Enum):
        return Role.TEXT
    for bases, method, role in _BUILT_IN:
        if issubclass(cls, bases) and not _is_own_code(getattr(cls, method)):
            return role
    return Role.HOLDER if cls.__flags__ & _IMMUTABLE else Role.INSTANCE


def _is_own_code(method: object) -> bool:
    """Such as a named tuple's, which takes its items one by one."""
    return inspect.isfunction(method) and method is not collections.Counter.__init__

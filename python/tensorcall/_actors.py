"""Handles to the objects of served classes."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from functools import partialmethod, singledispatchmethod
from typing import TYPE_CHECKING, Any, Concatenate, Generic, NoReturn, ParamSpec, TypeVar, overload

from . import _lifetime, _native
from ._errors import SerializationError

if TYPE_CHECKING:
    from ._caller import Caller
    from ._future import Future
    from ._stream import Stream

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R", covariant=True)
T = TypeVar("T")


class Actor:
    """A handle to an object that lives on another agent, its owner. `Caller.create` returns one.

    You can send it in calls and use it in place of a peer, as you can a `Reference`. Every public attribute
    is a `Method` of the remote object, so the handle has no methods of its own.
    """

    def __init__(self, caller: Caller, reference: _native.Reference, cls: type | None = None) -> None:
        vars(self).update(_caller=caller, _tensorcall_subject=_native.Subject(reference), _class=cls)

    def __getattr__(self, name: str) -> Method[..., Any]:
        if name.startswith("_"):
            raise AttributeError(f"only an actor's public methods can be reached, and '{name}' is not one")
        found: Method[..., Any] = Method(self._caller, self._tensorcall_subject, name, self._class)
        vars(self)[name] = found
        return found

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"an actor's '{name}' can be changed only by one of its methods")

    def __dir__(self) -> list[str]:
        return public_methods(self._class) if self._class else []

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Actor) and reference_of(self) == reference_of(other)

    def __hash__(self) -> int:
        return hash(reference_of(self))

    def __repr__(self) -> str:
        return repr(reference_of(self)).replace(
            "Reference", f"Actor of {self._class.__name__}" if self._class else "Actor"
        )

    def __copy__(self) -> Actor:
        return self

    def __deepcopy__(self, memo: object) -> Actor:
        return self

    def __reduce__(self) -> NoReturn:
        raise SerializationError("an actor means nothing outside its group, and cannot be stored")

    if TYPE_CHECKING:
        _caller: Caller
        _tensorcall_subject: _native.Subject
        _class: type | None


class Method(Generic[P, R]):
    """A method of an actor, such as `engine.load`. Calling it runs the method on the owner and waits for the
    result."""

    def __init__(self, caller: Caller, subject: _native.Subject, name: str, cls: type | None) -> None:
        self._caller = caller
        self._subject: Any = subject
        self._name = name
        self._class = cls
        if (function := getattr(cls, name, None)) is not None:
            self.__doc__ = function.__doc__

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        caller = self._caller
        result: R
        if caller._into is None:
            result = caller._agent.call(caller._options, self._subject, self._name, args, kwargs)
        else:
            result = caller.call(self._subject, self._name, *args, **kwargs)
        return result

    def call_async(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Starts the call, and returns a future of its result."""
        return self._caller.call_async(self._subject, self._name, *args, **kwargs)

    def send(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Calls the method one-way, as `Caller.send` does."""
        self._caller.send(self._subject, self._name, *args, **kwargs)

    def remote(self, /, *args: P.args, **kwargs: P.kwargs) -> _native.Reference:
        """Starts the call, and returns a reference to its result, which stays on the owner."""
        return self._caller.remote(self._subject, self._name, *args, **kwargs)

    def stream(
        self: Method[P, Iterator[T] | AsyncIterator[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Stream[T]:
        """Calls a method that is a generator, and returns the stream of its items."""
        return self._caller.stream(self._subject, self._name, *args, **kwargs)

    def with_options(self, **options: Any) -> Method[P, R]:
        """Returns the same method with other call options. The keywords are those of
        `Caller.with_options`."""
        return Method(self._caller.with_options(**options), self._subject, self._name, self._class)

    @property
    def __signature__(self) -> inspect.Signature | None:
        """For `help`, and for completion in a notebook."""
        function = inspect.getattr_static(self._class, self._name, None)
        return (
            inspect.signature(function.__get__(self, self._class)) if hasattr(function, "__get__") else None
        )

    if TYPE_CHECKING:

        def __get__(
            self: Method[Concatenate[Any, Q], T], actor: object, cls: type | None = None
        ) -> Method[Q, T]: ...


@overload
def method(function: Callable[P, Coroutine[Any, Any, T]], /) -> Method[P, T]: ...
@overload
def method(function: Callable[P, T], /) -> Method[P, T]: ...
def method(function: Any, /) -> Any:
    """Returns its argument, and tells a type checker that it is an actor's `Method`. Use it on a handle, as
    in `tc.method(engine.load).call_async(weights)`, or as a decorator in the class."""
    return function


def public_methods(cls: type) -> list[str]:
    """Inherited ones too. It runs no property."""
    names = (name for name in dir(cls) if not name.startswith("_"))
    return [name for name in names if _is_method(inspect.getattr_static(cls, name, None))]


def _is_method(member: object) -> bool:
    """A decorator such as `functools.cache` leaves something else than a function, which binds as one
    does."""
    binds = hasattr(type(member), "__get__") and callable(member) and not isinstance(member, type)
    return binds or isinstance(member, staticmethod | classmethod | partialmethod | singledispatchmethod)


def reference_of(actor: Actor) -> _native.Reference:
    return actor._tensorcall_subject.reference


def arrived(reference: _native.Reference) -> Actor:
    if not isinstance(reference, _native.Reference):
        raise SerializationError("it has an actor with no reference")
    return Actor(_lifetime.caller_of(reference), reference)

"""The rarer types, as the parts that travel and back. The extension module handles the common ones."""

import array
import importlib
import sys
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any, Protocol

from . import _standard
from ._actors import Actor, arrived, reference_of
from ._errors import SerializationError
from ._native import CUPY_TRAIT, JAX_TRAIT, Encoded, Gift, Reference, current_handle

# A tag and the items of its tuple, or one of these, which arrive as a single value:
#   "same": a value to send instead.
#   "retyped": a tensor, the name of another dtype of that size, and whether it is a NumPy scalar.
#   "dlpack": a capsule, and the traits of its tensor.
#   "gift": a Gift.
#   "shared", "borrowed": a tensor.
Parts = tuple[str, tuple[Any, ...]]
Splitter = Callable[[Any], Parts]

_DLPACK_CUDA = 2
# Their tensors have a way to be pickled, and yet are no more than their elements.
_TENSOR_LIBRARIES = {"cupy", "dpctl", "dpnp", "jax", "jaxlib", "mlx", "mxnet", "paddle", "tensorflow", "warp"}


class Accepts(Protocol):
    def accepts(self, cls: type) -> bool: ...


class Shared:
    """What `share` returns."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: object) -> None:
        self.tensor = tensor


class Borrowed:
    """What `borrow` returns for a tensor."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: object) -> None:
        self.tensor = tensor


def torch_adapter() -> Any:
    """Imports PyTorch. None if it is not installed."""
    try:
        import torch  # noqa: F401
    except ImportError:
        return None
    return _adapter("torch")


def adapter_for(value: object) -> Any:
    """The module that knows this tensor or array, or None if it is neither."""
    for library, name in ("torch", "Tensor"), ("numpy", "ndarray"):
        if _is_a(value, library, name):
            return _adapter(library)
    return None


@cache
def installed_adapter(library: str) -> Any:
    """Imports CuPy or JAX. None if that is not installed."""
    try:
        importlib.import_module(library)
    except ImportError:
        return None
    return _adapter(library)


def as_array_if_scalar(value: object) -> object:
    numpy = sys.modules.get("numpy")
    return numpy.asarray(value) if numpy and isinstance(value, numpy.generic) else value


def adapter_for_dtype(dtype: object) -> Any:
    return _adapter("torch" if _is_a(dtype, "torch", "dtype") else "numpy")


def splitter_for(value: object) -> Splitter | None:
    """None unless it is a tensor, a reference, an actor, or one of the small types that go with tensors."""
    if type(value) is Gift:
        return lambda gift: ("gift", (gift,))
    if type(value) is Reference:
        return lambda reference: ("same", (reference,))
    if type(value) is Actor:
        return lambda actor: ("actor", (reference_of(actor),))
    if type(value) is Shared:
        return lambda shared: ("shared", (shared.tensor,))
    if type(value) is Borrowed:
        return lambda borrowed: ("borrowed", (borrowed.tensor,))
    for library in "torch", "numpy":
        if sys.modules.get(library) and (splitter := _adapter(library).splitter_for(value)):
            return splitter  # type: ignore[no-any-return]
    if type(value) in (memoryview, array.array):
        return _split_buffer
    return _split_dlpack if _is_foreign_tensor(value) else None


def _arrives_changed(value: Any) -> bool:
    """For a value that has a splitter: whether it arrives as something else, though a pickle could hold
    it."""
    if _is_a(value, "numpy", "ndarray") or _is_a(value, "numpy", "generic"):
        return bool(_adapter("numpy").arrives_changed(value))
    if not _is_foreign_tensor(value) or _is_a(value, "jax", "Array") or _is_a(value, "cupy", "ndarray"):
        return type(value) is array.array
    try:
        value.__reduce_ex__(5)
    except TypeError:
        return False
    return True


def is_leaf(value: object, classes: Accepts | None) -> bool:
    """Whether it stays out of a pickle, and travels beside that."""
    return splitter_for(value) is not None and not _goes_as_itself(value, classes)


def _goes_as_itself(value: object, classes: Accepts | None) -> bool:
    """An agent that accepts a class takes its peers to do so too."""
    return classes is not None and classes.accepts(type(value)) and _arrives_changed(value)


def take_apart(value: Any, classes: Accepts | None) -> Parts | None:
    """None if only a pickle can hold the value. There are no classes where only data can go, as in a file."""
    if type(value) is Counter:
        return "counter", (dict(value),)
    if type(value) is Encoded:
        raise SerializationError("an Encoded must be a call's only argument, or a handler's whole result")
    if classes is not None and (items := _standard.split(value)):
        return "standard", items
    splitter = splitter_for(value)
    return splitter(value) if splitter and not _goes_as_itself(value, classes) else None


def put_together(tag: str, items: tuple[Any, ...], numpy_only: bool) -> object:
    if tag == "counter":
        return Counter(dict(*items))
    if tag == "standard":
        return _standard.build(*items)
    if tag == "actor":
        return arrived(*items)
    if tag == "stack":
        return _stack(items)
    if tag == "numpy_array":
        return _adapter("numpy").from_bytes(*items)
    if tag in ("keywords", "pickled_arguments"):
        raise SerializationError(f"it has {tag} in the place of a value")
    if not numpy_only and (torch := torch_adapter()):
        return torch.BUILDERS[tag](*items)
    # Without PyTorch a dtype or device is its name, and anything else its parts.
    return items[0] if tag in ("torch_dtype", "torch_device") else items


def _stack(rows: tuple[Any, ...]) -> object:
    """The core leaves a batch's tensors on a GPU to the library that they arrive in."""
    if _is_a(rows[0], "torch", "Tensor"):
        stacked = sys.modules["torch"].stack([row.detach() for row in rows])
        return stacked.requires_grad_(rows[0].requires_grad)
    return importlib.import_module("cupy" if _is_a(rows[0], "cupy", "ndarray") else "jax.numpy").stack(rows)


@cache
def _adapter(library: str) -> Any:
    return importlib.import_module(f"tensorcall._{library}")


def _is_a(value: object, library: str, name: str) -> bool:
    """It never imports the library."""
    return isinstance(value, getattr(sys.modules.get(library), name, ()))


def _is_foreign_tensor(value: object) -> bool:
    """A table may export DLPack too, as a DataFrame does. Like a subclass of a tensor, it has more to it than
    its elements, which shows in that it says how it is pickled."""
    cls = type(value)
    if not hasattr(cls, "__dlpack__") or adapter_for(value):
        return False
    return any(str(each.__module__).partition(".")[0] in _TENSOR_LIBRARIES for each in cls.__mro__) or all(
        getattr(cls, name, None) is getattr(object, name, None)
        for name in ("__reduce_ex__", "__reduce__", "__getstate__")
    )


def _split_buffer(value: Any) -> Parts:
    view = memoryview(value)
    if type(value) is memoryview and view.format == "B" and view.ndim == 1:
        return "same", (view.tobytes(),)
    return "same", (_adapter("numpy").numpy.asarray(view),)


def _split_dlpack(value: Any) -> Parts:
    kind, index = value.__dlpack_device__() if hasattr(value, "__dlpack_device__") else (None, 0)
    stream = current_handle(index) if kind == _DLPACK_CUDA else None
    traits = JAX_TRAIT if _is_a(value, "jax", "Array") else 0
    if _is_a(value, "cupy", "ndarray"):
        value, traits = _adapter("cupy").safe_on(value, stream or 0), CUPY_TRAIT
    # The producer orders its work before the stream that will copy it. None is the default one, and all that
    # TensorFlow accepts.
    order = {"stream": stream or None} if kind == _DLPACK_CUDA else {}
    try:
        # Only a versioned capsule can describe read-only memory.
        return "dlpack", (value.__dlpack__(max_version=(1, 0), **order), traits)
    except TypeError:  # The standard's way to find a producer that predates versions.
        return "dlpack", (value.__dlpack__(**order), traits)

"""All that the package does with PyTorch, on any device. It is imported only once PyTorch is."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch as torch
from torch import Tensor
from torch.nn import Parameter as Parameter

from ._errors import DeviceError, SerializationError, UsageError
from ._region import Region
from ._values import Parts, Splitter, adapter_for

KIND = "torch"

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_QUANTIZED = {"qint8": torch.int8, "quint8": torch.uint8, "qint32": torch.int32}


def as_integers(tensor: Tensor) -> Tensor:
    """The same memory, for a dtype that DLPack may lack."""
    tensor = tensor.detach()
    return (tensor.conj() if tensor.is_conj() else tensor).view(_INTEGERS[tensor.element_size()])


def from_integers(tensor: Tensor, dtype: str) -> Tensor:
    # Stored integers mean nothing as a quantized dtype until they have a scale.
    return tensor.view(_QUANTIZED.get(dtype, torch.uint8) if dtype.startswith("q") else _dtype(dtype))


def without_neg_bit(tensor: Tensor) -> Tensor:
    return distinct_part(tensor.detach()).resolve_neg().expand(tensor.shape)


def distinct_part(view: Tensor) -> Tensor:
    """What it has been expanded from."""
    return view[tuple(slice(None if stride else 1) for stride in view.stride())]


def oddity(tensor: Tensor) -> str | None:
    """What makes it a tensor that only a pickle can hold."""
    return "meta" if tensor.is_meta else "nested" if tensor.is_nested else None


def splitter_for(value: Any) -> Splitter | None:
    if type(value) not in (Tensor, Parameter):
        return _SMALL_TYPES.get(type(value))
    if oddity(value):
        return None
    if value.layout != torch.strided:
        return _split_sparse if _name(value.layout).startswith("sparse") else None
    if value.is_quantized:
        return _split_quantized if _name(value.dtype) in _QUANTIZED else None
    return _refuse_dense


def split_attributes(tensor: Tensor) -> tuple[Tensor, dict[str, Any]] | None:
    """For a Tensor or a Parameter: one with no attributes, and those."""
    return (_without_state(tensor), dict(vars(tensor))) if vars(tensor) and splitter_for(tensor) else None


def reduce_subclass(tensor: Tensor) -> tuple[Tensor, object] | None:
    """A plain tensor and the state that it lacks. None if it lacks nothing, or if the class has its own way
    to be pickled."""
    cls = type(tensor)
    base = Parameter if issubclass(cls, Parameter) else Tensor
    if cls.__reduce_ex__ is not base.__reduce_ex__ or cls.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return None
    with plainly():
        if oddity(tensor) or (cls is base and not vars(tensor)):
            return None
    return _without_state(tensor), torch._utils._get_obj_state(tensor)  # type: ignore[no-untyped-call]


def _without_state(tensor: Tensor) -> Tensor:
    with plainly(), torch.inference_mode(tensor.is_inference()):
        base = Parameter if issubclass(type(tensor), Parameter) else Tensor
        return Tensor._make_subclass(base, tensor, tensor.requires_grad)


def rebuild_subclass(cls: type[Tensor] | None, plain: Any, state: Any) -> object:
    if not isinstance(plain, Tensor):  # The receiver has asked for arrays.
        return plain
    if plain.is_leaf:
        tensor = Tensor._make_subclass(cls or type(plain), plain, plain.requires_grad)
    else:  # The drop-in has tied it to its sender's graph.
        with torch.enable_grad():
            tensor = plain.as_subclass(cls or Tensor)
    if type(tensor).__setstate__ is not Tensor.__setstate__:
        tensor.__setstate__(state)  # type: ignore[no-untyped-call]
        return tensor
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    vars(tensor).update((attributes or {}).items())
    for name, value in (slots or {}).items():
        setattr(tensor, name, value)
    return tensor


def describe(tensor: Tensor) -> str:
    with torch._C.DisableTorchFunction():
        if kind := _unusual_kind(tensor):
            return kind
        return f"{_name(tensor.dtype)} of shape {tuple(tensor.shape)}"


def name_to_allocate(dtype: torch.dtype) -> str:
    if _name(dtype).startswith("q"):
        raise UsageError(f"a tensor of {dtype} needs a scale, and cannot be allocated: use an integer dtype")
    return _name(dtype)


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized


def make_empty(tensor: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()):
        tensor.data = tensor.new_empty(0)


def why_unwritable(tensor: Tensor) -> str | None:
    with torch._C.DisableTorchFunction():
        if kind := _unusual_kind(tensor):
            return f"is {kind}"
        storage = tensor.untyped_storage()
        if tensor.numel() and not (
            storage.data_ptr() and region(tensor).span()[1] <= storage.data_ptr() + storage.nbytes()
        ):
            return "has a storage that was freed or shrunk"
        if hasattr(storage, "_tensorcall_copy_of_table"):
            return "is a copy of an embedding table's rows: give the result to load_state_dict instead"
        return "came by share, and is read-only" if getattr(storage, "_tensorcall_read_only", False) else None


def region(tensor: Tensor) -> Region:
    with torch._C.DisableTorchFunction():
        size = tensor.element_size()
        return Region(tensor.data_ptr(), tensor.shape, tuple(size * each for each in tensor.stride()), size)


# What follows runs within this, which keeps the Python code of subclasses and modes out.
plainly = torch._C.DisableTorchFunction


def plain_pair(target: Tensor, source: Any) -> tuple[Tensor, Tensor]:
    """The target's memory, and a tensor whose bits can be copied there with no more memory. The source is a
    tensor or an array of the same dtype and shape."""
    if not isinstance(source, Tensor):
        source = torch.from_numpy(adapter_for(source).to_plain_bits(source)).view(target.dtype)
    source = source.detach()
    source = source.conj() if target.is_conj() else source
    source = torch._neg_view(source) if target.is_neg() else source
    with _naming_a_full_gpu():
        source = _bits(source)
        # Between devices, PyTorch would allocate in the middle of any copy but that of a single block.
        if source.device != target.device and not _are_one_block(target, source):
            source = source.to(target.device)
    # A new tensor has none of the target's rules, such as those of autograd or of inference mode.
    memory = torch.empty(0, dtype=source.dtype, device=target.device)
    return memory.set_(
        target.untyped_storage(), target.storage_offset(), target.shape, target.stride()
    ), source


def note_write(target: Tensor) -> None:
    """Lets autograd refuse a backward pass that needs the old values."""
    if not target.is_inference():
        torch.autograd.graph.increment_version(target)


def clone(source: Tensor) -> Tensor:
    return source.clone()


def copier(target: Tensor, source: Tensor) -> partial[Tensor]:
    return partial(target.copy_, source)


def to_bytes(source: Tensor) -> bytes:
    return source.cpu().numpy().tobytes()


def to_array(tensor: Tensor, dtype: Any) -> Any:
    with plainly(), _naming_a_full_gpu():
        return _bits(tensor.detach().cpu()).numpy().view(dtype)


@contextlib.contextmanager
def _naming_a_full_gpu() -> Iterator[None]:
    try:
        yield
    except torch.cuda.OutOfMemoryError as error:
        raise DeviceError(
            f"the call ran, but a GPU has no room to convert its result for into: {error}", may_have_run=True
        ) from error


def _unusual_kind(tensor: Tensor) -> str | None:
    """None if the tensor is no more than its elements, at strides in its storage."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return f"a {type(tensor).__name__}, which holds its elements in its own way"
    kind = oddity(tensor) or ("quantized" if tensor.is_quantized else _name(tensor.layout))
    return None if kind == "strided" else f"a {kind} tensor"


def _bits(tensor: Tensor) -> Tensor:
    """The elements as they are stored, and as integers, since some dtypes have no kernel that copies them."""
    tensor = tensor.resolve_conj().resolve_neg()
    return tensor.view(_INTEGERS.get(tensor.element_size(), tensor.dtype))


def _are_one_block(target: Tensor, source: Tensor) -> bool:
    """Whether both fill their memory, in the same order. The target does not overlap itself."""
    start, end = region(target).span()
    axes = zip(target.shape, target.stride(), source.stride(), strict=True)
    return end - start == target.nbytes and all(
        extent == 1 or ours == theirs for extent, ours, theirs in axes
    )


def _name(constant: object) -> str:
    return str(constant).removeprefix("torch.")


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise SerializationError(f"PyTorch {torch.__version__} has no dtype {name}")
    return dtype


def _refuse_dense(tensor: Tensor) -> Parts:
    """The extension module takes every other dense tensor before it asks for a splitter."""
    raise SerializationError(f"this release does not know {tensor.dtype}: send a view of it as integers")


def _split_sparse(tensor: Tensor) -> Parts:
    plain = tensor.detach()
    indices: tuple[object, object]
    if plain.layout == torch.sparse_coo:
        values, indices = plain._values(), (plain._indices(), plain.is_coalesced())
    elif plain.layout in (torch.sparse_csr, torch.sparse_bsr):
        values, indices = plain.values(), (plain.crow_indices(), plain.col_indices())
    else:
        values, indices = plain.values(), (plain.ccol_indices(), plain.row_indices())
    values = _like(tensor, values.detach())
    return "sparse", (_name(plain.layout), tuple(plain.shape), values, *indices)


def _graph_of(*getters: str) -> str:
    steps = "".join(f"  %{each} : Tensor = aten::{each}(%plain)\n" for each in getters)
    results = ", ".join(f"%{each}" for each in getters)
    return (
        f"graph(%sparse : Tensor):\n  %plain : Tensor = aten::detach(%sparse)\n{steps}"
        f"  %parts : Tensor[] = prim::ListConstruct({results})\n  return (%parts)\n"
    )


# For the extension module: graphs that give the tensors which `_split_sparse` will send.
SPARSE_PARTS = {
    torch.sparse_coo: _graph_of("_values", "_indices"),
    **dict.fromkeys((torch.sparse_csr, torch.sparse_bsr), _graph_of("values", "crow_indices", "col_indices")),
    **dict.fromkeys((torch.sparse_csc, torch.sparse_bsc), _graph_of("values", "ccol_indices", "row_indices")),
}


def _like(model: Tensor, plain: Tensor) -> Tensor:
    if isinstance(model, Parameter):
        return Parameter(plain, model.requires_grad)
    return plain.requires_grad_(model.requires_grad)


def _build_sparse(layout: str, size: tuple[int, ...], values: Tensor, indices: Tensor, last: Any) -> Tensor:
    # Indices out of range would make later operations write outside the tensor. They are checked on the host,
    # since on a GPU PyTorch's check is an assertion, after which the process cannot use CUDA.
    on_host = torch.empty_like(values, device="cpu") if values.is_cuda else values.detach()
    _check_sparse(layout, size, on_host, indices.cpu(), last.cpu() if isinstance(last, Tensor) else last)
    return _like(values, _sparse(layout, size, values.detach(), indices, last, check=False))


def _sparse(
    layout: str, size: tuple[int, ...], values: Tensor, indices: Tensor, last: Any, *, check: bool
) -> Tensor:
    options: dict[str, Any] = {"device": values.device, "check_invariants": check}
    if layout == "sparse_coo":
        return torch.sparse_coo_tensor(indices, values, size, is_coalesced=last, **options)
    return torch.sparse_compressed_tensor(indices, last, values, size, layout=vars(torch)[layout], **options)


def _check_sparse(layout: str, size: tuple[int, ...], values: Tensor, indices: Tensor, last: Any) -> None:
    try:
        _sparse(layout, size, values, indices, last, check=True)
    except RuntimeError as error:
        # PyTorch's own products break this one rule. It is checked after the shapes, so only bounds are left.
        if "sorted and distinct" not in str(error):
            raise
        _check_bounds(layout, size, values, indices, last)


def _check_bounds(
    layout: str, size: tuple[int, ...], values: Tensor, offsets: Tensor, indices: Tensor
) -> None:
    batch = offsets.dim() - 1
    axis = 1 if layout in ("sparse_csr", "sparse_bsr") else 0
    block = values.shape[batch + 1 + axis] if layout in ("sparse_bsr", "sparse_bsc") else 1
    if (
        offsets[..., 0].any()
        or (offsets[..., 1:] < offsets[..., :-1]).any()
        or (offsets[..., -1] != indices.shape[-1]).any()
        or ((indices < 0) | (indices >= size[batch + axis] // block)).any()
    ):
        raise SerializationError(f"a {layout} tensor has indices out of range")


def _split_quantized(tensor: Tensor) -> Parts:
    stored = Retyped(_like(tensor, tensor.int_repr()), _name(tensor.dtype))
    if tensor.qscheme() == torch.per_tensor_affine:
        return "quantized", (stored, tensor.q_scale(), tensor.q_zero_point())
    scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return "quantized", (stored, scales, zero_points, tensor.q_per_channel_axis())


def _build_quantized(stored: Tensor, scale: Any, zero_point: Any, axis: int | None = None) -> Tensor:
    if axis is None:
        return _like(stored, torch._make_per_tensor_quantized_tensor(stored, scale, zero_point))
    return _like(stored, torch._make_per_channel_quantized_tensor(stored, scale, zero_point, axis))


class Retyped:
    """Integers that travel under a quantized dtype."""

    def __init__(self, integers: Tensor, dtype: str) -> None:
        self.parts: Parts = "retyped", (integers, dtype, False)


_SMALL_TYPES: dict[type, Splitter] = {
    torch.Size: lambda size: ("torch_size", tuple(size)),
    torch.dtype: lambda dtype: ("torch_dtype", (_name(dtype),)),
    torch.device: lambda device: ("torch_device", (str(device),)),
    Retyped: lambda retyped: retyped.parts,
}

BUILDERS: dict[str, Callable[..., object]] = {
    "torch_size": lambda *extents: torch.Size(extents),
    "torch_dtype": _dtype,
    "torch_device": torch.device,
    "sparse": _build_sparse,
    "quantized": _build_quantized,
}

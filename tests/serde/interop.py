"""Python's side of python_test.cpp: `interop.py FUNCTION FOLDER` writes or checks the files in FOLDER.

Only the standard library is used. A few stand-ins take the names that PyTorch's pickles refer to.
"""

import io
import math
import mmap
import pickle
import struct
import sys
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from types import ModuleType
from typing import IO, Any

MANY_TENSORS = 66_000
HUGE_BYTES = 2**32 + 4096
HUGE_ENDING = b"the end"

# Name: number on the wire, element size, storage class.
DTYPES = {
    "uint8": (1, 1, "ByteStorage"),
    "int16": (4, 2, "ShortStorage"),
    "int64": (8, 8, "LongStorage"),
    "float32": (11, 4, "FloatStorage"),
    "float8_e4m3fn": (16, 1, None),
}


@dataclass
class Tensor:
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    # Of a huge tensor, only the ending.
    data: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = (Storage(self), 0, self.shape, self.strides, False, OrderedDict())
        if DTYPES[self.dtype][2]:
            return TORCH["_rebuild_tensor_v2"], arguments
        return TORCH["_rebuild_tensor_v3"], (*arguments, TORCH[self.dtype])


@dataclass
class Storage:
    tensor: Tensor


def stand_in(module: str, name: str) -> type:
    named = type(name, (), {"__module__": module})
    setattr(sys.modules.setdefault(module, ModuleType(module)), name, named)
    return named


TORCH = {
    name: stand_in(module, name)
    for module, names in {
        "torch": [storage or dtype for dtype, (_, _, storage) in DTYPES.items()],
        "torch.storage": ["UntypedStorage"],
        "torch._utils": ["_rebuild_tensor_v2", "_rebuild_tensor_v3"],
    }.items()
    for name in names
}


def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(max(extent, 1) for extent in shape[i + 1 :]) for i in range(len(shape)))


def counting(shape: tuple[int, ...], dtype: str = "float32", first: int = 0) -> Tensor:
    size = math.prod(shape) * DTYPES[dtype][1]
    return Tensor(dtype, shape, row_major(shape), bytes((first + i) % 251 for i in range(size)))


def with_attributes(entries: dict[str, Any], **attributes: object) -> OrderedDict[str, Any]:
    result = OrderedDict(entries)
    vars(result).update(attributes)
    return result


def plain_data() -> tuple[object, ...]:
    every_byte = bytes(range(256))
    shared = [1, "shared"]
    return (
        [None, True, False],
        [0, 255, 256, 65535, 65536, -1, 2**31 - 1, -(2**31), 2**31, -(2**63), 2**63 - 1],
        [2**64 - 1, 256**10, -(256**10), 256**300],
        [0.1, -0.0, math.inf, 1.5 - 2j],
        ["", "naïve ☃ 😀", "\ud800", "a" * 255, "b" * 256],
        [b"", b"a", every_byte, every_byte * 300],
        [bytearray(), bytearray(every_byte), bytearray(every_byte * 20)],
        [(), (1,), (1, 2), (1, 2, 3), (1, 2, 3, 4)],
        [set(), {1, "two"}, frozenset(), frozenset({3, 4})],
        {1: "one", (1, "a"): [], None: {}},
        with_attributes({"b": 1, "a": OrderedDict()}, note=[7]),
        [shared, shared],
        list(range(2500)),
        {str(i): i * i for i in range(2500)},
    )


def state_dict() -> OrderedDict[str, Any]:
    weight = counting((20, 30))
    entries = {
        "weight": weight,
        "transposed": Tensor("int16", (2, 3), (1, 2), counting((6,), "int16").data),
        "tied": weight,
        "steps": counting((), "int64"),
        "empty": counting((0, 4)),
        "scales": counting((5,), "float8_e4m3fn"),
    }
    return with_attributes(entries, _metadata=OrderedDict({"": {"version": 1}}))


def many_tensors() -> list[Tensor]:
    return [Tensor("uint8", (1,), (1,), bytes([i % 251])) for i in range(MANY_TENSORS)]


def huge_then_small() -> list[Tensor]:
    return [Tensor("uint8", (HUGE_BYTES,), (1,), HUGE_ENDING), counting((100,))]


def assert_same(found: object, expected: object) -> None:
    """Stricter than ==, which takes True for 1, a bytearray for bytes and a frozenset for a set."""
    assert type(found) is type(expected), (found, expected)
    if isinstance(found, list | tuple) and isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(found, dict) and isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
        assert_same(getattr(found, "__dict__", None), getattr(expected, "__dict__", None))
    else:
        assert found == expected, (found, expected)


def contents(file: IO[bytes], start: int, size: int) -> bytes:
    skipped = size - len(HUGE_ENDING) if size == HUGE_BYTES else 0
    file.seek(start + skipped)
    return file.read(size - skipped)


def varints(data: bytes) -> Iterator[int]:
    number = shift = 0
    for byte in data:
        number |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            yield number
            number = shift = 0


def load_pickle(folder: Path) -> object:
    """Reads descriptors as docs/serialization.md describes them."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, descriptor: bytes) -> object:
            flags, buffer, *rest = varints(descriptor)
            path = folder / str(buffer)
            with path.open("rb") as file:
                data = contents(file, 0, path.stat().st_size)
            if flags in (4, 8):
                assert rest == [len(data)]
                return data if flags == 4 else bytearray(data)
            number, rank, *dims = rest
            dtype = next(name for name, (each, _, _) in DTYPES.items() if each == number)
            shape = tuple(dims[:rank])
            return Tensor(dtype, shape, tuple(dims[rank:]) if flags & 1 else row_major(shape), data)

    return Unpickler(io.BytesIO((folder / "head").read_bytes())).load()


def load_zip(folder: Path) -> object:
    def rebuild(storage: tuple[str, bytes], offset: int, *rest: Any) -> Tensor:
        shape, strides, requires_grad, hooks, *dtype = rest
        assert (offset, requires_grad, hooks) == (0, False, OrderedDict())
        typed = (name for name, (_, _, each) in DTYPES.items() if each == storage[0])
        return Tensor(dtype[0] if dtype else next(typed), shape, strides, storage[1])

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> object:
            found = super().find_class(module, name)
            return rebuild if module == "torch._utils" else name if name in TORCH else found

        def persistent_load(self, storage_id: tuple[str, str, str, str, int]) -> tuple[str, bytes]:
            tag, storage_class, key, location, _ = storage_id
            assert (tag, location) == ("storage", "cpu")
            record = archive.getinfo(f"archive/data/{key}")
            name_size, extra_size = struct.unpack("<HH", contents(file, record.header_offset + 26, 4))
            start = record.header_offset + 30 + name_size + extra_size
            assert start % 64 == 0
            huge = record.file_size == HUGE_BYTES
            return storage_class, contents(file, start, HUGE_BYTES) if huge else archive.read(record)

    with zipfile.ZipFile(folder / "0") as archive, (folder / "0").open("rb") as file:
        assert (archive.read("archive/byteorder"), archive.read("archive/version")) == (b"little", b"3\n")
        return Unpickler(io.BytesIO(archive.read("archive/data.pkl"))).load()


class SparseFile(io.FileIO):
    """Leaves a hole where it is asked to write 4 GiB at once."""

    def write(self, data: Any) -> int:
        if len(data) < 2**32:
            return super().write(data)
        self.seek(len(data), io.SEEK_CUR)
        return len(data)


def save_zip(folder: Path, value: object) -> None:
    """Writes what torch.save does, but with the records in reverse order and, unless huge, not aligned."""
    tensors: list[Tensor] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: object) -> object:
            if not isinstance(item, Storage):
                return None
            tensors.append(item.tensor)
            storage_class = TORCH[DTYPES[item.tensor.dtype][2] or "UntypedStorage"]
            return "storage", storage_class, str(len(tensors) - 1), "cpu", math.prod(item.tensor.shape)

    index = io.BytesIO()
    Pickler(index, protocol=2).dump(value)
    with SparseFile(folder / "0", "w") as file, zipfile.ZipFile(file, "w") as archive:
        for key, tensor in reversed(list(enumerate(tensors))):
            info = zipfile.ZipInfo(f"model/data/{key}")
            if tensor.data != HUGE_ENDING:
                archive.writestr(info, tensor.data)
                continue
            padding = -(file.tell() + 30 + len(info.filename) + 20 + 4) % 64
            info.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
            with archive.open(info, "w", force_zip64=True) as record:
                record.write(mmap.mmap(-1, HUGE_BYTES - len(HUGE_ENDING), mmap.MAP_PRIVATE, mmap.PROT_READ))
                record.write(HUGE_ENDING)
        archive.writestr("model/data.pkl", index.getvalue())
        archive.writestr("model/version", "3\n")


def without_checksums() -> None:
    """Makes every CRC zero, as in a message without checksums, which spares reading 4 GiB."""
    vars(zipfile)["crc32"] = lambda *_: 0


def write_plain_data(folder: Path) -> None:
    for protocol in range(2, 6):
        (folder / f"c{protocol}").write_bytes(pickle.dumps(plain_data(), protocol))
        with (folder / f"python{protocol}").open("wb") as file:
            pickle._Pickler(file, protocol).dump(plain_data())


def write_pickled_tensor(folder: Path) -> None:
    class Pickler(pickle.Pickler):
        def persistent_id(self, item: object) -> bytes | None:
            return bytes([0, 0, 11, len(item.shape), *item.shape]) if isinstance(item, Tensor) else None

    tensor = counting((2, 3))
    (folder / "0").write_bytes(tensor.data)
    with (folder / "head").open("wb") as file:
        Pickler(file, protocol=5).dump(("before", tensor))


def write_refused(folder: Path) -> None:
    cycle: tuple[list[object]] = ([],)
    cycle[0].append(cycle)
    (folder / "cycle").write_bytes(pickle.dumps(cycle))
    (folder / "object").write_bytes(pickle.dumps((Fraction(1, 3),)))


def write_zipped_state_dict(folder: Path) -> None:
    save_zip(folder, state_dict())


def write_many(folder: Path) -> None:
    save_zip(folder, many_tensors())


def write_huge_zip(folder: Path) -> None:
    without_checksums()
    save_zip(folder, huge_then_small())


def check_plain_data(folder: Path) -> None:
    assert_same(load_pickle(folder), plain_data())


def check_pickled_state_dict(folder: Path) -> None:
    assert_same(load_pickle(folder), (state_dict(),))


def check_huge_pickle(folder: Path) -> None:
    assert_same(load_pickle(folder), (huge_then_small(),))


def check_zipped_state_dict(folder: Path) -> None:
    assert_same(load_zip(folder), state_dict())


def check_many(folder: Path) -> None:
    assert_same(load_zip(folder), many_tensors())


def check_huge_zip(folder: Path) -> None:
    without_checksums()
    assert_same(load_zip(folder), huge_then_small())


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))

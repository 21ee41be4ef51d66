"""Values that pickle carries, and a description that tells any two of them apart."""

import argparse
import array
import collections
import copyreg
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import pathlib
import re
import threading
import types
import uuid
import zoneinfo

import ml_dtypes
import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor


class Trainer:
    @dataclasses.dataclass
    class Config:
        contents: object

    class Phase(enum.Flag):
        TRAIN = 1
        TEST = 2

    class Guard(enum.Enum):
        LOCK = threading.Lock()

        def __reduce_ex__(self, protocol):
            return getattr, (type(self), self.name)

    @staticmethod
    def collate(rows):
        return rows

    def step(self):
        pass


Pair = collections.namedtuple("Pair", "first second")


class Slotted(torch.Tensor):
    __slots__ = ("unit",)


class Restored(torch.Tensor):
    def __getstate__(self):
        return self.scale, "kept"

    def __setstate__(self, state):
        self.scale, self.handle = state


class Registered(torch.Tensor):
    pass


copyreg.pickle(Registered, lambda tensor: (list, (tensor.tolist(),)))


@dataclasses.dataclass
class Labelled:
    values: object
    label: str

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)


def having(value, **attributes):
    for name, item in attributes.items():
        setattr(value, name, item)
    return value


def objects(*items):
    return np.fromiter(items, object)


def inside_itself(container, insert):
    insert(container, container)
    return container


# These need no listing.
STANDARD = {
    "numbers": lambda: [None, True, -(2**70), -0.0, float("nan"), 1j, "\udc80\0", b"\xff", bytearray(2)],
    "bounds": lambda: [range(2, 2**70, 3), slice(None, "a"), ...],
    "paths": lambda: [pathlib.Path("/a/\udc80"), pathlib.PurePosixPath(), pathlib.PureWindowsPath("c:/a")],
    "dates": lambda: [datetime.date.max, datetime.timedelta(-1, 2, 3), datetime.time(1, 2, 3, 4, fold=1)],
    "zones": lambda: [
        datetime.datetime(2024, 11, 3, 1, 30, fold=1, tzinfo=zone)
        for zone in (None, datetime.timezone.utc, datetime.timezone(datetime.timedelta(hours=1), "CET"))
    ],
    "named zone": lambda: zoneinfo.available_timezones() & {"UTC"} and zoneinfo.ZoneInfo("UTC"),
    "exact numbers": lambda: [decimal.Decimal("-1.10"), decimal.Decimal("sNaN7"), fractions.Fraction(-1, 3)],
    "identifiers": lambda: [uuid.UUID(int=7), uuid.UUID(int=8, is_safe=uuid.SafeUUID.safe)],
    "deque": lambda: collections.deque([1, torch.ones(2)], maxlen=3),
    "defaultdicts": lambda: [collections.defaultdict(each, a=1) for each in (None, list, int, bytes, set)],
    "counter": lambda: collections.Counter("aab"),
    "namespace": lambda: types.SimpleNamespace(a=[1]),
    "standard keys": lambda: {range(2): 1, pathlib.Path("a"): 2, datetime.date.min: {decimal.Decimal(1)}},
    "dtypes": lambda: [
        np.dtype(each) for each in ("f4", ">i2", "U3", "O", "M8[ms]", "g", "i1,(2,)f4", ml_dtypes.bfloat16)
    ],
    "arrays": lambda: [np.arange(6.0).reshape(2, 3).T, np.array(["a"]), np.array(1), np.zeros((0, 2), "i1")],
    "records": lambda: np.ones(2, [(("title", "a"), "i2"), ("b", [("c", "f8", 2)])]),
    "scalars": lambda: [np.float16(1), np.bool_(True), np.str_("a"), np.bytes_(b"a"), np.datetime64(1, "D")],
    "objects": lambda: [objects("a", {"b": 4}, [1], np.ones(2)).reshape(2, 2).T, objects(), np.array(None)],
    "tensors": lambda: [torch.ones(2, 3).T, torch.ones(1, requires_grad=True), torch.eye(2).to_sparse()],
    "attributes": lambda: [having(nn.Parameter(torch.ones(2)), no_decay=True), having(torch.ones(1), a=[1])],
    "quantized": lambda: nn.Parameter(torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8), False),
    "buffer": lambda: nn.Buffer(torch.ones(2), persistent=False),
    "constants": lambda: [torch.channels_last, torch.sparse_coo, torch.per_tensor_affine, torch.half],
    "named results": lambda: [torch.arange(3.0).topk(2), torch.linalg.qr(torch.eye(2))],
    "packed": lambda: nn.utils.rnn.pack_sequence([torch.ones(2)]),
    "keys": lambda: nn.Identity().load_state_dict({"a": 1}, strict=False),
}

# Listing what their refusals name is enough.
LISTED = {
    "nested class": lambda: [Trainer.Config(datetime.date.min), Trainer.Config],
    "enums": lambda: [Trainer.Phase.TRAIN, Trainer.Phase.TRAIN | Trainer.Phase.TEST, Trainer.Guard.LOCK],
    "functions": lambda: [Trainer.collate, Trainer.step, torch.relu, np.add, len, int],
    "partial": lambda: functools.partial(Trainer.collate, torch.ones(1)),
    "exception": lambda: having(KeyError("a"), code=1),
    "pattern": lambda: re.compile("a", re.I),
    "arguments": lambda: argparse.Namespace(out=pathlib.Path("a")),
    "factory": lambda: collections.defaultdict(collections.OrderedDict),
    "list in itself": lambda: inside_itself([], list.append),
    "deque in itself": lambda: inside_itself(collections.deque(), collections.deque.append),
    "array in itself": lambda: inside_itself(objects(0), lambda array, item: array.put(0, objects(item))),
    "slots": lambda: having(torch.ones(2).as_subclass(Slotted), unit="kg", other=1),
    "own state": lambda: having(
        torch.ones(2).as_subclass(Restored), scale=np.ones(1), handle=threading.Lock()
    ),
    "registered": lambda: torch.ones(2).as_subclass(Registered),
    "wrapper": lambda: TwoTensor(torch.arange(3), torch.arange(3)),
    "odd attribute": lambda: having(nn.Parameter(torch.ones(2)), loader=Trainer.collate),
    "meta": lambda: having(torch.ones(2, device="meta"), a=1),
    "inference attribute": torch.inference_mode()(
        lambda: having(nn.Parameter(torch.ones(1)), a=Trainer.step)
    ),
    "module": lambda: nn.TransformerEncoderLayer(4, 1, 4),
    "generators": lambda: [torch.Generator().manual_seed(1), np.random.default_rng(0)],
    "masked": lambda: np.ma.masked_array([1, 2], [True, False]),
    "odd dtypes": lambda: [
        np.dtype("i1,f8", align=True),
        np.dtype("(2,)f4"),
        np.dtype("f4", metadata={"a": 1}),
    ],
    "frames": lambda: [
        pd.DataFrame([[1, 2]]),
        pd.DataFrame({"a": ["hi"], "b": [0.5]}),
        pd.Series([1], ["a"]),
    ],
    "arrow": lambda: [pa.table({"id": [1, 2]}), pa.array([1, None]), pa.array([1, 2])],
}

# Without the opt-in these arrive as plain arrays, or apart.
CONVERTED = {
    "producer": lambda: Labelled(np.ones(2), "cat"),
    "array.array": lambda: array.array("h", [1, 2]),
    "byte order": lambda: np.arange(3, dtype=">i4"),
    "metadata": lambda: [np.ones(2, np.dtype(each, metadata={"a": 1})) for each in ("i4", "S2")],
    "repeats": lambda: [bytearray(2)] * 2 + [nn.Parameter(torch.empty(0))] * 2,
    "padding": lambda: np.zeros(2, "i1,f8,i1")[["f0", "f2"]],
    "memmap": lambda: np.ones(2).view(np.memmap),
}

WRAPPERS = [
    lambda items: items,
    tuple,
    lambda items: dict(enumerate(items)),
    lambda items: having(collections.OrderedDict(enumerate(items)), first=items[0]),
    lambda items: collections.defaultdict(list, enumerate(items)),
    collections.deque,
    lambda items: objects(*items),
    lambda items: having(torch.zeros(1), items=items),
    lambda items: Pair(items[0], items),
    Trainer.Config,
]


def describe(value, seen=None):
    """Types, contents and which mutable objects are the same."""
    seen = {} if seen is None else seen
    if isinstance(value, list | dict | set | bytearray | collections.deque | np.ndarray | torch.Tensor):
        if id(value) in seen:
            return "again", seen[id(value)][0]
        seen[id(value)] = len(seen), value
    return type(value), [describe(part, seen) if is_deep else part for is_deep, part in _parts(value)]


def _parts(value):
    if isinstance(value, torch.Tensor):
        with torch._C.DisableTorchFunction():
            yield False, (value.dtype, value.shape, value.layout, value.device, value.requires_grad)
            if not value.is_meta and type(value) is not TwoTensor:
                yield (
                    False,
                    (value.dequantize() if value.is_quantized else value.detach().to_dense()).tolist(),
                )
        yield True, (dict(vars(value)), getattr(value, "unit", None))
    elif type(value) in (np.ndarray, np.memmap):
        yield False, (value.shape, value.flags.fnc, value.dtype.str, str(value.dtype), value.dtype.metadata)
        yield (True, tuple(value.flat)) if value.dtype == object else (False, repr(value.tolist()))
    elif isinstance(value, dict):
        yield False, getattr(value, "default_factory", None)
        yield from ((True, item) for item in (*value.items(), *getattr(value, "__dict__", {}).items()))
    elif isinstance(value, list | tuple | collections.deque):
        yield False, getattr(value, "maxlen", None)
        yield from ((True, item) for item in value)
    elif isinstance(value, Trainer.Config | Labelled | nn.Module | types.SimpleNamespace | Exception):
        yield True, (dict(vars(value)), getattr(value, "args", None))
    elif isinstance(value, torch.Generator):
        yield False, value.get_state().tolist()
    elif isinstance(value, np.random.Generator):
        yield False, value.bit_generator.state
    elif isinstance(value, set):
        yield False, sorted(map(repr, value))
    else:
        yield False, (re.sub("0x[0-9a-f]+", "", repr(value)), getattr(value, "is_safe", None))

"""Small pickles that would take Python's unpickler all memory, all time or all of its stack."""

import collections
import copyreg
import enum
import pickle
import struct
import zipfile
from dataclasses import dataclass

import numpy as np
import pytest
from support import group, joined, meeting, output_of, program, worker

import tensorcall as tc
from tensorcall import _pickling

# Relative, since the libraries and the agent's threads reserve address space of their own.
CAP_MEMORY = """
    import resource
    def cap_memory():
        with open("/proc/self/statm") as statm:
            cap = int(statm.read().split()[0]) * resource.getpagesize() + (512 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
"""

RECEIVER = """
    import collections, dataclasses, enum, numpy
    Pair = collections.namedtuple("Pair", "a b")
    Colour = enum.Enum("Colour", "RED")
    Frozen = dataclasses.make_dataclass("Frozen", ["a", "b"], frozen=True)
    Frozen.__module__ = "__main__"
    class Text(str): pass
    agent.allow(Pair, Colour, Frozen, Text, collections.deque)
    agent.serve(cap_memory)
    agent.serve(lambda value: None, name="take")
"""


def text(name):
    return pickle.SHORT_BINUNICODE + bytes([len(name)]) + name.encode()


def named(module, name):
    return text(module) + text(name) + pickle.STACK_GLOBAL


def get(index):
    return pickle.LONG_BINGET + struct.pack("<I", index)


def call(module, name, argument, opcode=pickle.REDUCE):
    return named(module, name) + argument + pickle.TUPLE1 + opcode


def doubled(twice=lambda inner: inner * 2 + pickle.TUPLE2, levels=100):
    """Each level refers to the one below twice. All stay on the stack, with the largest on top."""
    return b"N\x94" + b"".join(twice(get(level)) + pickle.MEMOIZE for level in range(levels))


def as_key(key):
    return pickle.EMPTY_DICT + key + pickle.NONE + pickle.SETITEM


def frozen(inner):
    state = b"}(" + text("a") + inner + text("b") + inner + pickle.SETITEMS
    return named("__main__", "Frozen") + pickle.EMPTY_TUPLE + pickle.NEWOBJ + state + pickle.BUILD


def pair(inner):
    return named("__main__", "Pair") + inner * 2 + pickle.TUPLE2 + pickle.NEWOBJ


LAST = get(100)
LIST = b"]\x94(" + b"N" * 20_000 + pickle.APPENDS
LEAF = call("tensorcall._pickling", "leaf", b"K\0")
EXPANDS, NESTS, TRUNCATED = "references expand", "nests more than 1000", "truncated"

STREAMS = {
    "deep tuples": (b"N" + pickle.TUPLE1 * 300_000, NESTS),
    "deep key": (as_key(b"N" + pickle.TUPLE1 * 300_000), NESTS),
    "deep lists": (b"]" * 300_000 + pickle.APPEND * 299_999, NESTS),
    "deep deques": (
        named("collections", "deque") + b"\x94" + get(0) * 50_000 + b"N" + b"\x85\x85R" * 50_000,
        NESTS,
    ),
    "deep lists filled from the top": (
        b"]\x94" + b"".join(get(level) + b"]\x94a0" for level in range(5000)),
        NESTS,
    ),
    "memo index": (b"N" + pickle.LONG_BINPUT + b"\xff\xff\xff\x7f", "opcode 0x72"),
    "memo index as text": (b"Np2000000000\n", "opcode 0x70"),
    "missing memo entry": (get(2**31), "lacks"),
    "bytes length": (pickle.BINBYTES + b"\xff\xff\xff\x7f", TRUNCATED),
    "bytearray length": (pickle.BYTEARRAY8 + struct.pack("<Q", 2**36), TRUNCATED),
    "text length": (pickle.BINUNICODE8 + struct.pack("<Q", 2**64 - 1), TRUNCATED),
    "integer length": (pickle.LONG4 + b"\xff\xff\xff\x7f", TRUNCATED),
    "frame length": (pickle.FRAME + struct.pack("<Q", 2**36), TRUNCATED),
    "opcodes hidden by a frame": (pickle.FRAME + struct.pack("<Q", 3) + b"C\x07-Nr\xff\xff\xff\x7f", "frame"),
    "dict key": (doubled() + as_key(LAST), EXPANDS),
    "set item": (doubled() + pickle.EMPTY_SET + b"(" + LAST + pickle.ADDITEMS, EXPANDS),
    "frozenset item": (doubled() + b"(" + LAST + pickle.FROZENSET, EXPANDS),
    "named tuples": (doubled(pair) + as_key(LAST), EXPANDS),
    "frozen dataclasses": (doubled(frozen) + as_key(LAST), EXPANDS),
    "lists made tuples": (
        doubled(lambda inner: call("builtins", "tuple", b"](" + inner * 2 + b"e")) + as_key(LAST),
        EXPANDS,
    ),
    "set()": (doubled() + call("builtins", "set", LAST), EXPANDS),
    "dict()": (doubled() + call("builtins", "dict", b"]](" + LAST + b"Nea"), EXPANDS),
    "Counter()": (doubled() + call("collections", "Counter", LAST), EXPANDS),
    "str()": (doubled() + call("builtins", "str", LAST), EXPANDS),
    "subclass of str": (doubled() + call("__main__", "Text", LAST, pickle.NEWOBJ), EXPANDS),
    "enum": (doubled() + call("__main__", "Colour", LAST), EXPANDS),
    "escapes": (
        text("\\")
        + b"\x94"
        + b"".join(call("builtins", "str", get(n) + b"\x85") + b"\x94" for n in range(99)),
        EXPANDS,
    ),
    "copies of a list": (LIST + call("builtins", "list", get(0)) * 20_000, EXPANDS),
    "rows of a tensor": (call("builtins", "list", LEAF), "iterates over a tensor"),
    "items of a range": (
        call(
            "builtins", "list", named("tensorcall._standard", "build") + text("builtins.Ellipsis") + b"\x85R"
        ),
        "iterates over",
    ),
    "assignment to a tensor": (doubled() + LEAF + b"K\0" + LAST + pickle.SETITEM, "changes"),
    "change to a class": (named("__main__", "Text") + b"N}" + text("a") + b"Ns\x86b", "changes"),
}


@pytest.fixture(scope="module", params=[False, True], ids=["listed", "opt-in"])
def sender(request):
    options = meeting()
    with (
        worker(options, CAP_MEMORY + RECEIVER, rank=1, world_size=2, allow_pickle=request.param),
        joined(options, rank=0, world_size=2) as agent,
    ):
        agent.call(1, "cap_memory")
        yield agent


@pytest.mark.parametrize("name", STREAMS)
def test_a_peers_pickle_is_refused_under_a_memory_cap(sender, monkeypatch, name):
    stream, cause = STREAMS[name]
    parts = "Forged", b"\x80\x05" + stream + pickle.STOP, [np.empty((10**12, 0))]
    monkeypatch.setattr(_pickling, "dump", lambda *_: parts)
    with pytest.raises(tc.SerializationError, match=cause) as caught:
        sender.call(1, "take", object())
    assert not caught.value.may_have_run
    assert sender.call(1, "echo", 1) == 1


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        (("Forged", bytearray(b"N."), []), "not bytes"),
        (("Forged", b"N.", [{}]), "not a tensor"),
        (("Forged", b"N.", None), "cannot read its arguments"),
        (("Forged",), "cannot read its arguments"),
    ],
)
def test_a_pickle_with_the_wrong_parts_is_refused(sender, monkeypatch, parts, cause):
    monkeypatch.setattr(_pickling, "dump", lambda *_: parts)
    with pytest.raises(tc.SerializationError, match=cause):
        sender.call(1, "take", object())


def test_a_files_pickle_is_refused_or_loaded_under_a_memory_cap(tmp_path):
    repeated = pickle.BINUNICODE + struct.pack("<I", 1 << 20) + b"x" * (1 << 20) + b"\x94" + get(0) * 1000
    streams = {
        "deep": (STREAMS["deep key"][0], "max_depth"),
        "memo": (STREAMS["memo index"][0], "loaded"),
        "length": (STREAMS["bytearray length"][0], "damaged"),
        "expanding": (b"(" + doubled() + as_key(LAST) + pickle.TUPLE, "max_values"),
        "hashed": (b"(" + doubled(levels=26) + as_key(get(26)) + pickle.TUPLE, "max_values"),
        "repeated": (b"(" + repeated + pickle.TUPLE, "loaded"),
    }
    for name, (stream, _) in streams.items():
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr("archive/data.pkl", b"\x80\x05" + stream + pickle.STOP)
            archive.writestr("archive/version", "3\n")
    source = f"""
    import tensorcall as tc
    cap_memory()
    for path in {[str(tmp_path / name) for name in streams]}:
        try:
            tc.load(path)
            print("loaded")
        except tc.SerializationError as error:
            print(error)
    """
    with program(CAP_MEMORY + source) as process:
        for line, (_, words) in zip(output_of(process).splitlines(), streams.values(), strict=True):
            assert words in line


@dataclass(eq=False)
class Node:
    parents: object


Edge = collections.namedtuple("Edge", "source target")


class Output(collections.OrderedDict):
    def __init__(self, logits):
        super().__init__(logits=logits)

    def __reduce__(self):
        return Output, (self["logits"],), None, None, iter(self.items())


class Precision(enum.Enum):
    HALF = np.float16(1)


def test_large_graphs_of_objects_with_much_sharing_pass():
    nodes, table = [Node(set()), Node(set())], list(range(10_000))
    for _ in range(5000):
        nodes.append(Node(set(nodes[-2:])))
    sent = nodes, [Edge(node, table) for node in nodes], Output(np.ones(2)), Precision.HALF
    with group(allow=[Node, Edge, Output, Precision]) as (caller, _):
        nodes, edges, output, precision = caller.call(1, "echo", sent)
    assert nodes[-1].parents == set(nodes[-3:-1])
    assert edges[-1] == (nodes[-1], table)
    assert (output["logits"].sum(), precision) == (2, Precision.HALF)


def test_a_class_may_go_by_its_extension_code():
    copyreg.add_extension(__name__, "Node", 240)
    try:
        with group(allow=[Node]) as (caller, _):
            assert caller.call(1, "echo", Node(3)).parents == 3
    finally:
        copyreg.remove_extension(__name__, "Node", 240)

"""What tensorcall.save and tensorcall.load give, against what torch.save and torch.load give."""

import array
import copy
import itertools
import random
from collections import Counter, OrderedDict

import numpy as np
import pytest
import torch
from checkpoints import assert_same, records_of
from torch.nn import Parameter

import tensorcall as tc

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LOADS = [
    tc.load,
    lambda path: tc.load(path, mmap=True),
    lambda path: torch.load(path, weights_only=True),
    lambda path: torch.load(path, weights_only=True, mmap=True),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


def round_trips(saved, path):
    tc.save(saved, path)
    return [load(path) for load in LOADS]


def addresses(tensor):
    """Of every byte of its elements."""
    if tensor.layout != torch.strided:
        return addresses(tensor._values() if tensor.is_sparse else tensor.values())
    found = {tensor.data_ptr() + byte for byte in range(tensor.element_size())}
    for extent, stride in zip(tensor.shape, tensor.stride(), strict=True):
        found = {each + i * stride * tensor.element_size() for each in found for i in range(extent)}
    return found


def outline(root):
    """All that a program can see of it: types, values, which parts are one object, and which share memory."""
    numbers, tensors = {}, []

    def visit(value):
        if not isinstance(value, torch.Tensor | list | dict | bytearray):
            return [visit(item) for item in value] if isinstance(value, tuple) else value
        if id(value) in numbers:
            return "the same as", numbers[id(value)]
        numbers[id(value)] = len(numbers)
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            plain = value.detach().dequantize() if value.is_quantized else value.detach().to_dense()
            contents = value.dtype, value.shape, value.layout, value.requires_grad, plain.tolist()
        else:
            contents = [visit(item) for item in (value.items() if isinstance(value, dict) else value)]
        return type(value), contents, [visit(item) for item in getattr(value, "__dict__", {}).items()]

    shape = visit(root)
    memory = [addresses(tensor) for tensor in tensors]
    shared = [len(one & other) for one, other in itertools.combinations_with_replacement(memory, 2)]
    return shape, shared


def random_view(rng, base):
    view = base
    for _ in range(rng.randrange(4)):
        axis = rng.randrange(view.dim())
        start = rng.randrange(view.shape[axis] + 1) if rng.random() < 0.7 else 0
        view = rng.choice(
            [
                view[(slice(None),) * axis + (slice(start, start + rng.randint(1, 4), rng.randint(1, 3)),)],
                view.transpose(0, axis),
                view.unsqueeze(axis).expand(*view.shape[:axis], 2, *view.shape[axis:]),
                view.unfold(axis, min(2, view.shape[axis]), 1),
                view.conj(),
                torch._neg_view(view),
            ]
        )
    return view.detach()


def random_checkpoint(rng):
    dtypes = [torch.float32, torch.bfloat16, torch.int16, torch.complex64]
    bases = [torch.arange(1, 25).reshape(4, 6).to(rng.choice(dtypes)) for _ in range(2)]
    made = [bytearray(rng.randrange(2)), bytearray(1), [], "x" * 300]
    for _ in range(rng.randint(1, 7)):
        tensor = random_view(rng, rng.choice(bases))
        gradient = tensor.dtype != torch.int16 and rng.random() < 0.5
        tensor = Parameter(tensor, gradient) if rng.random() < 0.3 else tensor.requires_grad_(gradient)
        if rng.random() < 0.4:
            tensor.note = rng.choice(made)
        made += [tensor, rng.choice([list, tuple])([tensor, rng.choice(made)])]
    return rng.choice([dict, OrderedDict, Counter])({f"k{i}": rng.choice(made) for i in range(8)})


@pytest.mark.parametrize("seed", range(10))
def test_random_views_and_attributes_load_as_pytorchs_own(seed, path, tmp_path):
    rng = random.Random(seed)
    for _ in range(30):
        saved = random_checkpoint(rng)
        torch.save(saved, tmp_path / "theirs.pt")
        expected = outline(torch.load(tmp_path / "theirs.pt"))
        assert expected == outline(saved)
        for loaded in [*round_trips(saved, path), tc.load(tmp_path / "theirs.pt")]:
            assert outline(loaded) == expected


def test_a_view_follows_its_base(path):
    flat = torch.zeros(8)
    for loaded in round_trips({"part": flat[2:4], "flat": flat, "odd": flat[1::2]}, path):
        loaded["flat"] += torch.arange(8)
        assert (loaded["part"].tolist(), loaded["odd"].tolist()) == ([2, 3], [1, 3, 5, 7])
    assert [name for name in records_of(path) if "/data/" in name] == ["archive/data/0"]


def test_loaded_views_stay_tied_when_pytorch_copies_or_saves_them(path):
    flat = torch.zeros(8)
    tc.save([flat, Parameter(flat[2:4])], path)
    torch.save(loaded := tc.load(path), path)
    assert outline(torch.load(path)) == outline(loaded)
    whole, part = copy.deepcopy([loaded[0], loaded[1].detach()])
    whole += 1
    assert part.tolist() == [1, 1]


def test_every_kind_of_tensor_keeps_its_attributes(path):
    eye = torch.eye(2)
    saved = [
        Parameter(eye + 1),
        torch.nn.Buffer(eye + 2),
        eye.to(torch.float8_e5m2).requires_grad_(),
        eye.to_sparse().requires_grad_(),
        Parameter(eye.to_sparse_csr()),
        torch.quantize_per_tensor(eye, 0.5, 1, torch.qint8),
        Parameter(torch.quantize_per_channel(eye, torch.ones(2), torch.zeros(2), 0, torch.quint8), False),
        torch.empty(0),
    ]
    shared = {"scale": torch.ones(1)}
    for each in saved:
        each.note, each.no_decay = shared, True
    for loaded in round_trips([shared, *saved], path):
        assert outline(loaded) == outline([shared, *saved])


def test_attributes_load_with_any_map_location(path):
    (saved := torch.ones(2, requires_grad=True)).note = 1
    tc.save(saved, path)
    assert outline(torch.load(path, map_location=lambda storage, _: storage)) == outline(saved)


def test_sparse_and_quantized_tensors_stay_tied(path):
    sparse, quantized = (
        torch.eye(3).to_sparse(),
        torch.quantize_per_tensor(torch.eye(3), 0.5, 1, torch.qint32),
    )
    saved = [sparse, sparse._values()[1:], sparse.detach(), quantized, quantized[1], quantized[:, 1]]
    for loaded in round_trips(saved, path):
        assert outline(loaded) == outline(saved)


def test_views_of_other_dtypes_stay_tied_though_pytorch_cannot_save_them(path):
    waves, octets = torch.arange(4) * (1 + 2j), torch.arange(32, dtype=torch.uint8)
    saved = [
        waves,
        waves.real.requires_grad_(),
        waves.conj().imag,
        octets[3:11],
        octets[8:].view(torch.int64),
    ]
    for loaded in round_trips(saved, path):
        assert outline(loaded) == outline(saved)


def test_views_that_no_offset_describes_are_refused(path):
    numbers = np.zeros(8, "f4")
    with pytest.raises(tc.SerializationError, match=r"share memory .* clone one of them"):
        tc.save([numbers[:4].view("c8"), numbers[1:5].view("c8")], path)


def test_arrays_stay_tied_unless_they_are_reversed_or_broadcast(path):
    flat = np.arange(4)
    tc.save([flat, flat[1::2], torch.from_numpy(flat[:1]), flat[::-1], np.broadcast_to(flat, (2, 4))], path)
    whole, odd, first, backwards, rows = tc.load(path)
    whole += 10
    rows[0] = 0
    assert (odd.tolist(), first.tolist()) == ([11, 13], [10])
    assert (backwards.tolist(), rows.tolist()) == ([3, 2, 1, 0], [[0, 0, 0, 0], [0, 1, 2, 3]])


def test_a_file_has_no_element_that_was_not_saved(path):
    table = torch.full((6, 6), ord("S"), dtype=torch.uint8)
    table[2] = table[:, 3] = 1
    for loaded in round_trips(saved := [table[2], table[:, 3]], path):
        assert outline(loaded) == outline(saved)
    assert set(records_of(path)["archive/data/0"]) == {0, 1}


def test_an_expanded_tensor_stays_small_and_a_huge_broadcast_array_is_refused(path):
    for loaded in round_trips(torch.arange(2.0).expand(1 << 50, 2), path):
        assert (loaded.shape, loaded.stride(), loaded[-1].tolist()) == ((1 << 50, 2), (0, 1), [0, 1])
    with pytest.raises(tc.SerializationError, match=f"broadcast arrays take {1 << 60} bytes"):
        tc.save(np.broadcast_to(np.ones(1), 1 << 57), path)
    assert list(path.parent.iterdir()) == [path]


def test_a_repeated_string_is_stored_once(path):
    saved = ["x" * 10_000, b"y" * 10_000] * 100
    for loaded in round_trips(saved, path):
        assert loaded == saved
    assert path.stat().st_size < 30_000
    with pytest.raises(tc.SerializationError, match="repeated so often"):
        tc.save(["x" * 100_000] * 100_000, path)


def test_attributes_nest_as_deep_as_containers(path):
    saved = torch.ones(1)
    for _ in range(249):
        saved, inner = torch.ones(1), saved
        saved.inner = inner
    tc.save(saved, path)
    loaded = tc.load(path)
    for _ in range(249):
        loaded = loaded.inner
    assert_same(loaded, torch.ones(1))


def with_attribute(value):
    tensor = Parameter(torch.ones(1))
    tensor.note = tensor if value is None else value
    return {"w": tensor}


@pytest.mark.parametrize(
    "saved, words",
    [
        (with_attribute(print), "at obj['w'].note: an instance of builtin_function_or_method"),
        (with_attribute(None), "at obj['w'].note: this Parameter contains itself"),
        (with_attribute(2**3000), "at obj['w'].__dict__['note']: torch.load cannot read an integer"),
        ([array.array("i", [1])], "at obj[0]: an instance of array.array"),
        ([memoryview(b"a")], "at obj[0]: an instance of memoryview"),
        ({"v": torch.__version__}, "convert it with str()"),
        ([torch.ones(1).untyped_storage()], "torch.storage.UntypedStorage"),
    ],
    ids=["function", "cycle", "integer", "array", "memoryview", "version", "storage"],
)
def test_what_would_load_as_something_else_is_refused(saved, words, path):
    with pytest.raises(tc.SerializationError) as caught:
        tc.save(saved, path)
    assert words in str(caught.value)

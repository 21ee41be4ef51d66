"""tensorcall.save and tensorcall.load, against PyTorch, NumPy and zip tools."""

import argparse
import errno
import gzip
import io
import os
import pickle
import resource
import shutil
import signal
import stat
import struct
import subprocess
import sys
import tarfile
import threading
import zipfile
from collections import Counter, OrderedDict, defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch

import tensorcall as tc

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# Written by release 0.2.0 from `first_release_contents()`. Never write it again: every release must open it.
FIRST_RELEASE = Path(__file__).with_name("saved_by_0_2_0.pt")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


def bits(tensor):
    plain = tensor.detach().resolve_conj().resolve_neg()
    return plain.view(
        {1: torch.int8, 2: torch.int16, 4: torch.int32}.get(plain.itemsize, plain.dtype)
    ).tolist()


def assert_same(got, expected):
    """In type and contents, at every depth."""
    assert type(got) is type(expected)
    if isinstance(expected, torch.Tensor):
        for name in "dtype", "shape", "layout", "requires_grad":
            assert getattr(got, name) == getattr(expected, name)
        if expected.is_quantized:
            assert torch.equal(got, expected)
        else:
            assert bits(got.detach().to_dense()) == bits(expected.detach().to_dense())
    elif isinstance(expected, np.ndarray | np.generic):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        assert np.array_equal(got, expected)
    elif isinstance(expected, dict):
        assert_same(list(got.items()), list(expected.items()))
        assert getattr(got, "__dict__", None) == getattr(expected, "__dict__", None)
    elif isinstance(expected, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    else:
        assert got == expected


def training_checkpoint():
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 7])
    model(torch.randn(2, 3)).sum().backward()
    optimizer.step()
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    return {name: part.state_dict() for name, part in parts.items()} | {"rng": torch.get_rng_state()}


def plain_data():
    return [
        [None, True, -1, 2**40, -(2**2000), 0.1, float("inf"), 1 - 2j, "", "π\ud800", (), (1, 2, 3, 4)],
        [b"", bytes(range(256)), bytearray(), bytearray(b"\xff"), set(), {1, (2, "a")}, Counter("aab")],
        [torch.Size([]), torch.Size([2, 3]), torch.bfloat16, torch.device("cpu"), torch.device("cuda:1")],
        {(1, 2): {}, None: [], 3: OrderedDict(b=1, a=2)},
    ]


def tensors():
    grid = torch.arange(24.0).reshape(4, 6)
    waves = torch.complex(grid, grid + 1)
    scales, zero_points = torch.tensor([0.1, 0.2, 0.3, 0.4]), torch.arange(4)
    return [
        [torch.tensor(1.5), torch.empty(0, 3), grid.t(), grid[1:, ::2], grid[2].expand(3, 6), grid[4:]],
        [grid.clone().requires_grad_(), torch.nn.Parameter(grid + 1), torch.nn.Parameter(grid + 2, False)],
        [waves.conj(), (waves + 1).conj().imag, waves.conj()[:, 1], torch._neg_view(torch.arange(3))],
        [grid.to_sparse(), grid.to_sparse_csr(), grid.to_sparse_csc(), grid.to_sparse_bsr((2, 3))],
        [grid.to_sparse_bsc((2, 3)), torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], [4])],
        [torch.nn.Parameter(grid.to_sparse()), torch.nn.Parameter(grid.to_sparse_csr(), False)],
        [torch.quantize_per_tensor(grid, 0.5, 3, each) for each in (torch.qint8, torch.quint8, torch.qint32)],
        [torch.quantize_per_channel(grid, scales, zero_points, 0, torch.qint8)],
    ]


def every_dtype():
    storable = {*torch.storage._dtype_to_storage_type_map(), *torch.storage._new_dtypes()}
    pattern = torch.arange(32, dtype=torch.uint8)
    return [
        (pattern % 2 if dtype == torch.bool else pattern.clone()).view(dtype)
        for dtype in sorted(storable, key=str)
        if not str(dtype).startswith("torch.q")
    ]


def numpy_data():
    cube = np.arange(24).reshape(2, 3, 4)
    record = np.dtype([("a", "u1"), ("b", ">f4", (2,)), ("c", [("d", "S2")])], align=True)
    return [
        [cube.astype(code) for code in "?bBhHiIlLefdFDg"],
        [cube.T, cube.transpose(1, 2, 0), cube[::-1, :, ::2], np.array(2.0), np.empty((0, 2))],
        [
            np.array([["a", "bc"], ["π", ""]]).T,
            np.array([b"x"]),
            cube.astype("M8[ms]").T,
            cube.astype("m8[5D]"),
        ],
        [np.array([(1, (2, 3), (b"x",))], record), np.empty(0, "U3")],
        [np.dtype(code).type(3) for code in "?bBhHiIlLefdFDg"],
        [np.str_("añ€😀"), np.str_(""), np.bytes_(b"\xff"), np.datetime64("2020-02-29"), {np.int64(1): 2}],
    ]


def first_release_contents():
    state = OrderedDict(weight=torch.nn.Parameter(torch.arange(6.0).reshape(2, 3).t()))
    state._metadata = OrderedDict({"": {"version": 1}})
    return {
        "state": state,
        "tensors": [torch.tensor([1j]).conj(), torch.eye(2).to_sparse(), torch.ones(2, dtype=torch.uint16)],
        "numpy": [np.arange(3), np.float32(0.1), np.array(["ab", "c"]), np.datetime64("2020-02-29")],
        "plain": [b"\xff", frozenset({1}), 2**70, Counter("aa"), torch.Size([2]), torch.half],
    }


def records_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_zip(file, records, method=zipfile.ZIP_STORED, comment=b""):
    with zipfile.ZipFile(file, "w", method) as archive:
        archive.comment = comment
        for name, data in records.items():
            archive.writestr(name, data)


def assert_refused(path, words):
    for mmap in False, True:
        with pytest.raises(tc.SerializationError) as caught:
            tc.load(path, mmap=mmap)
        assert str(path) in str(caught.value)
        assert words in str(caught.value)


# What is kept


@pytest.mark.parametrize("make", [training_checkpoint, plain_data, tensors, every_dtype])
def test_pytorch_and_we_open_what_we_save(make, path):
    saved = make()
    tc.save(saved, path)
    for mmap in False, True:
        assert_same(torch.load(path, weights_only=True, mmap=mmap), saved)
        assert_same(tc.load(path, mmap=mmap), saved)
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("make", [training_checkpoint, plain_data, tensors, every_dtype, numpy_data])
def test_we_open_what_pytorch_saves(make, protocol, path):
    saved = make()
    torch.save(saved, path, pickle_protocol=protocol)
    for mmap in False, True:
        assert_same(tc.load(path, mmap=mmap), saved)


def test_a_file_from_the_first_release_opens():
    assert_same(tc.load(FIRST_RELEASE), first_release_contents())


def test_numpy_types_and_frozensets_come_back(path):
    saved = [numpy_data(), frozenset({1, (2,)}), torch.ones(2)]
    tc.save(saved, path)
    for mmap in False, True:
        assert_same(tc.load(path, mmap=mmap), saved)


def test_pytorch_finds_the_nearest_equivalents(path):
    halves = [np.float16(each) for each in (-1.5, 6e-8, 65504, np.inf)]
    tc.save([np.arange(3), {np.int8(-1): np.float32(0.5)}, np.str_("añ€😀"), np.str_(""), halves], path)
    assert_same(torch.load(path), [torch.arange(3), {-1: 0.5}, "añ€😀", "", [float(each) for each in halves]])
    tc.save([frozenset({1}), np.array([b"ab"]), np.complex64(1j), np.uint64(2**64 - 1)], path)
    assert_same(torch.load(path), [{1}, torch.tensor([97, 98], dtype=torch.uint8), 1j, 2**64 - 1])


def test_a_type_that_a_later_release_notes_loads_as_its_equivalent(path):
    tc.save(frozenset({1}), path)
    write_zip(
        path, {name: data.replace(b"frozenset", b"laterkind") for name, data in records_of(path).items()}
    )
    assert_same(tc.load(path), {1})


def test_tensors_chooses_the_kind(path):
    tc.save([torch.ones(2, requires_grad=True), np.zeros(2, "f4")], path)
    assert_same(tc.load(path, tensors="numpy"), [np.ones(2, "f4"), np.zeros(2, "f4")])
    assert_same(tc.load(str(path), tensors="torch"), [torch.ones(2, requires_grad=True), torch.zeros(2)])
    with pytest.raises(tc.UsageError, match="'torch', 'numpy' or None"):
        tc.load(path, tensors="jax")


@pytest.mark.parametrize("save, load", [(tc.save, tc.load), (tc.save, torch.load), (torch.save, tc.load)])
def test_ties_shared_containers_and_strides_are_kept(save, load, path):
    weight, shared = torch.nn.Parameter(torch.ones(3)), [1]
    images = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    save(
        [weight, weight, weight.detach(), shared, shared, images, torch.ones(2, dtype=torch.cfloat).conj()],
        path,
    )
    first, second, detached, one, other, loaded_images, conjugate = load(path)
    assert first is second
    assert type(detached) is torch.Tensor
    assert detached.data_ptr() == first.data_ptr()
    assert one is other
    assert loaded_images.stride() == images.stride()
    assert conjugate.is_conj()


@pytest.mark.parametrize("load", [tc.load, torch.load])
def test_sparse_and_newer_dtypes_keep_requires_grad(load, path):
    eye = torch.eye(2)
    saved = [
        each.requires_grad_() for each in (eye.to_sparse(), eye.to_sparse_csr(), eye.to(torch.float8_e5m2))
    ]
    tc.save(saved, path)
    assert_same(load(path), saved)
    assert all(each.is_leaf for each in load(path))


def test_a_slice_stores_only_its_own_elements(path):
    table = torch.rand(1000, 1000)
    tc.save([table[5], table[:, 5]], path)
    assert path.stat().st_size < 10_000


@pytest.mark.parametrize("mmap", [False, True])
def test_views_share_memory_as_in_the_file(mmap, path):
    base = torch.arange(12.0)
    torch.save([base, base[3::2], base[1].expand(4)], path)
    whole, odd, repeated = tc.load(path, mmap=mmap)
    whole += 100
    assert odd.tolist() == [103, 105, 107, 109, 111]
    assert (repeated.tolist(), repeated.stride()) == ([101] * 4, (0,))


def test_attributes_of_tensors_load(path):
    saved = [torch.nn.Parameter(torch.ones(2)), torch.ones(3), torch.eye(2).to_sparse()]
    for each in saved:
        each.note = {"scale": torch.ones(1)}
    torch.save(saved, path)
    loaded = tc.load(path)
    assert_same(loaded, saved)
    assert_same([vars(each) for each in loaded], [vars(each) for each in saved])
    assert_same(tc.load(path, tensors="numpy")[1], np.ones(3, "f4"))


@pytest.mark.parametrize("protocol", [2, 5])
def test_pickled_arrays_are_native_writable_and_separate(protocol, path):
    frozen = np.frombuffer(b"\1\2", "u1")
    big = [np.array([1, 2], ">i4"), np.array([1 + 2j], ">c8")]
    torch.save([np.zeros(1, "u1"), np.zeros(1, "u1"), frozen, frozen, big], path, pickle_protocol=protocol)
    first, second, thawed, again, swapped = tc.load(path)
    first[0] = thawed[0] = 7
    assert second[0] == 0
    assert again is thawed
    assert_same(swapped, [np.array([1, 2], "i4"), np.array([1 + 2j], "c8")])


def test_files_from_gpus_and_older_releases_load(path):
    saved = {"weight": torch.arange(3.0), "array": np.arange(2)}
    torch.save(saved, path)
    records = records_of(path)
    index = records["model/data.pkl"].replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:3").replace(b"._core", b".core")
    assert b"cuda:3" in index
    write_zip(
        path, {"archive/data.pkl": index, "archive/data/0": records["model/data/0"], "archive/version": "3"}
    )
    assert_same(tc.load(path), saved)


def test_a_file_without_checksums_loads(path):
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        torch.save(torch.arange(5), path)
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is not None
    assert_same(tc.load(path), torch.arange(5))


def test_without_pytorch_both_work_on_arrays(path):
    torch.save(OrderedDict(weight=torch.nn.Parameter(torch.arange(6.0).reshape(2, 3).t())), path)
    program = """if True:
        import sys
        sys.modules["torch"] = None
        import numpy, tensorcall as tc
        weight = tc.load(sys.argv[1], mmap=True)["weight"]
        assert type(weight) is numpy.ndarray
        tc.save({"double": weight * 2, "step": numpy.int64(3)}, sys.argv[1])
        assert tc.load(sys.argv[1])["double"].tolist() == [[0, 6], [2, 8], [4, 10]]
    """
    subprocess.run([sys.executable, "-c", program, path], check=True)
    assert_same(torch.load(path), {"double": torch.arange(6.0).reshape(2, 3).t() * 2, "step": 3})


def test_we_write_past_4_gib(path):
    # The repeated row takes no memory, and a mapped file is not read.
    row = torch.arange(1 << 17)
    try:
        tc.save([row.expand(4097, -1), torch.arange(3)], path)
        assert path.stat().st_size > 1 << 32
        for load in tc.load, torch.load:
            large, after = load(path, mmap=True)
            assert torch.equal(large[-1], row)
            assert after.tolist() == [0, 1, 2]
    finally:
        path.unlink(missing_ok=True)


def test_we_read_past_4_gib(path):
    # PyTorch leaves holes for the data, which take no disk.
    with torch.serialization.skip_data():
        torch.save([torch.empty((1 << 32) + 8, dtype=torch.uint8), torch.empty(2, dtype=torch.uint8)], path)
    with path.open("r+b") as file:
        reader = torch._C.PyTorchFileReader(str(path))
        os.pwrite(file.fileno(), b"\7", reader.get_record_offset("data/0") + (1 << 32) + 7)
        os.pwrite(file.fileno(), b"\1\2", reader.get_record_offset("data/1"))
    large, after = tc.load(path, mmap=True)
    assert (len(large), large[-1], after.tolist()) == ((1 << 32) + 8, 7, [1, 2])


# Archives that were packed again


class Pipe(io.BytesIO):
    """zipfile cannot go back in this, and so writes data descriptors."""

    def seek(self, *args):
        raise OSError


@pytest.mark.parametrize("save", [torch.save, tc.save])
@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("folder", ["", "renamed/", "./two/deep/", "windows\\"])
def test_an_archive_loads_however_it_is_laid_out(save, method, folder, path):
    saved = [torch.arange(5.0), torch.zeros(1 << 16), torch.empty(0), np.arange(3)]
    save(saved, path)
    records = {folder + name.partition("/")[2]: data for name, data in reversed(records_of(path).items())}
    litter = {"__MACOSX/": "", f"__MACOSX/{folder}._data.pkl": "x", ".DS_Store": "x", f"{folder}data/": ""}
    write_zip(pipe := Pipe(), litter | records, method, comment=b"a comment")
    path.write_bytes(pipe.getvalue())
    for mmap in False, True:
        assert_same(tc.load(path, mmap=mmap), saved)


def test_an_archive_from_make_archive_loads(path, tmp_path):
    torch.save(saved := training_checkpoint(), path)
    shutil.unpack_archive(path, tmp_path / "unpacked", "zip")
    assert_same(tc.load(shutil.make_archive(tmp_path / "again", "zip", tmp_path / "unpacked")), saved)


@pytest.mark.skipif(not (shutil.which("zip") and shutil.which("unzip")), reason="needs zip and unzip")
@pytest.mark.parametrize("flag", ["-9", "-0", "-fz", "-fd"])
def test_unzip_takes_our_file_and_we_take_what_zip_makes_of_it(flag, path, tmp_path):
    tc.save(saved := [training_checkpoint(), np.arange(100_000)], path)
    subprocess.run(["unzip", "-q", path], cwd=tmp_path, check=True)
    subprocess.run(["zip", "-qr", flag, "again.zip", "archive"], cwd=tmp_path, check=True)
    assert_same(tc.load(tmp_path / "again.zip"), saved)


# What is refused


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


class Subclass(torch.Tensor):
    pass


def test_loading_runs_no_code(path, tmp_path):
    torch.save({"hook": Touch(tmp_path / "ran")}, path)
    assert_refused(path, "posix.mkdir")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "saved, words",
    [
        (argparse.Namespace(), "argparse.Namespace"),
        (torch.nn.ReLU(), "torch.nn.modules.activation.ReLU"),
        (torch.ones(1).as_subclass(Subclass), "Subclass"),
        (np.array([{}]), "Python objects"),
        (np.zeros(1, [("a", "O")]), "Python objects"),
        (torch.sparse_coo_tensor([[9]], [1.0], [2], check_invariants=False), "9"),
    ],
    ids=["namespace", "module", "subclass", "objects", "object field", "sparse index"],
)
def test_load_names_what_it_refuses(saved, words, path):
    torch.save([saved], path)
    assert_refused(path, words)


def write_tar(path):
    with tarfile.open(path, "w") as archive:
        archive.addfile(tarfile.TarInfo("model.pt"))


def through_file(write):
    def write_path(path):
        with path.open("wb") as file:
            write(file)

    return write_path


def write_half(path):
    torch.save(torch.ones(1000), path)
    os.truncate(path, path.stat().st_size // 2)


FOREIGN = {
    "is empty": b"",
    "plain pickle": pickle.dumps({"a": 1}),
    "safetensors": struct.pack("<Q", 0x280) + b"{}".ljust(0x280),
    "gzip": gzip.compress(b"PK\3\4"),
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "HTML page": b"\n<!DOCTYPE html><title>Sign in</title>",
    "text file that starts with 'Entry not found'": b"Entry not found\n",
    "nothing but zeros": bytes(5000),
    "unknown format": bytes(range(256)),
    "truncated": write_half,
    "legacy format": lambda path: torch.save(torch.ones(1), path, _use_new_zipfile_serialization=False),
    "TorchScript": lambda path: write_zip(path, {"a/data.pkl": "", "a/constants.pkl": ""}),
    ".npy file": through_file(lambda file: np.save(file, np.ones(1))),
    ".npz archive": through_file(lambda file: np.savez(file, a=np.ones(1))),
    "tar archive": write_tar,
    "empty zip": lambda path: write_zip(path, {}),
    "zip archive of 'inner.pt'": lambda path: write_zip(path, {"inner.pt": "PK"}),
    "several checkpoints": lambda path: write_zip(path, {"a/data.pkl": "", "b/data.pkl": ""}),
    "bzip2": lambda path: write_zip(path, {"a/data.pkl": ""}, zipfile.ZIP_BZIP2),
    "big-endian": lambda path: write_zip(path, {"a/data.pkl": "", "a/byteorder": "big"}),
    "bomb": lambda path: write_zip(path, {"a/data.pkl": bytes(17 << 20)}, zipfile.ZIP_DEFLATED),
    "pipe": os.mkfifo,
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("words", FOREIGN)
def test_load_says_what_a_foreign_file_is(words, tmp_path_factory):
    path = tmp_path_factory.mktemp("foreign") / "model.pt"
    contents = FOREIGN[words]
    path.write_bytes(contents) if isinstance(contents, bytes) else contents(path)
    assert_refused(path, words)


@pytest.mark.parametrize("size, words", [(1 << 30, "claims to hold"), (1 << 60, "bomb"), (9, "decompress")])
def test_a_record_that_lies_about_its_size_is_refused(size, words, path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/data.pkl", pickle.dumps(None))
        archive.getinfo("a/data.pkl").file_size = size
    assert_refused(path, words)


def test_a_record_that_is_larger_than_its_tensor_is_refused(path):
    tc.save(torch.ones(1), path)
    write_zip(path, records_of(path) | {"archive/data/0": bytes(1 << 20)}, zipfile.ZIP_DEFLATED)
    assert_refused(path, "its tensor needs 4")


def test_a_changed_tensor_fails_its_checksum(path):
    tc.save(np.frombuffer(b"weights", "u1"), path)
    path.write_bytes(path.read_bytes().replace(b"weights", b"wEights"))
    with pytest.raises(tc.SerializationError, match="data/0 does not match its checksum"):
        tc.load(path)


def test_bad_paths_raise_what_open_raises(tmp_path):
    for use in tc.load, lambda path: tc.save(1, path):
        with pytest.raises(FileNotFoundError) as caught:
            use(tmp_path / "missing" / "model.pt")
        assert caught.value.filename == str(tmp_path / "missing" / "model.pt")
        for path, error in (tmp_path, IsADirectoryError), ("", FileNotFoundError), ("a\0", ValueError):
            with pytest.raises(error):
                use(path)
        with pytest.raises(TypeError, match="PathLike"):
            use(io.BytesIO())
    assert not list(tmp_path.iterdir())


def cycle():
    outer = [[]]
    outer[0].append(outer)
    return outer


@pytest.mark.parametrize(
    "saved, words",
    [
        ({"a": [[], argparse.Namespace()]}, "at obj['a'][1]: an instance of argparse.Namespace"),
        ({3: lambda: 0}, "at obj[3]: an instance of function"),
        ({Path(): 1}, "at obj.keys(): an instance of pathlib"),
        ([defaultdict(int)], "at obj[0]: an instance of collections.defaultdict"),
        (torch.nn.ReLU(), "save its state_dict()"),
        ([np.array([{}])], "numpy.ndarray with dtype object"),
        (cycle(), "at obj[0][0]: this list contains itself"),
        ({"a": (1, 2**3000)}, "at obj['a'][1]: torch.load cannot read an integer"),
        ([{(frozenset(),): 1}], "at obj[0]: torch.load cannot read a frozenset as a key"),
        ([torch.empty(1, device="meta")], "at obj[0]"),
    ],
    ids=[
        "class",
        "function",
        "key",
        "subclass",
        "module",
        "objects",
        "cycle",
        "integer",
        "frozenset",
        "meta",
    ],
)
def test_save_says_what_it_refuses_and_where(saved, words, path):
    with pytest.raises(tc.SerializationError) as caught:
        tc.save(saved, path)
    assert str(path) in str(caught.value)
    assert words in str(caught.value)
    assert not list(path.parent.iterdir())


# Replacing a file


def assert_untouched(path):
    assert tc.load(path) == "old"
    assert list(path.parent.iterdir()) == [path]


def test_a_write_that_fails_leaves_the_old_file(path):
    tc.save("old", path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match=path.name) as caught:
            tc.save(torch.ones(1 << 20), path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert_untouched(path)


def test_ctrl_c_leaves_the_old_file(path):
    tc.save("old", path)
    over = threading.Event()

    # That this runs at all shows that saving does not hold the GIL.
    def interrupt_once_writing():
        while not over.wait(0.001):
            if len(list(path.parent.iterdir())) == 2:
                os.kill(os.getpid(), signal.SIGINT)
                return

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt_once_writing).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            tc.save(torch.ones(1).expand(1 << 30), path)
    finally:
        over.set()
        signal.signal(signal.SIGINT, previous)
    assert_untouched(path)


def test_a_new_file_follows_the_umask_and_a_replaced_one_keeps_its_mode(path):
    previous = os.umask(0o027)
    try:
        tc.save(1, path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o640
        path.chmod(0o604)
        tc.save(2, path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o604
    finally:
        os.umask(previous)


def test_save_writes_through_symbolic_links(tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / "latest").symlink_to("epoch-3")
    (link := tmp_path / "link").symlink_to("runs/latest")
    for value in "created", "replaced":
        tc.save(value, link)
        assert tc.load(tmp_path / "runs" / "epoch-3") == value
    assert link.is_symlink()


def test_save_does_not_replace_a_special_file(path):
    os.mkfifo(path)
    with pytest.raises(tc.SerializationError, match="regular file"):
        tc.save(1, path)
    assert path.is_fifo()


def test_any_file_name_works(tmp_path):
    for name in "x" * 255, "模型 1.pt", os.fsdecode(b"\xff"):
        tc.save(name, tmp_path / name)
        assert tc.load(tmp_path / name) == name


def test_a_mapped_tensor_is_private_and_outlives_its_file(path):
    tc.save(torch.ones(5000), path)
    mapped = tc.load(path, mmap=True)
    assert str(path) in Path("/proc/self/maps").read_text()
    mapped[0] = 2
    assert tc.load(path)[0] == 1
    tc.save(mapped[:3], path)
    assert (tc.load(path).tolist(), mapped.sum()) == ([2, 1, 1], 5001)
    del mapped
    assert str(path) not in Path("/proc/self/maps").read_text()

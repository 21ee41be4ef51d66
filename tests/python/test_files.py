"""What tensorcall.save and tensorcall.load keep, against PyTorch, NumPy and zip tools."""

import io
import os
import shutil
import subprocess
import sys
import zipfile
from collections import Counter, OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoints import (
    assert_same,
    every_dtype,
    numpy_data,
    plain_data,
    records_of,
    tensors,
    training_checkpoint,
    write_zip,
)

import tensorcall as tc

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# Written by release 0.2.0 from `first_release_contents()`. Never write it again: every release must open it.
FIRST_RELEASE = Path(__file__).with_name("saved_by_0_2_0.pt")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


def first_release_contents():
    state = OrderedDict(weight=torch.nn.Parameter(torch.arange(6.0).reshape(2, 3).t()))
    state._metadata = OrderedDict({"": {"version": 1}})
    return {
        "state": state,
        "tensors": [torch.tensor([1j]).conj(), torch.eye(2).to_sparse(), torch.ones(2, dtype=torch.uint16)],
        "numpy": [np.arange(3), np.float32(0.1), np.array(["ab", "c"]), np.datetime64("2020-02-29")],
        "plain": [b"\xff", frozenset({1}), 2**70, Counter("aa"), torch.Size([2]), torch.half],
    }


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
    tc.save([table[5, 10:], table[:, 5], table[:, 6]], path)
    assert path.stat().st_size < 15_000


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


@pytest.mark.unsanitized("it takes long, and reaches no other code")
def test_we_write_past_4_gib(path):
    # The repeated row takes no memory, and a mapped file is not read.
    row = torch.arange(1 << 17)
    try:
        tc.save([np.broadcast_to(row.numpy(), (4097, 1 << 17)), torch.arange(3)], path)
        assert path.stat().st_size > 1 << 32
        for load in tc.load, torch.load:
            large, after = load(path, mmap=True)
            assert np.array_equal(large[-1], row)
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

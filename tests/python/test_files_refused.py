"""What tensorcall.save and tensorcall.load refuse, and what they say."""

import argparse
import gzip
import io
import os
import pickle
import struct
import tarfile
import zipfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoints import (
    records_of,
    write_zip,
)

import tensorcall as tc

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


def assert_refused(path, words):
    for mmap in False, True:
        with pytest.raises(tc.SerializationError) as caught:
            tc.load(path, mmap=mmap)
        assert str(path) in str(caught.value)
        assert words in str(caught.value)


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

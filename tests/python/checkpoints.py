"""What the tests of files save, and how they compare and take apart what they get."""

import zipfile
from collections import Counter, OrderedDict

import numpy as np
import torch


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


def records_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_zip(file, records, method=zipfile.ZIP_STORED, comment=b""):
    with zipfile.ZipFile(file, "w", method) as archive:
        archive.comment = comment
        for name, data in records.items():
            archive.writestr(name, data)

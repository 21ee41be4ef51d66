import array
import tracemalloc
import weakref

import ml_dtypes
import numpy as np
import pytest
from support import eventually, group, output_of, program

import tensorcall as tc

MATRIX = np.arange(24.0).reshape(4, 6)
RECORDS = np.array([(1, 2.5, "ab"), (3, 4.5, "c")], dtype=[("a", "u1"), ("b", ">f8"), ("c", "U2")])


def read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


ARRAYS = {
    **{code: MATRIX.astype(code) for code in "?bBhHiIlLqQefdgFDG"},
    "bfloat16": MATRIX.astype(ml_dtypes.bfloat16).T,
    "float8": MATRIX.astype(ml_dtypes.float8_e4m3fn),
    "no dimensions": np.array(3),
    "empty": np.empty((2, 0)),
    "large": np.arange(1 << 20),
    "read-only": read_only(MATRIX),
    "fortran": np.asfortranarray(MATRIX),
    "reversed": MATRIX[::-1, ::-2],
    "broadcast": np.broadcast_to(MATRIX[0], (3, 6)),
    "unaligned": np.frombuffer(b"\0" + MATRIX.tobytes(), offset=1),
    "uneven": np.array([(1j, 2.0), (3j, 4.0)], dtype="c16,f8")["f0"],
    "records": RECORDS,
    "strings": np.array([["a", "bc"], ["", "é"]]).T,
    "no strings": np.array([], dtype="S3"),
    "dates": np.array(["2026-01-02", "1970-01-01"], dtype="datetime64[D]"),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_an_array_arrives_as_a_writable_array(echo, name):
    sent = ARRAYS[name]
    for back in echo(sent), echo({"flat": sent})["flat"]:
        assert type(back) is np.ndarray
        assert back.flags.writeable
        np.testing.assert_array_equal(back, sent, strict=True)


@pytest.mark.parametrize("code", [">i2", ">u8", ">f2", ">f4", ">c16"])
def test_a_big_endian_array_arrives_in_native_order(echo, code):
    back = echo(MATRIX.astype(code)[:, ::2])
    assert back.dtype == np.dtype(code).newbyteorder()
    assert back.tolist() == MATRIX[:, ::2].tolist()


def test_fortran_order_and_ties_are_kept(echo):
    first, second = echo([MATRIX.T, MATRIX.T])
    assert first.flags.f_contiguous
    assert np.shares_memory(first, second)


def test_a_scalar_keeps_its_type(echo):
    sent = [
        np.float32(1.5),
        np.float64(2),
        np.int8(-3),
        np.True_,
        np.str_("a"),
        np.datetime64("2026"),
        RECORDS[0],
    ]
    assert repr(echo(sent)) == repr(sent)


def test_a_mapped_file_arrives_as_an_array(echo, tmp_path):
    np.save(tmp_path / "matrix.npy", MATRIX)
    np.testing.assert_array_equal(echo(np.load(tmp_path / "matrix.npy", mmap_mode="r")), MATRIX, strict=True)


def test_buffers_of_numbers_arrive_as_arrays(echo):
    assert repr(echo(array.array("h", [1, -2]))) == "array([ 1, -2], dtype=int16)"
    np.testing.assert_array_equal(echo(memoryview(MATRIX)), MATRIX, strict=True)


class Producer:
    def __init__(self, values):
        self.values = values

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.values.__dlpack__()


def test_any_dlpack_producer_can_be_sent_and_is_released(echo):
    assert echo(OldProducer(MATRIX.T)).tolist() == MATRIX.T.tolist()
    values = read_only(MATRIX)
    alive = weakref.ref(values)
    assert echo([Producer(values)])[0].tolist() == MATRIX.tolist()
    del values
    eventually(lambda: alive() is None)


@pytest.mark.parametrize("sent", [np.zeros(2, [("a", object)]), np.ma.array([1, 2], mask=[0, 1])])
def test_records_of_objects_and_subclasses_need_the_opt_in(echo, sent):
    with pytest.raises(tc.SerializationError, match="allow_pickle"):
        echo(sent)
    with group(allow_pickle=True) as (caller, _):
        assert repr(caller.call(1, "echo", sent)) == repr(sent)


def test_numpy_allocates_nothing_for_an_echo(echo):
    sent = np.ones(1 << 21)
    echo(sent)
    tracemalloc.start()
    try:
        back = echo({"x": sent})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert back["x"].all()
    assert peak < sent.nbytes / 100


def test_nothing_is_imported_before_data_needs_it():
    source = """
        import sys, threading
        import tensorcall as tc
        with tc.ProcessGroupAgent() as agent:
            agent.serve(lambda x: x, name="echo")
            agent.call(0, "echo", {"plain": [1, b"data"]})
            print({"numpy", "torch", "asyncio"} & set(sys.modules))
            import numpy
            agent.call(0, "echo", [numpy.ones(2), numpy.float32(1), numpy.array(["text"])])
            print("torch" in sys.modules)
    """
    with program(source) as process:
        assert output_of(process) == "set()\nFalse\n"


def test_a_selection_of_fields_sends_only_those(echo):
    back = echo(RECORDS[["b", "a"]])
    assert (back.tolist(), back.itemsize) == ([(2.5, 1), (4.5, 3)], 9)

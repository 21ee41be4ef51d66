"""A received CUDA tensor is ordinary memory of its own library."""

import ctypes
import gc
import sys
import types

import numpy as np
import pytest
import torch
from captures import Stateful, Writer
from cuda_support import ON_STAND_IN, Box, hold_back, remote
from cuda_tensors import (  # noqa: F401
    COUNT,
    filled,
    idle_gpus,
    is_filled,
    late,
    needs_kernels,
    needs_two_gpus,
    side_stream,
)
from support import eventually, group, meeting, together

import tensorcall as tc
from tensorcall import _values

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def peer():
    with remote("import torch") as process:
        yield process


@pytest.fixture(scope="module", params=["ipc", "host"])
def agent(peer, request):
    with peer.agent(**{"transports": "tcp"} if request.param == "host" else {}) as agent:
        yield agent


def is_pytorchs(tensor):
    return any(
        segment["address"] <= tensor.data_ptr() < segment["address"] + segment["total_size"]
        for segment in torch.cuda.memory_snapshot()
    )


def read_on_a_second_stream(receive):
    """What PyTorch's idiom for a prefetcher reads in the tensors that are received for 1, 2, 3 and 4."""
    stream, copies = torch.cuda.Stream(), [filled(0) for _ in range(4)]
    for value, copy in enumerate(copies, start=1):
        tensor = receive(value)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            hold_back()
            copy.copy_(tensor)
        tensor.record_stream(stream)
        del tensor
    stream.synchronize()
    return [set(copy.tolist()) for copy in copies]


def test_every_part_of_a_result_lies_in_pytorchs_allocator(agent):
    sent = [filled(1), torch.nn.Parameter(filled(2)), torch.eye(3).to_sparse().cuda()]
    for tensor, parameter, sparse in agent.call(1, "echo", sent), agent.call(1, "echo", Box(sent)).contents:
        assert all(map(is_pytorchs, [tensor, parameter, sparse._values(), sparse._indices()]))


def test_many_tensors_land_together_with_their_layouts(agent):
    expected = [torch.arange(number * 6).view(2, number, 3).to(torch.int16) for number in range(200)]
    sent = [tensor.cuda().permute(2, 0, 1) for tensor in expected]
    for got, wanted in zip(agent.call(1, "echo", sent), expected, strict=True):
        assert got.permute(1, 2, 0).cpu().equal(wanted)


def test_small_tensors_follow_the_streams_of_both_sides(agent):
    """They travel within their message."""
    with side_stream():
        sent = late(7)[:100]
        future = agent.call_async(1, "echo", [sent, sent.view(10, 10).T, *[sent[:] for _ in range(20)]])
        sent.copy_(filled(-1)[:100])
        got = future.result()
        assert all(is_pytorchs(each) and each.cpu().eq(7).all() for each in got)


@pytest.mark.skipif(not ON_STAND_IN, reason="only the stand-in driver counts copies")
def test_a_small_tensor_is_not_copied_within_the_gpu(pair):
    count = ctypes.CDLL("libcuda.so.1").stand_in_cuda_count
    sent, before = torch.arange(1000.0).cuda(), count(b"copied_bytes")
    assert pair[0].call(1, "echo", sent).tolist() == list(range(1000))
    assert count(b"copied_bytes") == before


class Reads:
    """It reads its tensor while it is unpickled."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __setstate__(self, state):
        self.seen = state["tensor"].tolist()


def test_a_tensor_has_landed_before_a_pickle_can_read_it():
    with group(allow=[Reads]) as (caller, callee):
        callee.serve(lambda first, reads: reads.seen, name="seen")
        assert caller.call(1, "seen", filled(1), Reads(filled(7))) == [7] * COUNT


def test_record_stream_keeps_a_result_for_a_second_stream(agent):
    sources = {value: filled(value) for value in range(1, 5)}
    assert read_on_a_second_stream(lambda value: agent.call(1, "echo", sources[value])) == [
        {1},
        {2},
        {3},
        {4},
    ]


@pytest.mark.parametrize("hand_over", ["give", "share"])
def test_record_stream_keeps_what_was_handed_over_too(peer, hand_over):
    source = (
        f"result = tc.{hand_over}(agent.allocate({COUNT}, torch.float32, 0).copy_(torch.full([{COUNT}], x)))"
    )
    with peer.agent() as agent:
        assert read_on_a_second_stream(lambda x: agent.call(1, "run", source, x=x)) == [{1}, {2}, {3}, {4}]
        assert agent.stats(1).received.cuda_tensors["ipc"] == 0


def test_record_stream_keeps_what_was_allocated_too(pair):
    def allocated(value):
        return pair[0].allocate(COUNT, torch.float32, "cuda").copy_(filled(value, "cpu"))

    assert read_on_a_second_stream(allocated) == [{1}, {2}, {3}, {4}]


def test_a_result_is_kept_for_each_stream_that_takes_it(agent):
    future, copy, stream = agent.call_async(1, "echo", filled(1)), filled(0), torch.cuda.Stream()
    future.result()
    with torch.cuda.stream(stream):
        hold_back()
        copy.copy_(future.result())
    del future
    # These would take its memory, if PyTorch thought it free.
    others = [filled(2) for _ in range(20)]
    del others
    stream.synchronize()
    assert is_filled(copy, 1)


def test_a_result_can_be_resized(agent):
    assert is_filled(agent.call(1, "echo", filled(1)).resize_(2 * COUNT)[:COUNT], 1)


def test_empty_cache_frees_a_result_and_a_kept_one_holds_nothing_of_the_pools(pair):
    pair[1].serve(lambda: torch.empty(80 << 20, dtype=torch.uint8, device="cuda"), name="make")
    result = pair[0].call_async(1, "make").result()
    eventually(lambda: sum(agent.stats().cuda_pool_bytes for agent in pair) < 80 << 20)
    gc.collect()
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    del result
    torch.cuda.empty_cache()
    assert reserved - torch.cuda.memory_reserved() >= 80 << 20


def test_landing_leaves_a_graph_sound_that_another_thread_is_capturing(agent):
    driver, graph = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    stream, global_mode = ctypes.c_void_p(torch.cuda.Stream().cuda_stream), 0
    source = "result = torch.ones(3 << 20).cuda()"
    torch.cuda.empty_cache()
    segments = torch.cuda.memory_stats()["segment.all.allocated"]
    assert driver.cuStreamBeginCapture_v2(stream, global_mode) == 0
    try:
        (result,) = together(lambda: agent.call(1, "run", source))
    finally:
        assert driver.cuStreamEndCapture(stream, ctypes.byref(graph)) == 0
        driver.cuGraphDestroy(graph)
    assert torch.cuda.memory_stats()["segment.all.allocated"] > segments
    assert result.cpu().all()


def test_the_drop_in_lands_its_results_there_too():
    source = """
import torch, tensorcall.torch.rpc as rpc
os.environ.update(MASTER_PORT=str(port), TENSORCALL_JOB_ID="drop-in")
rpc.init_rpc("alone", rank=0, world_size=1)
tensor = rpc.rpc_async("alone", torch.detach, (torch.ones(3).cuda(),)).wait()
result = tensor.is_cuda, tensor.untyped_storage().resizable(), tensor.tolist()
rpc.shutdown()
"""
    with remote() as process:
        found = process.run("import os" + source, port=meeting()["master_port"])
    assert found == (True, True, [1, 1, 1])


@needs_two_gpus
def test_another_gpu_can_copy_into_what_was_allocated(pair):
    assert is_filled(pair[0].allocate(COUNT, torch.float32, "cuda:1").copy_(filled(1, "cuda:0")), 1)


# into


def test_into_allocates_nothing_but_the_parts_that_it_leaves(agent):
    into, sent = {"weights": (filled(0), None)}, {"weights": (filled(1), filled(2))}
    caller = agent.with_options(into=into)
    for call in caller.call, lambda *args: caller.call_async(*args).result():
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        stored, left = call(1, "echo", sent)["weights"]
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 1
        assert stored is into["weights"][0]
        assert is_filled(stored, 1)
        assert is_pytorchs(left)


def test_into_writes_nothing_if_a_gpu_has_no_room_to_convert(agent):
    count = 8 << 20
    first, with_gaps = filled(0), torch.empty(count, 2, dtype=torch.uint8, device="cuda")[:, 0]
    caller = agent.with_options(into=[first, with_gaps])
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        with pytest.raises(tc.DeviceError, match="no room"):
            caller.call(1, "echo", [filled(1, "cpu"), torch.ones(count, dtype=torch.uint8)])
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert is_filled(first, 0)


def test_into_checks_cuda_targets_as_it_does_others(agent):
    first, freed, tied = filled(0), filled(0), filled(0)
    caller = agent.with_options(into=[first, freed])
    freed.untyped_storage().resize_(0)
    with pytest.raises(tc.UsageError, match="freed"):
        caller.call(1, "echo", [filled(1), filled(2)])
    caller = agent.with_options(into=[first, tied, tied])
    with pytest.raises(tc.SerializationError, match="different values"):
        caller.call(1, "echo", [filled(1), filled(2), filled(3)])
    assert is_filled(first, 0)
    assert is_filled(caller.call(1, "echo", [filled(1), filled(2), filled(2)])[2], 2)


@needs_kernels
def test_into_takes_cuda_views_of_any_kind(agent):
    base = torch.zeros(4, 6, dtype=torch.cfloat, device="cuda")
    into = [base[0].conj(), base[1].conj().imag, base[2:, ::2]]
    for device in "cuda", "cpu":
        sent = [torch.randn(each.shape, dtype=each.dtype, device=device) for each in into]
        agent.with_options(into=into).call(1, "echo", sent)
        assert all(torch.equal(ours.cpu(), theirs.cpu()) for ours, theirs in zip(into, sent, strict=True))


# CuPy and JAX


def test_cupy_and_jax_arrays_come_back_as_their_own_kind(pair):
    libraries = [
        pytest.importorskip(name, reason=f"{name} is not installed") for name in ("cupy", "jax.numpy")
    ]
    if ON_STAND_IN:
        pytest.skip("CuPy and JAX need kernels, which the stand-in driver does not run")
    for library in libraries:
        for dtype in "float32", "uint16", "bool":
            sent = library.arange(COUNT).astype(dtype)
            back = pair[0].call(1, "echo", sent)
            assert (type(back), back.dtype, back.device) == (type(sent), sent.dtype, sent.device)
            assert back.tolist() == sent.tolist()


class Imitation:
    """As much of CuPy as tensorcall uses, on PyTorch's memory and on a stream of its own."""

    def __init__(self):
        stream = self.stream = torch.cuda.Stream()

        class Array:
            def __init__(self, tensor):
                self.tensor, self.device = tensor, torch.cuda.device(tensor.device)

            def copy(self, order="C"):
                with torch.cuda.stream(stream):
                    return Array(self.tensor.clone())

            def __dlpack_device__(self):
                return self.tensor.__dlpack_device__()

            def __dlpack__(self, *, stream=None, max_version=None):
                with torch.cuda.stream(own):
                    return self.tensor.__dlpack__(stream=stream or 1, max_version=max_version)

        own, self.ndarray = stream, Array
        self.cuda = types.SimpleNamespace(
            Device=torch.cuda.device,
            get_current_stream=lambda _gpu=-1: types.SimpleNamespace(
                ptr=own.cuda_stream, synchronize=own.synchronize
            ),
            memory=types.SimpleNamespace(OutOfMemoryError=MemoryError),
        )

    def from_dlpack(self, source):
        capsule = source.__dlpack__(stream=self.stream.cuda_stream, max_version=(1, 0), copy=None)
        return self.ndarray(torch.from_dlpack(capsule))

    def array(self, source):
        return source.copy()


@pytest.fixture
def cupy(monkeypatch):
    def forget():
        sys.modules.pop("tensorcall._cupy", None)
        _values._adapter.cache_clear()
        _values.installed_adapter.cache_clear()

    monkeypatch.setitem(sys.modules, "cupy", Imitation())
    forget()
    yield sys.modules["cupy"]
    forget()


def test_a_cupy_array_is_copied_by_cupy_in_the_order_of_its_stream(cupy):
    with group(transports="tcp") as (caller, callee):
        seen = []
        callee.serve(seen.append, name="keep")
        with torch.cuda.stream(cupy.stream):
            other, sent = filled(2), cupy.ndarray(late(1))
        hold_back()
        future = caller.call_async(1, "keep", sent)
        with torch.cuda.stream(cupy.stream):
            sent.tensor.copy_(other)
        future.result()
    assert type(seen[0]) is cupy.ndarray
    assert is_pytorchs(seen[0].tensor)
    assert is_filled(seen[0].tensor, 1)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("wrap", [lambda array: array, Box, Stateful], ids=["plain", "pickled", "own state"])
def test_a_cupy_array_in_a_result_is_copied_on_its_stream_before_any_python_code_runs(cupy, wrap, transport):
    def overwrite():
        with torch.cuda.stream(cupy.stream):
            weights.tensor.copy_(other)

    with group(transports=transport, allow_pickle=True) as (caller, callee):
        beside = filled(3)
        with torch.cuda.stream(cupy.stream):
            other, weights = filled(2), cupy.ndarray(late(1))
        callee.serve(lambda: (Writer(overwrite), wrap(weights), beside), name="get")
        _, arrived, beside = caller.call(1, "get")
    arrived = getattr(arrived, "contents", arrived)
    assert type(arrived) is cupy.ndarray
    assert is_filled(arrived.tensor, 1)
    assert is_filled(beside, 3)


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"tensors": "torch"}, torch.Tensor),
        ({"tensors": "numpy"}, np.ndarray),
        ({"receive_cuda_on": "cpu"}, torch.Tensor),
    ],
    ids=str,
)
def test_the_receivers_settings_win_over_an_arrays_kind(cupy, options, kind):
    with group(**options) as (caller, _):
        back = caller.call(1, "echo", cupy.ndarray(filled(1)))
    assert type(back) is kind
    assert is_filled(back, 1)


def test_a_receiver_without_cupy_gets_a_cuda_tensor(cupy):
    with remote("sys.modules['cupy'] = None") as peer, peer.agent() as agent:
        back = agent.call(1, "echo", cupy.ndarray(filled(1)))
    assert (type(back), back.is_cuda) == (torch.Tensor, True)
    assert is_filled(back, 1)

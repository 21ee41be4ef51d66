"""CUDA tensors, on a GPU or on the stand-in driver. That runs no kernels, so most tests only copy."""

import _thread
import asyncio
import ctypes
import functools
import gc
import queue
import threading

import numpy as np
import pytest
import torch
from cuda_support import ON_STAND_IN, Box, hold_back, remote
from cuda_tensors import (  # noqa: F401
    COUNT,
    OLDER_TORCH,
    filled,
    idle_gpus,
    is_filled,
    late,
    needs_kernels,
    needs_two_gpus,
    paths,
    side_stream,
)
from support import WAIT_LIMIT, eventually, group, together
from torch import nn

import tensorcall as tc

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MATRIX = torch.arange(6.0 * 256).reshape(6, 256)
COMPLEX = torch.complex(MATRIX, -MATRIX)


@pytest.fixture(scope="module")
def peer():
    with remote(OLDER_TORCH) as process:
        yield process


@pytest.fixture(scope="module", params=["ipc", "host", "same_process"])
def path(request):
    return request.param


@pytest.fixture(scope="module")
def agent(peer, path):
    """One whose tensors take that path to rank 1."""
    if path == "same_process":
        with group(allow=[Box]) as agents:
            yield agents[0]
    else:
        with peer.agent(**{"transports": "tcp"} if path == "host" else {}) as agent:
            yield agent


@pytest.fixture(scope="module")
def echo(agent):
    return functools.partial(agent.call, 1, "echo")


# Values


def test_the_path_is_reported(agent, path):
    before = agent.stats(1)
    assert is_filled(agent.call(1, "echo", [filled(1), filled(2), filled(3, "cpu")])[1], 2)
    after = agent.stats(1)
    for old, new in (before.sent, after.sent), (before.received, after.received):
        assert paths(new) == {path: old.cuda_tensors[path] + 2}
    assert ("cuda_ipc" in after.refusals) == (path == "host")


VIEWS = {
    "scalar": (MATRIX, lambda x: x[1, 1]),
    "empty": (MATRIX, lambda x: x[:0]),
    "large": (torch.arange(3 << 19, dtype=torch.int32), lambda x: x),
    "offset": (MATRIX, lambda x: x.view(-1)[3:]),
    "transposed": (MATRIX, lambda x: x.T),
    "channels last": (MATRIX, lambda x: x.view(2, 3, 16, 16).permute(0, 3, 1, 2)),
    "long rows": (MATRIX, lambda x: x[::2, 1:200]),
    "leaf": (MATRIX, lambda x: x.requires_grad_()),
    "parameter": (MATRIX, nn.Parameter),
    "coo": (MATRIX.to_sparse(), lambda x: x),
    "csr": (MATRIX.to_sparse_csr(), lambda x: x.requires_grad_()),
}
VIEWS_THAT_NEED_KERNELS = {
    "short rows": (MATRIX, lambda x: x[1:, ::2]),
    "many axes": (MATRIX, lambda x: x.view(6, 2, 128)[::2, :, :100]),
    "expanded": (MATRIX, lambda x: x[0].expand(5, 256)),
    "parameter with gaps": (MATRIX, lambda x: nn.Parameter(x[:, ::2])),
    "conjugate": (COMPLEX, lambda x: x.conj()),
    "conjugate with gaps": (COMPLEX, lambda x: x.conj()[:, ::2].requires_grad_()),
    "negative": (COMPLEX, lambda x: x.conj().imag),
}


@pytest.mark.parametrize(
    ("base", "view"),
    [pytest.param(*each, id=name) for name, each in VIEWS.items()]
    + [pytest.param(*each, id=name, marks=needs_kernels) for name, each in VIEWS_THAT_NEED_KERNELS.items()],
)
def test_a_tensor_comes_back_as_it_was(echo, base, view):
    sent, expected = view(base.cuda()), view(base.clone())
    back = echo(sent)
    assert (type(back), back.device, back.requires_grad) == (type(sent), sent.device, sent.requires_grad)
    torch.testing.assert_close(back.detach().cpu(), expected.detach(), rtol=0, atol=0)


def test_sparse_indices_are_checked_without_harm_to_the_gpu(pair):
    def echo_row(columns):
        row = torch.sparse_csr_tensor([0, 2], columns, [1.0, 2.0], (1, 3), check_invariants=False)
        return pair[0].call(1, "echo", row.cuda())

    with pytest.raises(tc.SerializationError, match="col_indices"):
        echo_row([0, 3])
    assert echo_row([2, 0]).col_indices().tolist() == [2, 0]


@needs_kernels
def test_a_batch_is_stacked_on_the_gpu(pair):
    @pair[1].serve(batch=tc.Batch(max_size=3, max_wait=WAIT_LIMIT))
    def same(rows):
        assert rows.is_cuda and rows.shape == (3, COUNT)
        return rows

    for number, row in enumerate([pair[0].call_async(1, "same", filled(number)) for number in range(3)]):
        assert row.result().is_cuda and is_filled(row.result(), number)


def test_the_items_of_a_stream_stay_on_the_gpu(pair):
    pair[1].serve(lambda: map(filled, range(3)), name="items")
    items = pair[0].stream(1, "items")
    assert [item.is_cuda and is_filled(item, number) for number, item in enumerate(items)] == [True] * 3


def test_dense_strides_are_kept(echo):
    assert echo(MATRIX.cuda().T).stride() == (1, 256)


def test_every_dtype_travels_bit_for_bit(echo):
    dtypes = {d for d in vars(torch).values() if isinstance(d, torch.dtype) and "torch.q" not in str(d)}
    bits = torch.randint(0, 256, (3, 32), dtype=torch.uint8)
    for dtype, back in echo({dtype: bits.cuda().view(dtype) for dtype in dtypes}).items():
        assert (back.dtype, back.is_cuda) == (dtype, True)
        assert torch.equal(back.view(torch.uint8).cpu(), bits)


def test_tensors_mix_in_containers_keywords_and_objects(agent):
    sent = {"gpu": [filled(1)], "cpu": filled(2, "cpu"), "array": np.ones(2)}
    for back in agent.call(1, "echo", value=sent), agent.call(1, "echo", Box(sent)).contents:
        assert (back["gpu"][0].is_cuda, back["cpu"].is_cuda, type(back["array"])) == (True, False, np.ndarray)
        assert is_filled(back["gpu"][0], 1)
        assert is_filled(back["cpu"], 2)


@pytest.mark.parametrize("step", [1, pytest.param(2, marks=needs_kernels)])
def test_tied_tensors_travel_once(agent, path, step):
    tensor = MATRIX.cuda()
    before = agent.stats(1).sent.cuda_tensors[path]
    first, second = agent.call(1, "echo", [tensor[:, ::step], tensor[:, ::step]])
    assert first is second
    assert agent.stats(1).sent.cuda_tensors[path] == before + 1


def test_pytorch_gets_back_the_memory_of_what_was_sent(agent):
    gc.collect()
    before = torch.cuda.memory_allocated()
    for _ in range(20):
        agent.send(1, "echo", filled(1))
        agent.call_async(1, "echo", filled(1))
    eventually(lambda: torch.cuda.memory_allocated() <= before)


def test_a_message_that_is_encoded_once_keeps_the_values_of_that_moment(agent):
    with side_stream():
        other, tensor = filled(5), late(4)
        message = agent.encode({"weights": tensor})
        tensor.copy_(other).untyped_storage().resize_(0)
    for future in [agent.call_async(1, "echo", message) for _ in range(3)]:
        assert is_filled(future.result()["weights"], 4)


@pytest.mark.parametrize("make", [lambda: filled(0), lambda: filled(0, "cpu"), lambda: np.zeros(COUNT, "f4")])
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_into_takes_either_kind_of_result(agent, make, device):
    target = make()
    caller = agent.with_options(into=target)
    assert caller.call(1, "echo", filled(1, device)) is target
    assert is_filled(target, 1)
    assert is_filled(caller.call_async(1, "echo", filled(2, device)).result(), 2)


def test_save_writes_cuda_tensors_as_cpu_tensors(tmp_path):
    tensor = MATRIX.cuda()
    with side_stream():
        tc.save([nn.Parameter(tensor), tensor.T, tensor[3:, 5], late(5)], tmp_path / "file.pt")
    for load in tc.load, torch.load:
        parameter, transposed, column, last = load(tmp_path / "file.pt")
        assert (type(parameter), transposed.stride()) == (nn.Parameter, (1, 256))
        assert column.data_ptr() == parameter[3:, 5].data_ptr() == transposed[5, 3:].data_ptr()
        assert torch.equal(parameter, MATRIX)
        assert torch.equal(transposed, MATRIX.T)
        assert is_filled(last, 5)


# Streams


def test_sending_comes_after_the_current_stream(echo):
    with side_stream():
        assert is_filled(echo(late(1)), 1)


def test_the_source_may_be_overwritten_once_the_call_has_started(agent):
    other = filled(2)
    with side_stream():
        tensor = late(1)
        future = agent.call_async(1, "echo", tensor)
        tensor.copy_(other)
    assert is_filled(future.result(), 1)


@pytest.mark.parametrize("count", [COUNT, 5 << 20], ids=["small", "larger than the window"])
def test_a_result_holds_what_it_held_when_the_handler_let_go_of_its_lock(pair, count):
    ones, twos = (torch.full((count,), value).cuda() for value in (1.0, 2.0))
    weights, lock, returning = ones.clone(), threading.Lock(), threading.Event()

    def read():
        with lock:
            returning.set()
            return weights

    pair[1].serve(read)
    future = pair[0].call_async(1, "read")
    assert returning.wait(WAIT_LIMIT)
    with lock:
        weights.copy_(twos)
    assert future.result().cpu().unique().tolist() == [1]


def test_a_pickled_result_is_copied_before_python_code_can_change_it():
    weights = filled(1)

    class Writer:
        def __reduce__(self):
            weights.data.copy_(filled(2))
            return int, ()

    with group(allow_pickle=True) as (caller, server):
        server.serve(lambda: Box([Writer(), weights]), name="get")
        (_, arrived), *_ = vars(caller.call(1, "get")).values()
        assert is_filled(arrived, 1)
        assert is_filled(weights, 2)


def test_a_call_that_is_interrupted_in_the_backlog_goes_on_with_its_values():
    gate, seen = threading.Event(), queue.Queue()
    tensor, twos = (torch.full((5 << 20,), value).cuda() for value in (1.0, 2.0))

    def interrupt():
        eventually(lambda: caller.stats(1).backlog_calls)
        _thread.interrupt_main()

    with group(credit_bytes=8 << 10) as (caller, callee):
        callee.serve(lambda value: seen.put(value) or gate.wait(WAIT_LIMIT), name="keep")
        blocker = caller.call_async(1, "keep", bytes(16 << 10))
        seen.get(timeout=WAIT_LIMIT)
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            caller.call(1, "keep", tensor)
        tensor.copy_(twos)
        gate.set()
        assert blocker.result()
        assert seen.get(timeout=WAIT_LIMIT).cpu().unique().tolist() == [1]


def test_a_call_does_not_wait_for_its_stream_and_others_overtake_it(agent, echo):
    libc, driver = ctypes.CDLL(None), ctypes.CDLL("libcuda.so.1")
    gate = (ctypes.c_int64 * 8)()
    libc.sem_init(gate, 0, 0)
    stream, tensor = torch.cuda.Stream(), filled(1)
    with torch.cuda.stream(stream):
        echo(tensor)  # The driver may wait for every stream while it sets memory up.
        rescue = threading.Timer(WAIT_LIMIT, libc.sem_post, [gate])
        assert driver.cuLaunchHostFunc(ctypes.c_void_p(stream.cuda_stream), libc.sem_wait, gate) == 0
        rescue.start()
        try:
            future = agent.call_async(1, "echo", tensor)
            assert echo("overtakes") == "overtakes"
            assert not future.done()
            assert not stream.query()
        finally:
            rescue.cancel()
            libc.sem_post(gate)
            stream.synchronize()
        assert is_filled(future.result(), 1)


def test_a_result_stays_intact_for_work_that_is_queued_when_it_is_dropped(agent, echo):
    others, copy = [filled(value) for value in range(2, 10)], filled(0)
    future = agent.call_async(1, "echo", filled(1))
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        result = future.result()
        hold_back()
        copy.copy_(result)
    del future, result
    kept = [echo(each) for each in others]
    stream.synchronize()
    assert is_filled(copy, 1)
    assert is_filled(kept[-1], 9)


def test_a_handler_replies_and_calls_after_its_own_stream(peer):
    prepare = "one, x = torch.ones(3).cuda(), torch.zeros(3).cuda(); hold_back(); x.copy_(one)"
    with peer.agent() as agent:
        agent.serve(lambda x: x.tolist(), name="read")
        assert agent.call(1, "run", f"{prepare}; result = x").tolist() == [1, 1, 1]
        nested = f"with torch.cuda.stream(torch.cuda.Stream()): {prepare}; result = agent.call(0, 'read', x)"
        assert agent.call(1, "run", nested) == [1, 1, 1]


def test_a_continuation_runs_on_the_stream_that_chained_it(pair):
    stream = torch.cuda.Stream()
    future = pair[0].call_async(1, "echo", filled(1))
    with torch.cuda.stream(stream):
        chained = future.then(lambda _: torch.cuda.current_stream())
    assert chained.result() == stream
    assert future.then(lambda _: torch.cuda.current_stream()).result() == torch.cuda.default_stream()


@pytest.mark.parametrize("chain_on_side_stream", [False, True])
def test_a_result_is_ready_on_the_stream_of_everyone_who_takes_it(pair, chain_on_side_stream):
    with torch.cuda.stream(torch.cuda.Stream() if chain_on_side_stream else None):
        future = pair[0].call_async(1, "echo", filled(1)).then(lambda _: late(2))

    async def wait():
        return await future

    def check(take):
        with side_stream():
            return is_filled(take(), 2)

    assert together(lambda: check(future.result), lambda: check(lambda: asyncio.run(wait()))) == [True, True]


def test_into_writes_after_the_work_that_was_queued_before_the_call(pair):
    target, before = filled(1), filled(0)
    pair[1].serve(lambda: filled(2), name="fetch")
    with side_stream():
        hold_back()
        before.copy_(target)
        pair[0].with_options(into=target).call_async(1, "fetch").result()
        assert is_filled(before, 1)
        assert is_filled(target, 2)


def test_a_coroutine_takes_over_from_the_stream_on_which_its_call_arrived(pair):
    caller, callee = pair

    async def check(tensor):
        return is_filled(tensor, 2)

    async def main():
        callee.serve(lambda _: check(late(2)), name="check", loop=asyncio.get_running_loop())
        return await caller.call_async(1, "check", filled(1))

    with side_stream():
        assert asyncio.run(main())


def test_memory_outlasts_the_work_of_a_stream_that_took_it_over(pair):
    caller, callee = pair
    copies = [filled(0) for _ in range(4)]
    sources = [filled(value) for value in range(1, 5)]

    async def store(tensor, index):
        hold_back()
        copies[index].copy_(tensor)

    def call_each():
        for index, source in enumerate(sources):
            caller.call(1, "store", source, index)

    async def main():
        callee.serve(store, loop=asyncio.get_running_loop())
        await asyncio.to_thread(call_each)

    with side_stream():
        asyncio.run(main())
        assert [is_filled(copy, value) for value, copy in enumerate(copies, start=1)] == [True] * 4


class Producer:
    """Like CuPy and JAX, it has a stream of its own, and orders that before the consumer's."""

    def __init__(self, value):
        self.stream = torch.cuda.Stream()
        with torch.cuda.stream(self.stream):
            self.tensor = late(value)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()

    def __dlpack__(self, *, stream=None, max_version=None):
        with torch.cuda.stream(self.stream):
            return self.tensor.__dlpack__(stream=stream, max_version=max_version)


@pytest.mark.parametrize("on_side_stream", [False, True])
def test_another_library_is_told_which_stream_reads_its_tensor(pair, on_side_stream):
    with torch.cuda.stream(torch.cuda.Stream() if on_side_stream else None):
        back = pair[0].call(1, "echo", Producer(3))
        assert back.is_cuda
        assert is_filled(back, 3)


def test_a_producer_that_takes_no_stream_can_send_on_the_default_one(pair):
    class LikeTensorFlow(Producer):
        def __dlpack__(self, *, stream=None, max_version=None):
            if stream is not None:
                raise RuntimeError("tf.Tensor does not support DLPack export with a non-None stream")
            return super().__dlpack__(stream=1, max_version=max_version)

    assert is_filled(pair[0].call(1, "echo", LikeTensorFlow(3)), 3)


@pytest.mark.skipif(not ON_STAND_IN, reason="only the stand-in driver counts waits")
def test_the_host_never_waits_for_a_gpu(echo):
    count = ctypes.CDLL("libcuda.so.1").stand_in_cuda_count
    count.restype = ctypes.c_uint64
    tensor = echo(filled(1))
    before = count(b"device_syncs"), count(b"stream_syncs")
    for _ in range(20):
        tensor = echo(tensor)
    assert (count(b"device_syncs"), count(b"stream_syncs")) == before
    assert is_filled(tensor, 1)


@needs_two_gpus
def test_a_tensor_on_another_gpu_than_the_current_one_stays_there(echo):
    with side_stream(1), torch.cuda.device(0):
        back = echo(late(1, "cuda:1"))
        assert (back.device.index, torch.cuda.current_device()) == (1, 0)
        assert is_filled(back, 1)

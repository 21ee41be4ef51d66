"""CUDA tensors, on a GPU or on the stand-in driver. That runs no kernels, so most tests only copy."""

import _thread
import asyncio
import ctypes
import functools
import gc
import queue
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from cuda_support import ON_STAND_IN, Box, hold_back, remote
from cuda_tensors import COUNT, filled, idle_gpus, is_filled, late, needs_kernels, needs_two_gpus, side_stream  # noqa: F401
from support import PATIENCE, eventually, group, meeting, program, together
from torch import nn

import tensorcall as tc
from tensorcall import training

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MATRIX = torch.arange(6.0 * 256).reshape(6, 256)
COMPLEX = torch.complex(MATRIX, -MATRIX)
# Without DLPack's table, as in older releases of PyTorch. This process has it, if its release does.
OLDER_TORCH = "import torch; torch.Tensor.__dlpack_c_exchange_api__ = None"
NO_TORCH = "sys.modules['torch'] = None"


def paths(direction):
    return {path: count for path, count in direction.cuda_tensors.items() if count}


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
        tc.save([nn.Parameter(tensor), tensor.T, tensor.T, late(5)], tmp_path / "file.pt")
    for load in tc.load, torch.load:
        parameter, transposed, tied, last = load(tmp_path / "file.pt")
        assert (type(parameter), transposed.stride(), tied is transposed) == (nn.Parameter, (1, 256), True)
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
    assert returning.wait(PATIENCE)
    with lock:
        weights.copy_(twos)
    assert future.result().cpu().unique().tolist() == [1]


def test_a_call_that_is_interrupted_in_the_backlog_goes_on_with_its_values():
    gate, seen = threading.Event(), queue.Queue()
    tensor, twos = (torch.full((5 << 20,), value).cuda() for value in (1.0, 2.0))

    def interrupt():
        eventually(lambda: caller.stats(1).backlog_calls)
        _thread.interrupt_main()

    with group(credit_bytes=8 << 10) as (caller, callee):
        callee.serve(lambda _: seen.put(None) or gate.wait(PATIENCE), name="block")
        callee.serve(seen.put, name="keep")
        blocker = caller.call_async(1, "block", bytes(16 << 10))
        seen.get(timeout=PATIENCE)
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            caller.call(1, "keep", tensor)
        tensor.copy_(twos)
        gate.set()
        assert blocker.result()
        assert seen.get(timeout=PATIENCE).cpu().unique().tolist() == [1]


def test_a_call_does_not_wait_for_its_stream_and_others_overtake_it(agent, echo):
    libc, driver = ctypes.CDLL(None), ctypes.CDLL("libcuda.so.1")
    gate = (ctypes.c_int64 * 8)()
    libc.sem_init(gate, 0, 0)
    stream, tensor = torch.cuda.Stream(), filled(1)
    with torch.cuda.stream(stream):
        echo(tensor)  # The driver may wait for every stream while it sets memory up.
        rescue = threading.Timer(PATIENCE, libc.sem_post, [gate])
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


# Giving and sharing


def test_shared_weights_follow_the_trainer(peer):
    with peer.agent() as agent:
        flat = agent.allocate(2 * COUNT, torch.float32, "cuda")
        weight, bias = nn.Parameter(flat[:COUNT]), flat[COUNT:]
        agent.call(1, "keep", {"weight": tc.share(weight), "bias": tc.share(bias)})
        for step in 1, 2:
            weight.data.copy_(filled(step))
            bias.copy_(filled(-step))
            torch.cuda.synchronize()
            seen = peer.run("result = [(type(x).__name__, x.is_cuda, x.tolist()) for x in kept.values()]")
            assert seen == [("Parameter", True, [step] * COUNT), ("Tensor", True, [-step] * COUNT)]
        assert paths(agent.stats(1).sent) == {"shared": 2}


def test_a_gift_is_handed_over_after_the_current_stream(peer):
    with peer.agent() as agent, side_stream():
        tensor = agent.allocate(COUNT, torch.float32, "cuda:0").copy_(late(7))
        assert agent.call(1, "read", tc.give(tensor)) == ("cuda:0", [7] * COUNT)
        assert (tensor.numel(), tensor.is_cuda) == (0, True)
        assert paths(agent.stats(1).sent) == {"given": 1}


def test_a_result_can_be_a_gift(peer):
    source = "result = tc.give(agent.allocate(len(x), x.dtype, 0).copy_(x))"
    with peer.agent() as agent:
        gift = agent.call(1, "run", source, x=filled(1, "cpu"))
        assert is_filled(gift, 1)
        assert is_filled(gift.copy_(filled(2)), 2)
        assert paths(agent.stats(1).received) == {"given": 1}


def test_what_cannot_be_handed_over_is_copied(peer):
    with peer.agent() as agent:
        viewed, encoded = (agent.allocate(COUNT, torch.float32, "cuda").copy_(filled(1)) for _ in range(2))
        view, message = viewed[:], agent.encode(tc.give(encoded))
        for argument in tc.give(viewed), message, message, tc.give(filled(1)), tc.share(filled(1)):
            agent.call(1, "keep", argument)
            assert peer.run("result = kept.tolist(); kept.copy_(torch.zeros(len(kept)))") == [1] * COUNT
        assert is_filled(view, 1)
        assert paths(agent.stats(1).sent) == {"ipc": 5}


def test_running_out_of_memory_fails_only_that_allocation(pair):
    with pytest.raises(tc.DeviceError, match="memory"):
        pair[0].allocate(2 * torch.cuda.mem_get_info()[1], torch.uint8, "cuda")
    with pytest.raises(tc.DeviceError, match="cuda:99"):
        pair[0].allocate(1, torch.uint8, "cuda:99")
    assert pair[0].allocate((0, 2), torch.bfloat16, "cuda").is_cuda
    assert is_filled(pair[0].call(1, "echo", filled(1)), 1)


@needs_kernels
def test_the_example_keeps_weights_in_sync():
    example = Path(__file__).parents[2] / "examples" / "weight_sync.py"
    if not example.exists():
        pytest.skip("the examples are not here")
    options = meeting()
    with program(example.read_text(), options, 0, 2) as trainer, program(example.read_text(), options, 1, 2):
        out, errors = trainer.communicate(timeout=PATIENCE)
        assert out.count("in sync: True") == 3, errors


# Where tensors arrive


@needs_two_gpus
def test_a_tensor_on_another_gpu_than_the_current_one_stays_there(echo):
    with side_stream(1), torch.cuda.device(0):
        back = echo(late(1, "cuda:1"))
        assert (back.device.index, torch.cuda.current_device()) == (1, 0)
        assert is_filled(back, 1)


@needs_two_gpus
@pytest.mark.parametrize("gpus", [{0: 1}, {"cuda:0": torch.device("cuda", 1)}], ids=["indices", "devices"])
def test_a_device_map_holds_both_ways(peer, gpus):
    with peer.agent(device_maps={"there": gpus}) as agent:
        assert agent.call(1, "read", filled(1)) == ("cuda:1", [1] * COUNT)
        assert agent.call(1, "echo", filled(1)).device.index == 0


@needs_two_gpus
@pytest.mark.parametrize(
    ("local_world_size", "in_use", "expected"),
    [(2, [], 1), (2, [1], 1), (2, [0, 1], 1), (2, [0], 0), (1, [], 0)],
    ids=["none yet", "its own", "a stray context too", "another", "the only rank"],
)
def test_under_torchrun_a_tensor_arrives_on_the_ranks_own_gpu(local_world_size, in_use, expected):
    prelude = (
        f"os.environ.update(LOCAL_RANK='1', LOCAL_WORLD_SIZE='{local_world_size}')\n"
        "visible = os.getenv('CUDA_VISIBLE_DEVICES', '0,1').split(',')\n"
        "os.environ['CUDA_VISIBLE_DEVICES'] = ','.join(visible[:2])\n"
        f"import torch; kept = [torch.empty(1, device=index) for index in {in_use}]"
    )
    with remote(prelude) as peer, peer.agent() as agent:
        assert agent.call(1, "read", filled(1)) == (f"cuda:{expected}", [1] * COUNT)
        contexts = peer.run("result = [i for i in (0, 1) if torch._C._cuda_hasPrimaryContext(i)]")
        assert contexts == (in_use or [expected])


@needs_two_gpus
def test_a_copy_to_the_receivers_gpu_is_ready_for_a_second_stream(peer):
    with peer.agent(receive_cuda_on=1) as agent:
        future = agent.call_async(1, "echo", filled(1))
        future.wait()
        with side_stream(1):
            hold_back()
            assert future.result().device.index == 1
        assert is_filled(future.result(), 1)


@pytest.mark.parametrize(
    ("options", "kind", "device"),
    [
        ({"receive_cuda_on": "cpu"}, torch.Tensor, "cpu"),
        ({"receive_cuda_on": torch.device("cuda:0")}, torch.Tensor, "cuda:0"),
        ({"tensors": "numpy"}, np.ndarray, "cpu"),
        ({"tensors": "numpy", "receive_cuda_on": "cuda"}, torch.Tensor, "cuda:0"),
    ],
    ids=str,
)
def test_the_receiver_chooses_the_device(peer, options, kind, device):
    with peer.agent(**options) as agent:
        back = agent.call(1, "echo", filled(1))
        assert (type(back), str(getattr(back, "device", "cpu"))) == (kind, device)
        assert is_filled(back, 1)


def test_a_missing_gpu_fails_only_that_call(peer):
    with peer.agent({"receive_cuda_on": 99}) as agent:
        with pytest.raises(tc.DeviceError, match="cuda:99"):
            agent.call(1, "echo", filled(1))
        assert is_filled(agent.call(1, "echo", filled(1, "cpu")), 1)


@pytest.mark.parametrize(
    "prelude",
    [f"{NO_TORCH}; os.environ['CUDA_VISIBLE_DEVICES'] = ''", NO_TORCH],
    ids=["no GPU", "no PyTorch"],
)
def test_a_receiver_that_cannot_take_cuda_tensors_names_the_remedy(prelude):
    with remote(prelude) as peer:
        with peer.agent() as agent, pytest.raises(tc.DeviceError, match="receive_cuda_on"):
            agent.call(1, "echo", filled(1))
        with peer.agent({"receive_cuda_on": "cpu"}) as agent:
            assert is_filled(agent.call(1, "echo", filled(1)), 1)


def test_a_pytorch_without_cuda_names_the_remedy():
    with remote("import torch; torch.version.cuda = None") as peer, peer.agent() as agent:
        agent.serve(lambda: filled(1), name="fetch")
        with pytest.raises(tc.DeviceError, match=r'has no CUDA.*receive_cuda_on="cpu"'):
            agent.call(1, "echo", filled(1))
        with pytest.raises(tc.RemoteError, match=r"DeviceError.*has no CUDA"):
            agent.call(1, "run", "agent.call(0, 'fetch')")


def test_cuda_starts_with_the_first_tensor_on_its_gpu_alone_and_results_outlive_their_sender():
    not_initialized, last = 3, torch.cuda.device_count() - 1
    driver = (
        "import ctypes; result = ctypes.CDLL('libcuda.so.1').cuDeviceGetCount(ctypes.pointer(ctypes.c_int()))"
    )
    contexts = "result = [i for i in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(i)]"
    with remote("import torch") as peer:
        with peer.agent({"receive_cuda_on": "cpu"}) as agent:
            assert is_filled(agent.call(1, "echo", filled(1)), 1)
            peer.run("agent.call_async(1, 'echo', tc.give(agent.allocate(9, torch.int8))).then(len).result()")
            assert peer.run(driver) == not_initialized
        with peer.agent() as agent:
            results = [agent.call(1, "echo", filled(value, last)) for value in (1, 2)]
            assert peer.run("result = torch.cuda.is_initialized()")
            assert peer.run(contexts) == [last]
            peer.process.kill()
            peer.process.wait()
    assert is_filled(results[0], 1)
    assert is_filled(results[1], 2)


@needs_kernels
def test_an_average_of_calls_stays_on_the_gpu():
    with group() as (server, client):
        client.serve(
            lambda value: ({"w": late(value).half(), "n": torch.tensor(value).cuda()}, value), name="train"
        )
        average = training.Average()
        with side_stream():
            assert average.add_results(server.call_async(1, "train", value) for value in (1, 3)) == {}
        result = average.result()
        assert "host" not in paths(server.stats(1).received)
    assert (result["w"].is_cuda, result["w"].dtype, result["n"].item()) == (True, torch.float16, 3)
    assert is_filled(result["w"], 2.5)


def test_a_table_and_a_model_sync_take_cuda_tensors():
    with group(1) as (agent,):
        table = training.EmbeddingTable(agent, "items", 4, COUNT, lr=1, init_std=0)
        ids = torch.tensor(2).cuda()
        table.push(ids, late(-3))
        sync = training.ModelSync(agent)
        sync.publish([table.pull(ids)])
        destination = filled(0)
        sync.pull(into=[destination])
        assert table.pull(ids).is_cuda
    assert is_filled(destination, 3)

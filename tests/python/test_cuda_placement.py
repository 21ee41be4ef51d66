"""CUDA tensors that are given or shared, and the device on which tensors arrive."""

from pathlib import Path

import numpy as np
import pytest
import torch
from cuda_support import hold_back, remote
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
from support import WAIT_LIMIT, group, meeting, program
from torch import nn

import tensorcall as tc
from tensorcall import training

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

NO_TORCH = "sys.modules['torch'] = None"


@pytest.fixture(scope="module")
def peer():
    with remote(OLDER_TORCH) as process:
        yield process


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
        out, errors = trainer.communicate(timeout=WAIT_LIMIT)
        assert out.count("in sync: True") == 3, errors


# Where tensors arrive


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

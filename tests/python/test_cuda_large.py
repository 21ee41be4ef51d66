"""A model that fills 40% of a GPU on each side, on stand-in GPUs that are small enough for that."""

import contextlib
import os
import signal

import pytest
from cuda_support import ON_STAND_IN, remote
from cuda_tensors import needs_two_gpus
from support import meeting

import tensorcall as tc

pytestmark = [
    needs_two_gpus,
    pytest.mark.skipif(not ON_STAND_IN, reason="it needs the stand-in's small GPUs"),
]

MIB = 1 << 20
GPU, TENSOR, TENSORS = 320 * MIB, 16 * MIB, 8

MODEL = f"""
import torch

def fill(value):
    for index, tensor in enumerate(model.values()):
        tensor.copy_(torch.full([{TENSOR}], value + index, dtype=torch.uint8))

def values(model):
    return {{int(each) - i for i, tensor in enumerate(model.values()) for each in tensor.cpu().aminmax()}}

model = None
torch.cuda.empty_cache()
model = {{f"w{{i}}": torch.empty({TENSOR}, dtype=torch.uint8, device=gpu) for i in range({TENSORS})}}
"""

SERVE = """
agent.serve(lambda: model, name="plain")
agent.serve(lambda wanted=True: model if wanted else None, name="serial", serial=True)
"""


@contextlib.contextmanager
def machine(name, **variables):
    """Two processes with GPUs of their own."""
    variables |= {"STAND_IN_CUDA_MACHINE": name, "STAND_IN_CUDA_MEMORY": str(GPU)}
    prelude = f"os.environ.update({variables})"
    with remote(prelude) as trainer, remote(prelude) as server:
        yield trainer, server


@contextlib.contextmanager
def joined(trainer, server, gpu, path):
    """The trainer is rank 0, with a model of ones. The server's is of zeros, on `gpu`."""
    options = {**meeting(), "world_size": 2, **({"transports": "tcp"} if path == "host" else {})}
    for future in [trainer.join(rank=0, **options), server.join(rank=1, receive_cuda_on=gpu, **options)]:
        future.result()
    trainer.run(MODEL + SERVE + "fill(1)", gpu=0)
    server.run(MODEL + "fill(0)", gpu=gpu)
    try:
        yield
    finally:
        for process in trainer, server:
            if process.process.poll() is None:
                process.run("agent.close()")


@pytest.fixture(scope="module")
def processes():
    with machine("quick") as both:
        yield both


@pytest.mark.parametrize("path", ["ipc", "host"])
@pytest.mark.parametrize("gpu", [0, 1], ids=["one GPU", "two GPUs"])
def test_it_can_be_pulled_into_the_other(processes, gpu, path):
    trainer, server = processes
    with joined(trainer, server, gpu, path):
        calls = "call(0, 'serial')", "call(0, 'plain')", "call_async(0, 'serial').result()"
        for value, call in enumerate(calls, start=1):
            trainer.run(f"fill({value})")
            assert server.run(f"result = values(agent.with_options(into=model).{call})") == {value}
            assert trainer.run("result = agent.stats().cuda_pool_bytes") <= 2 * 16 * MIB
        assert server.run("result = agent.stats(0).received.cuda_tensors")[path] == len(calls) * TENSORS


@pytest.mark.parametrize("path", ["ipc", "host"])
def test_a_result_that_waits_on_the_host_lands_in_what_pytorch_has_cached(processes, path):
    trainer, server = processes
    with joined(trainer, server, 0, path):
        with pytest.raises(tc.RemoteError, match=r"DeviceError.*out of memory"):
            server.run("agent.call(0, 'serial')")
        found = server.run("model = None; model = agent.call(0, 'serial'); result = values(model)")
        assert (found, server.run("result = model['w0'].is_cuda")) == ({1}, True)


@pytest.mark.parametrize("path", ["ipc", "host"])
def test_nothing_is_written_if_the_sender_stalls_or_dies_half_way(path):
    # Each piece takes long, and the trainer stops itself as soon as it has queued more than a window.
    stop_half_way = """
import ctypes, os, signal, threading
count = ctypes.CDLL("libcuda.so.1").stand_in_cuda_count
count.restype = ctypes.c_uint64

def stop(before):
    while count(b"copied_bytes") + count(b"host_bytes") < before + (20 << 20):
        pass
    os.kill(os.getpid(), signal.SIGSTOP)

threading.Thread(target=stop, args=[count(b"copied_bytes") + count(b"host_bytes")]).start()
"""
    with (
        machine("slow", STAND_IN_CUDA_DELAY_US="40000") as (trainer, server),
        joined(trainer, server, 0, path),
    ):
        for end in "cancel", "kill":
            trainer.run(stop_half_way)
            server.run("future = agent.with_options(into=model).call_async(0, 'serial')")
            os.waitpid(trainer.process.pid, os.WUNTRACED)
            if end == "cancel":
                assert server.run("result = future.cancel()")
                os.kill(trainer.process.pid, signal.SIGCONT)
                server.run("agent.call(0, 'serial', False)")
            else:
                trainer.process.kill()
                trainer.process.wait()
                assert server.run("result = type(future.exception()).__name__") == "PeerLostError"
            assert server.run("result = values(model)") == {0}

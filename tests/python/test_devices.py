"""What has to do with devices, and needs no GPU."""

import ctypes

import numpy as np
import pytest
from support import group, output_of, program

import tensorcall as tc


def agent_with(**options):
    return tc.ProcessGroupAgent(rank=0, world_size=2, **options)


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:-1", "mps", -1, 1.0, True, 70000, [0]], ids=repr)
def test_receive_cuda_on_must_be_a_device(device):
    with pytest.raises(tc.UsageError, match=r"receive_cuda_on is .*, but must be 'cpu', or a GPU"):
        agent_with(receive_cuda_on=device)


@pytest.mark.parametrize(
    ("maps", "words"),
    [
        ({0: 1}, "by each peer's name"),
        ({1: {0: 1}}, "by each peer's name"),
        ([("worker1", {0: 1})], "by each peer's name"),
        ({"worker1": {0: "cpu"}}, "receive_cuda_on='cpu'"),
        ({"worker1": {"cuda": 1}}, "only GPUs with an index"),
        ({"worker1": {0: -1}}, "has -1"),
        ({"worker1": {0: 0, "cuda:0": 1}}, "maps cuda:0 to two GPUs"),
        ({"worker1": {0: 1, 1: 1}}, "device_maps"),
    ],
    ids=str,
)
def test_a_bad_device_map_is_refused(maps, words):
    with pytest.raises(tc.UsageError, match=words):
        agent_with(device_maps=maps)


def test_settings_for_gpus_load_neither_pytorch_nor_the_driver():
    source = """
        import sys, numpy, tensorcall as tc
        for device in "cuda", "cuda:1", numpy.int64(1), "cpu":
            with tc.ProcessGroupAgent(name="a", receive_cuda_on=device, device_maps={"a": {0: 1}}) as agent:
                agent.serve(len)
                assert agent.call_async(0, "len", tc.share(agent.allocate(3, "f4"))).then(str).result() == "3"
        print("torch" in sys.modules, "libcuda" in open("/proc/self/maps").read())
    """
    with program(source) as process:
        assert output_of(process) == "False False\n"


class Elsewhere:
    """A DLPack producer that claims another type of device."""

    def __init__(self, device_type):
        self.device_type = device_type

    def __dlpack__(self, stream=None):
        capsule = np.ones(3).__dlpack__()
        open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = open_capsule(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.c_int32.from_address(tensor + ctypes.sizeof(ctypes.c_void_p)).value = self.device_type
        return capsule


@pytest.mark.parametrize("device_type", [8, 10, 13], ids=["Metal", "ROCm", "managed"])
def test_other_devices_are_refused(pair, device_type):
    with pytest.raises(tc.SerializationError, match=f"device type {device_type}.*copy it"):
        pair[0].call(1, "echo", Elsewhere(device_type))


def test_stats_without_cuda_tensors_equal_those_that_leave_them_out():
    with group() as (caller, _):
        caller.call(1, "echo", np.ones(3))
        sent = caller.stats(1).sent
    assert sent.cuda_tensors == {"ipc": 0, "given": 0, "shared": 0, "same_process": 0, "host": 0}
    assert sent == tc.PeerStats.Direction(wire_bytes=sent.wire_bytes, messages=sent.messages)

"""<tensorcall/torch.h>, in a program that links real libtorch."""

import subprocess

import numpy as np
import pytest
import torch
from commands import BUILD
from support import WAIT_LIMIT, environment, joined, meeting

import tensorcall as tc

DTYPES = """
bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64 complex64 complex128
float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz
"""


@pytest.fixture(scope="module")
def agent():
    options = meeting()
    with subprocess.Popen([BUILD / "tests/bin/libtorch_peer"], env=environment(options, 1, 2)) as peer:
        try:
            with joined(options, rank=0, world_size=2) as agent:
                agent.serve(lambda value: value, name="echo")
                yield agent
                agent.shutdown(WAIT_LIMIT)
            assert peer.wait(WAIT_LIMIT) == 0
        finally:
            peer.kill()


@pytest.mark.parametrize("name", DTYPES.split())
def test_every_dtype_comes_back_bit_for_bit(agent, name):
    sent = torch.arange(6).reshape(2, 3).to(getattr(torch, name))
    got = agent.call(1, "echo", sent)
    assert got.dtype == sent.dtype and torch.equal(got.view(torch.uint8), sent.view(torch.uint8))


def test_shapes_flags_and_arrays_arrive_as_tensors(agent):
    for sent in torch.tensor(2.5), torch.empty(0, 3), torch.ones(2, requires_grad=True):
        got = agent.call(1, "echo", sent)
        assert torch.equal(got, sent) and got.requires_grad == sent.requires_grad
    assert torch.equal(agent.call(1, "echo", np.arange(4)[::-1]), torch.tensor([3, 2, 1, 0]))


def test_views_hold_their_elements(agent):
    matrix = torch.randn(3, 4, dtype=torch.complex64)
    views = agent.call(1, "views", matrix)
    assert views.pop("none") is None
    expected = {"transposed": matrix.t(), "column": matrix[:, 1], "conjugate": matrix.conj().resolve_conj()}
    torch.testing.assert_close(views, expected, rtol=0, atol=0)


def test_a_message_holds_what_the_tensor_held_at_the_call(agent):
    sent = torch.randn(1 << 22)
    assert torch.equal(agent.call(1, "change_after_call", sent), sent)


def test_a_batch_is_one_tensor(agent):
    futures = [agent.call_async(1, "act", torch.full((3,), float(i))) for i in range(4)]
    assert [future.result().item() for future in futures] == [0, 3, 12, 27]


def test_what_cannot_be_converted_is_named(agent):
    with pytest.raises(tc.RemoteError, match="only a dense at::Tensor"):
        agent.call(1, "sparse", torch.ones(2))
    with pytest.raises(tc.WrongArgumentsError, match="expected a tensor"):
        agent.call(1, "echo", "text")

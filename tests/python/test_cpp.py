"""Python and C++ in one group."""

import contextlib
import os
import subprocess
import sys
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from support import WAIT_LIMIT, environment, meeting, output_of, program
from test_plain_data import VALUES

import tensorcall as tc

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("BUILD_DIR", ROOT / "build"))


@dataclass
class Config:
    weights: object


@contextlib.contextmanager
def cpp_peer(options):
    with subprocess.Popen([BUILD / "tests/bin/cpp_peer"], env=environment(options, 1, 2)) as process:
        try:
            yield
            assert process.wait(WAIT_LIMIT) == 0
        finally:
            process.kill()


@pytest.fixture(scope="module")
def agent():
    options = meeting()
    agent = tc.ProcessGroupAgent(rank=0, world_size=2, allow=[Config], **options)
    agent.serve(lambda value: value, name="echo")
    agent.serve(lambda x, k: x * k, name="scale")
    agent.serve(lambda: {}["key"], name="fail")
    with cpp_peer(options), agent:
        yield agent


def test_values_survive_being_relayed_by_cpp(agent):
    state = OrderedDict(weight=torch.ones(2))
    state._metadata = {"": {"version": 1}}
    more = [
        state,
        torch.nn.Parameter(torch.ones(2)),
        torch.ones(2, dtype=torch.bfloat16, requires_grad=True),
        torch.eye(2).to_sparse(),
        torch.tensor([1 + 2j]).conj(),
        torch.Size([1, 2]),
        {"array": np.eye(2)},
        np.float32(2),
    ]
    for value in VALUES + more:
        assert repr(agent.call(1, "echo", value)) == repr(value)
        assert repr(agent.call(1, "relay", "echo", value)) == repr(value)
    assert agent.call(1, "echo", state)._metadata == state._metadata
    assert agent.call(1, "echo", Config(torch.ones(1))).weights.tolist() == [1]


def test_typed_handlers_read_what_python_sends(agent):
    assert agent.call(1, "add", 2, 3) == 5
    assert agent.call(1, "rank_of_shape", torch.Size([4, 5])) == 2
    assert agent.call(1, "sum", torch.arange(6.0)[::2]) == 6
    assert agent.call(1, "sum", np.arange(4, dtype=">f4")) == 6
    assert type(agent.call(1, "echo_tensor", np.ones(1))) is np.ndarray
    layout, size, values, indices, _ = agent.call(1, "sparse_parts", torch.tensor([0, 7]).to_sparse())
    assert (layout, size, values.tolist(), indices.tolist()) == ("sparse_coo", (2,), [7], [[1]])


def test_cpp_sees_the_elements_of_a_conjugate_view(agent):
    view = torch.tensor([1 + 2j, 3 - 4j]).conj()
    assert agent.call(1, "first_complex", view) == 1 - 2j
    assert agent.call(1, "echo_tensor", view).tolist() == view.tolist()


def test_cpp_calls_a_python_handler_with_a_tensor_of_its_own(agent):
    assert agent.call(1, "call_scale") == 6


def test_a_cpp_tensor_is_a_torch_tensor_only_where_torch_is_imported(agent):
    assert type(agent.call(1, "make")["ones"]) is torch.Tensor
    options = meeting()
    source = """
        import sys, tensorcall as tc
        with tc.ProcessGroupAgent() as agent:
            print(agent.call(1, "make"), "torch" in sys.modules)
    """
    with cpp_peer(options), program(source, options, 0, 2) as process:
        assert output_of(process) == "{'ones': array([1., 1.], dtype=float32)} False\n"


def test_errors_cross_in_both_directions(agent):
    with pytest.raises(tc.RemoteError) as caught:
        agent.call(1, "throw")
    assert (caught.value.type_name, caught.value.text) == ("std::out_of_range", "too far")
    type_name, text, traceback = agent.call(1, "catch")
    assert (type_name, text) == ("KeyError", "'key'")
    assert "test_cpp.py" in traceback


def test_cpp_refuses_what_only_python_can_take(agent):
    with pytest.raises(tc.WrongArgumentsError, match="no keyword arguments"):
        agent.call(1, "echo", value=1)
    with pytest.raises(tc.WrongArgumentsError, match="not Python objects"):
        agent.call(1, "add", 1, Config(2))
    with pytest.raises(tc.WrongArgumentsError, match="found a pickled Python object"):
        agent.call(1, "rank_of_shape", Config(2))


def test_the_documented_first_program_runs():
    command = [BUILD / "bin/tensorcall", "run", "-n", "2", sys.executable, ROOT / "examples/hello.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=WAIT_LIMIT)
    assert (done.returncode, done.stderr) == (0, "")
    assert "tensor([6., 6., 6.])" in done.stdout

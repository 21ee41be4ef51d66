"""JAX arrays on the CPU. Each test has its own process, since JAX starts threads that forks must mind."""

import importlib.util

import pytest
from support import output_of, program

pytestmark = pytest.mark.skipif(importlib.util.find_spec("jax") is None, reason="JAX is not installed")

PRELUDE = """
import os; os.environ["JAX_PLATFORMS"] = "cpu"
import jax, jax.numpy as jnp, numpy as np, tensorcall as tc

def alone(**options):
    agent = tc.ProcessGroupAgent(**options)
    agent.serve(lambda value: value, name="echo")
    return agent
"""


def run(source):
    with program(PRELUDE + source) as process:
        return output_of(process)


def test_an_array_comes_back_as_it_was():
    source = """
with alone() as agent:
    for dtype in "float32", "bfloat16", "uint16", "bool", "complex64", "float8_e4m3fn":
        for sent in jnp.arange(6).astype(dtype).reshape(2, 3), jnp.ones((), dtype), jnp.ones((0, 2), dtype):
            back = agent.call(0, "echo", {"x": [sent]})["x"][0]
            assert isinstance(back, jax.Array), type(back)
            assert (back.dtype, back.shape, back.tolist()) == (sent.dtype, sent.shape, sent.tolist())
    print(agent.with_options(into=np.zeros(2, "f4")).call(0, "echo", jnp.ones(2)))
"""
    assert run(source) == "[1. 1.]\n"


def test_it_is_a_numpy_array_if_the_receiver_asks_or_its_jax_would_narrow_it():
    source = """
with jax.enable_x64():
    wide = jnp.array([2**40])
for options, sent in ({"tensors": "numpy"}, jnp.ones(1)), ({}, wide):
    with alone(**options) as agent:
        back = agent.call(0, "echo", sent)
    print(type(back).__name__, back.tolist())
"""
    assert run(source) == f"ndarray [1.0]\nndarray [{2**40}]\n"


def test_a_saved_array_loads_as_it_was(tmp_path):
    source = f"""
tc.save([jnp.arange(3).astype("bfloat16")], path := {str(tmp_path / "file.pt")!r})
(back,) = tc.load(path)
print(isinstance(back, jax.Array), back.dtype, type(tc.load(path, tensors="numpy")[0]).__name__)
"""
    assert run(source) == "True bfloat16 ndarray\n"

import atexit
import gc
import os
import sys
from functools import partial

import pytest
from support import SANITIZED, group

pytest.register_assert_rewrite("checkpoints", "machines")

# PyTorch's and NumPy's idle threads would spin, on the cores that the agents and the other test files need.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_configure(config):
    config.addinivalue_line("markers", "unsanitized(reason): is skipped under AddressSanitizer")


def pytest_runtest_setup(item):
    if SANITIZED and (mark := item.get_closest_marker("unsanitized")):
        pytest.skip(*mark.args)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing PyTorch makes many objects that live for good. Each garbage collection would visit them all,
    and copy their pages in a forked child."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        # Otherwise extension modules would report their frozen objects as leaks.
        atexit.register(gc.unfreeze)


@pytest.fixture(autouse=True)
def same_random_tensors():
    """PyTorch seeds itself at random, so a tolerance could be missed in one run of many."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture
def pair():
    with group() as agents:
        yield agents


@pytest.fixture(scope="module", params=["shm", "tcp"])
def echo(request):
    """Sends a value to another agent and back."""
    with group(transports=[request.param]) as (caller, _):
        yield partial(caller.call, 1, "echo")
        assert caller.stats(1).transport in ("", request.param)


@pytest.fixture
def short_orphan_timeout(monkeypatch):
    """For workers of the drop-in that are forked from here on."""
    monkeypatch.setattr("tensorcall.torch._worker.Worker._orphan_timeout", 2.0)

from functools import partial

import pytest
from support import group

pytest.register_assert_rewrite("checkpoints", "machines")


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

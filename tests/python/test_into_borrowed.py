"""`into=tc.borrow(...)` reads a reply straight into its targets, and never writes once the call has ended."""

import signal
import threading

import numpy as np
import pytest
import torch
from support import WAIT_LIMIT, group

import tensorcall as tc
from tensorcall import _into

COUNT = 100_000


@pytest.fixture(
    scope="module", params=[("shm", None), ("tcp", False), ("tcp", True)], ids=["shm", "tcp", "tls"]
)
def agents(request):
    transport, tls = request.param
    with group(transports=[transport], tls=tls) as agents:
        agents[0].call(1, "echo", 0)
        yield agents


@pytest.fixture
def copied(monkeypatch):
    """The paths of the targets that were copied to."""
    paths, plan = [], _into.without_conflicts

    def noting(writes):
        needed = plan(writes)
        paths.extend(write.path for write in needed)
        return needed

    monkeypatch.setattr(_into, "without_conflicts", noting)
    return paths


def tied_model():
    model = torch.nn.Sequential(
        torch.nn.Embedding(300, 300), torch.nn.Linear(300, 300), torch.nn.BatchNorm1d(300)
    )
    model[1].weight = model[0].weight
    return model.to(torch.bfloat16)


@pytest.mark.parametrize("style", ["call", "call_async"])
def test_a_state_dict_arrives_in_place_over_tcp(agents, copied, style):
    source, model = tied_model(), tied_model()
    targets = model.state_dict()
    result = getattr(agents[0].with_options(into=tc.borrow(targets)), style)(1, "echo", source.state_dict())
    result = result if style == "call" else result.result()
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)
    assert all(result[name] is target for name, target in targets.items())
    assert bool(copied) == (agents[0].stats(1).transport == "shm")


def test_the_other_targets_are_copied_as_usual(agents, copied):
    borrowed, plain, with_gaps = np.zeros(COUNT), np.zeros(COUNT), np.zeros(2 * COUNT)[::2]
    sent = [torch.full([COUNT], index + 1.0, dtype=torch.float64) for index in range(4)]
    into = [tc.borrow(borrowed), plain, tc.borrow(with_gaps), None]
    result = agents[0].with_options(into=into).call(1, "echo", sent)
    assert np.array_equal([borrowed, plain, with_gaps, result[3].numpy()], torch.stack(sent).numpy())
    if agents[0].stats(1).transport == "tcp":
        assert sorted(copied) == ["into[1]", "into[2]"]


def test_batches_actors_and_fetches_arrive_in_place_too(agents, copied):
    class Holder:
        def get(self):
            return np.full(COUNT, 3.0)

    caller, callee = agents
    callee.serve(lambda rows: rows + 1, name="batched", batch=tc.Batch())
    callee.serve_class(Holder)
    targets = np.zeros((4, COUNT))
    batched = [
        caller.with_options(into=tc.borrow(targets[row])).call_async(1, "batched", np.full(COUNT, row + 0.0))
        for row in range(2)
    ]
    caller.create(1, Holder).get.with_options(into=tc.borrow(targets[2]))()
    caller.with_options(into=tc.borrow(targets[3])).fetch(caller.remote(1, "echo", np.full(COUNT, 4.0)))
    for future in batched:
        future.result()
    assert (targets.T == [1, 2, 3, 4]).all()
    assert bool(copied) == (caller.stats(1).transport == "shm")


def test_streams_and_collectives_take_borrowed_targets_too():
    with group(1) as (agent,):
        agent.serve(lambda: (np.full(3, 2.0) for _ in range(1)), name="items")
        target = np.zeros(3)
        caller = agent.with_options(into=tc.borrow(target))
        assert [item is target and item[0] for item in caller.stream(0, "items")] == [2]
        assert caller.broadcast(np.ones(3)) is target and target[0] == 1


def test_a_result_that_does_not_fit_is_refused(agents):
    first, tied = np.zeros(COUNT), np.zeros(COUNT)
    with pytest.raises(tc.SerializationError, match=r"into\[1\]: expected"):
        agents[0].with_options(into=tc.borrow([first, np.zeros(2)])).call(
            1, "echo", [np.ones(COUNT), np.ones(3)]
        )
    with pytest.raises(tc.SerializationError, match="shares memory"):
        agents[0].with_options(into=tc.borrow([tied, tied])).call(
            1, "echo", [np.ones(COUNT), np.zeros(COUNT)]
        )
    assert not first.any() and not tied.any()


def test_a_target_is_checked_before_each_call(agents):
    target = np.zeros(COUNT)
    caller = agents[0].with_options(into=tc.borrow(target))
    target.flags.writeable = False
    with pytest.raises(tc.UsageError, match="read-only") as caught:
        caller.call(1, "echo", np.ones(COUNT))
    assert not caught.value.may_have_run


def test_autograd_hears_of_a_call_that_may_have_written(agents):
    weight = torch.ones(COUNT, requires_grad=True)
    loss = (weight * weight).sum()
    with pytest.raises(tc.SerializationError):
        agents[0].with_options(into=tc.borrow(weight)).call(1, "echo", None)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_a_reply_that_comes_after_an_interruption_is_not_written():
    def interrupt(*_):
        raise KeyboardInterrupt

    def late():
        signal.raise_signal(signal.SIGUSR1)
        go_on.wait(WAIT_LIMIT)
        return np.ones(COUNT)

    go_on, target = threading.Event(), np.zeros(COUNT)
    before = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with group(transports=["tcp"]) as (caller, callee):
            callee.serve(late, serial="turn")
            callee.serve(lambda: np.ones(COUNT), name="next", serial="turn")
            with pytest.raises(KeyboardInterrupt):
                caller.with_options(into=tc.borrow(target)).call(1, "late")
            go_on.set()
            assert caller.call(1, "next").all() and not target.any()
    finally:
        signal.signal(signal.SIGUSR1, before)

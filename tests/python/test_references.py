"""Objects that stay on their owner."""

import asyncio
import pickle
import threading
import weakref

import numpy as np
import pytest
from support import eventually, group, joined, meeting, worker

import tensorcall as tc

alive = weakref.WeakSet()


class Counter:
    def __init__(self, start=0):
        self.count = start
        self.lock = threading.Lock()  # So that it cannot be pickled.
        alive.add(self)

    def add(self, amount=1):
        self.count += amount
        return self.count


@pytest.fixture
def trio():
    with group(3) as agents:
        for agent in agents:
            agent.serve(Counter)
            agent.serve(Counter.add)
        yield agents
    eventually(lambda: not alive)


def test_methods_run_on_the_owner_for_any_holder(trio):
    first, _, third = trio
    third.serve(lambda held: third.call(held["counter"], "add", amount=10), name="bump")
    counter = first.remote(1, "Counter", start=5)
    assert counter.owner == 1
    assert first.call(counter, "add") == 6
    assert first.call(2, "bump", {"counter": counter}) == 16
    assert first.fetch(first.remote(counter, "add", 4)) == 20
    del counter
    eventually(lambda: not alive)


def test_a_reference_travels_before_its_value_exists(trio):
    first, second, third = trio
    gate = threading.Event()
    second.serve(lambda: gate.wait() and np.arange(3), name="slow")
    third.serve(third.fetch_async, name="fetch")
    result = first.call_async(2, "fetch", first.remote(1, "slow"))
    assert first.call(2, "echo", 1) == 1
    assert not result.done()
    gate.set()
    assert result.result().tolist() == [0, 1, 2]


def test_the_owner_gets_the_object_itself(trio):
    first = trio[0]
    counter = Counter()
    reference = first.keep(counter)
    back = first.call(1, "echo", [reference])[0]
    assert back == reference
    assert hash(back) == hash(reference)
    assert first.local(back) is counter
    with pytest.raises(tc.UsageError, match="belongs to rank 1"):
        first.local(first.remote(1, "Counter"))


def test_references_travel_inside_pickled_objects():
    with group(allow_pickle=True) as (first, _):
        reference = first.keep([1])
        assert first.local(first.call(1, "echo", slice(reference)).stop) == [1]


def test_a_coroutine_can_make_the_value(pair):
    async def later():
        await asyncio.sleep(0)
        return 3

    pair[1].serve(later)
    assert pair[0].fetch(pair[0].remote(1, "later")) == 3


def test_a_failure_comes_out_of_every_use_with_its_type(trio):
    first = trio[0]
    first.serve(lambda: {}["key"], name="fail")
    failed = first.remote(0, "fail")
    for use in first.fetch, first.local, lambda reference: first.call(reference, "add"):
        with pytest.raises(KeyError, match="key"):
            use(failed)


def test_a_value_that_cannot_be_sent_fails_only_the_fetch(trio):
    counter = trio[0].remote(1, "Counter")
    with pytest.raises(tc.SerializationError, match="cannot be sent"):
        trio[0].fetch(counter)
    assert trio[0].call(counter, "add") == 1


def test_a_reference_cannot_be_stored(pair, tmp_path):
    reference = pair[0].keep(1)
    for store in pickle.dumps, lambda value: tc.save([value], tmp_path / "file.pt"):
        with pytest.raises(tc.SerializationError, match="cannot be stored"):
            store(reference)
    with pytest.raises(tc.UsageError, match="is not one"):
        pair[0].fetch(1)


def test_a_restarted_owner_does_not_answer_for_the_old_one():
    options = meeting()
    with joined(options, elastic=True, rank=0) as agent:
        with worker(options, elastic=True, rank=1, name="owner"):
            eventually(lambda: len(agent.members()) == 2)
            reference = agent.remote("owner", "echo", 1)
            assert agent.fetch(reference) == 1
        eventually(lambda: len(agent.members()) == 1)
        with worker(options, elastic=True, rank=1, name="owner"):
            eventually(lambda: len(agent.members()) == 2)
            with pytest.raises(tc.PeerLostError, match="restarted"):
                agent.fetch(reference)
            assert agent.fetch(agent.remote("owner", "echo", 2)) == 2


def test_stats_count_the_values_that_references_keep(pair):
    references = [pair[0].remote(1, "echo", number) for number in range(3)]
    eventually(lambda: pair[1].stats().kept_values == 3)
    references.pop()
    eventually(lambda: pair[1].stats().kept_values == 2)

"""Sampling, assigning and loading simulated clients."""

import collections
import contextlib
import dataclasses
import re
import threading
import weakref
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import (
    SANITIZED,
    WAIT_LIMIT,
    eventually,
    group,
    joined,
    meeting,
    output_of,
    program,
    together,
    worker,
)

import tensorcall as tc
from tensorcall import training


def test_a_sample_depends_on_the_seed_the_round_and_who_is_available():
    sample = partial(training.sample_clients, count=5, seed=1, round=2)
    assert sample(10**12) == sample(10**12) != sample(10**12, seed=2) != sample(10**12, round=3)
    available = np.arange(0, 300, 3)
    assert (
        sample(available)
        == sample({*available[::-1]})
        == sample([*available, 0])
        == [3 * i for i in sample(100)]
    )
    assert (sample(3), sample([])) == ([0, 1, 2], [])
    with pytest.raises(tc.UsageError, match="cannot sample -1"):
        sample(3, count=-1)


def test_an_assignment_is_balanced_and_prefers_holders():
    sizes = dict(enumerate(np.random.default_rng(0).lognormal(0, 1, 400)))

    def imbalance(assignment):
        assert sorted(client for own in assignment.values() for client in own) == list(sizes)
        return max(sum(map(sizes.get, own)) for own in assignment.values()) / (sum(sizes.values()) / 4)

    assert imbalance(training.assign_clients(sizes, [1, 2, 3, 7])) < 1.01
    held = {worker: range(worker, 400, 4) for worker in range(4)}
    assignment = training.assign_clients(sizes, held)
    assert imbalance(assignment) <= 1.1
    assert sum(client in held[worker] for worker, own in assignment.items() for client in own) > 300
    assert imbalance(training.assign_clients(sizes, {0: sizes, 1: [], 2: [], 3: []})) <= 1.1
    assert training.assign_clients({5: 0, 6: 0}, [1, 2, 3]) == {1: [5], 2: [6], 3: []}
    with pytest.raises(tc.UsageError, match="no worker"):
        training.assign_clients(sizes, [])


def test_a_cache_measures_any_object_and_names_each_failure():
    def load(client):
        if client == 3 and not failed.is_set():
            failed.set()
            raise KeyError("no such file")
        return SimpleNamespace(tensors=(np.zeros(1000 * client, np.uint8), {"text": "a" * 1000}))

    failed = threading.Event()
    cache = training.ShardCache(load, 1e4)
    assert [(client, len(shard.tensors[0])) for client, shard in cache.each([2])] == [(2, 2000)]
    assert 3000 < cache.bytes < 3800
    with pytest.raises(tc.UsageError, match="client 3 is not assigned"):
        cache.get(3)
    cache.assign([3, 10])
    with pytest.raises(KeyError, match="no such file") as raised:
        cache.get(3)
    assert raised.traceback[-1].name == "load"
    assert len(cache.get(3).tensors[0]) == 3000
    with pytest.raises(tc.UsageError, match="the whole budget is 10000"):
        cache.get(10)


def test_a_dropped_cache_frees_its_shards():
    cache = training.ShardCache(lambda client: np.zeros(10), 1000)
    shard = weakref.ref(next(cache.each([1]))[1])
    del cache
    eventually(lambda: shard() is None)


def test_a_loader_that_is_stuck_times_out_and_does_not_hold_up_a_fork_or_the_exit():
    source = """
        import os, threading, warnings
        import tensorcall as tc
        from tensorcall import training
        warnings.simplefilter("ignore")
        cache = training.ShardCache(lambda client: threading.Event().wait(), 1000)
        cache.assign([1])
        child = os.fork()
        child and os.waitpid(child, 0)
        try:
            cache.get(1, timeout=0.05)
        except tc.Error as error:
            print(type(error).__name__)
    """
    with program(source) as process:
        assert output_of(process) == "UsageError\nTimeoutError\n"


MEMORY = """
        import re, numpy
        from pathlib import Path
        from tensorcall import training

        def memory(field):
            return int(re.search(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024
"""


def test_10_000_clients_on_4_workers_stay_within_the_budget_and_load_only_their_own():
    budget = 32 << 20
    source = f"""{MEMORY}
        loaded = []
        def size_of(client):
            return (1 + client % 8) << 17
        def load(client):
            loaded.append(client)
            return numpy.full(size_of(client) // 8, client)
        cache = training.ShardCache(load, {budget}, size_of=size_of)
        start = []

        @agent.serve
        def train(clients):
            assert not loaded
            start.append(memory("VmRSS"))
            assert all(shard[-1] == client for client, shard in cache.each(clients))
            loads = [loaded.pop() for _ in list(loaded)]
            return loads, cache.held, memory("VmHWM") - start[0]
    """
    options = {**meeting(), "world_size": 5}
    with contextlib.ExitStack() as stack:
        for rank in range(1, 5):
            stack.enter_context(worker(options, source, rank=rank, world_size=5))
        agent = stack.enter_context(joined(options, rank=0))
        held = {rank: [] for rank in range(1, 5)}
        for number in range(8):
            clients = training.sample_clients(10_000, 500, round=number)
            assignment = training.assign_clients({client: 1 + client % 8 for client in clients}, held)
            calls = {rank: agent.call_async(rank, "train", own) for rank, own in assignment.items()}
            for rank, call in calls.items():
                before = held[rank]
                loads, held[rank], growth = call.result(WAIT_LIMIT)
                assert sorted(loads) == sorted({*assignment[rank]} - {*before})
                # The rest is a shard that is just being freed, and gaps in the heap that are not yet trimmed.
                # A round loads twice the budget. The sanitizer keeps what is freed.
                assert SANITIZED or budget / 2 < growth < 1.5 * budget


def test_the_ranks_of_a_machine_map_one_copy():
    def mapping_of(array):
        for line in Path("/proc/self/maps").read_text().splitlines():
            first, end, access, inode = re.match(r"(\w+)-(\w+) (\S+) \S+ \S+ (\d+)", line).groups()
            if int(first, 16) <= array.ctypes.data < int(end, 16):
                return access, inode
        raise AssertionError("it is not mapped")

    def load():
        loads.append(1)
        return {"images": np.arange(1 << 20).reshape(1024, -1).T, "labels": np.arange(5), "none": np.empty(0)}

    loads = []
    with group(3) as agents:
        copies = together(*(partial(training.share_dataset, agent, load) for agent in agents))
    assert len(loads) == 1
    for name in "images", "labels":
        (_, inode), *others = (mapping_of(copy[name]) for copy in copies)
        assert inode != "0"
        assert others == [("rw-p", inode)] * 2
    for copy in copies:
        np.testing.assert_equal(copy, load())


def test_without_shared_memory_each_gets_a_copy_and_a_failure_reaches_all():
    def outcome(agent, load):
        try:
            return training.share_dataset(agent, load, ranks=[1, 2]).tolist()
        except Exception as error:
            return repr(error)

    with group(3, transports=["tcp"]) as (_, *agents):
        assert together(*(partial(outcome, agent, partial(np.ones, 2)) for agent in agents)) == [[1, 1]] * 2
        own, other = together(*(partial(outcome, agent, lambda: 1 / 0) for agent in agents))
    assert own == "ZeroDivisionError('division by zero')"
    assert "rank 1 could not load the data set: ZeroDivisionError" in other


@dataclasses.dataclass(slots=True)
class Slotted:
    data: object

    def __call__(self):
        return self.data


@pytest.mark.parametrize(
    "wrap",
    [
        Slotted,
        lambda data: collections.deque([data]),
        lambda data: np.array([data, None], object),
        lambda data: torch.from_numpy(data[: len(data) // 2]).to_sparse(),
    ],
)
def test_a_cache_finds_the_arrays_in_a_shard(wrap):
    cache = training.ShardCache(lambda client: wrap(np.ones(100_000)), 1e7)
    list(cache.each([0]))
    assert 800_000 <= cache.bytes < 801_000


@pytest.mark.parametrize(
    "load",
    [
        partial(torch.ones, 100, 250),
        lambda: torch.from_numpy(np.ones((100, 250), np.float32)),
        partial(np.ones, (100, 250), np.float32),
        lambda: np.frombuffer(bytearray(100_000), np.float32).reshape(100, 250),
        lambda: np.frombuffer(bytes(100_000), np.float32).reshape(100, 250),
    ],
)
def test_a_slice_counts_with_what_it_alone_keeps_alive(load):
    kept = load()
    cache = training.ShardCache(lambda client: (kept[:1], kept[1:2]), 10**6)
    ((_, (first, _)),) = cache.each([0])
    assert 2000 < cache.bytes < 3000
    assert np.shares_memory(np.asarray(first), np.asarray(kept))

    def slices(client):
        everything = load()
        return everything[:1], everything[1:2]

    cache = training.ShardCache(slices, 10**6)
    ((_, (first, second)),) = cache.each([0])
    assert np.array_equal(first, kept[:1])
    if isinstance(first, torch.Tensor):
        assert (
            first.untyped_storage().nbytes() + second.untyped_storage().nbytes() == 2000 < cache.bytes < 3000
        )
    else:
        assert 100_000 < cache.bytes < 101_000

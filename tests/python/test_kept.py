"""A received tensor is ordinary memory: in what it costs, across a fork, and in other processes."""

import contextlib
import os
import random
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.multiprocessing
from support import WAIT_LIMIT, eventually, group, meeting, output_of, program, together
from torch.utils.data import DataLoader, TensorDataset

import tensorcall as tc
from tensorcall import training

COUNT = 1 << 16

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")


@pytest.fixture(params=["shm", "tcp"])
def agents(request):
    with group(transports=[request.param]) as members:
        yield members


def mappings():
    return Path("/proc/self/maps").read_text().count("\n")


def slab_bytes():
    files = {}
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "tensorcall-slab" in str(link.readlink()):
                files[link.stat().st_ino] = link.stat().st_blocks * 512
    return sum(files.values())


def shared_bytes():
    """Those that this process has touched in arenas, at whichever end."""
    total, is_arena = 0, False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        if not line.split()[0].endswith(":"):
            is_arena = "tensorcall-arena" in line
        elif is_arena and line.startswith("Pss:"):
            total += int(line.split()[1]) << 10
    return total


@pytest.mark.parametrize("form", [dict, lambda **parts: tuple(parts.values())], ids=["zip", "pickle"])
@pytest.mark.parametrize("size", [4, 4096, 20_000, 300_000])
def test_a_kept_tensor_keeps_no_other_of_its_message(agents, form, size):
    sender, receiver = agents
    kept, sizes = [], random.Random(size)
    receiver.serve(
        lambda message: kept.append(list(getattr(message, "values", lambda: message)())[1]), name="put"
    )
    for mark in range(100):
        gradients = torch.empty(sizes.randrange(1 << 20, 4 << 20), dtype=torch.uint8)
        sender.call(1, "put", form(gradients=gradients, loss=torch.full((size,), mark, dtype=torch.uint8)))
    eventually(lambda: receiver.stats().held_bytes <= 125 * size)
    held = receiver.stats().held_bytes
    assert held >= 100 * size or size < 16 << 10
    assert max(shared_bytes(), held + receiver.stats().host_pool_bytes) <= 150 * size + (32 << 20)
    assert [each.unique().tolist() for each in kept] == [[mark] for mark in range(100)]
    kept.clear()
    eventually(lambda: receiver.stats().held_bytes == 0)


def test_a_replay_buffer_takes_few_mappings(agents):
    sender, receiver = agents
    kept, sizes = [], random.Random(0)
    receiver.serve(lambda *episodes: kept.extend(episodes[::2]), name="put")
    sender.call(1, "put")
    before = mappings()
    for _ in range(200):
        sender.call(1, "put", *(np.empty(sizes.randrange(17_000, 120_000), np.uint8) for _ in range(30)))
    assert len(kept) == 3000
    assert mappings() - before < 100


@pytest.mark.parametrize("how", ["copied", "given"])
def test_a_child_never_sees_its_parents_later_writes(agents, how):
    sender, receiver = agents
    sender.serve(lambda: tc.give(sender.allocate(COUNT, torch.int64).zero_()), name="given")
    sender.serve(lambda: torch.zeros(COUNT, dtype=torch.int64), name="copied")
    kept = []
    for _ in range(3):
        kept.append(receiver.call(0, how).numpy())
        before = [int(each[0]) for each in kept]
        reading, writing = os.pipe()
        if (child := os.fork()) == 0:
            os.read(reading, 1)
            os._exit(any((each != mark).any() for each, mark in zip(kept, before, strict=True)))
        for each in kept:
            each += 1
        for _ in range(3):
            receiver.call(0, how).fill_(7)
        os.write(writing, b"!")
        assert os.waitpid(child, 0)[1] == 0
        os.close(reading)
        os.close(writing)
    assert [np.unique(each).tolist() for each in kept] == [[3], [2], [1]]


def test_gifts_that_share_a_slab_are_whole_and_cost_their_own_bytes_across_forks(pair):
    sender, receiver = pair
    size, kept = 200_000, []
    sender.serve(lambda mark: tc.give(sender.allocate(size, torch.uint8).fill_(mark)), name="gift")
    before = slab_bytes()
    for _ in range(40):
        gifts = [receiver.call(0, "gift", mark) for mark in range(1, 17)]
        assert [each.unique().tolist() for each in gifts] == [[mark] for mark in range(1, 17)]
        if (child := os.fork()) == 0:
            os._exit(0)
        os.waitpid(child, 0)
        kept += [each.zero_() for each in gifts[-2:]]
    del gifts
    assert slab_bytes() - before < size * len(kept) / 2
    assert not any(each.any() for each in kept)


def test_a_fork_for_each_epoch_leaves_few_mappings(pair):
    kept = []
    pair[0].call(1, "echo", 0)
    before = mappings()
    for epoch in range(200):
        kept.append(pair[0].call(1, "echo", np.full(COUNT, epoch)))
        if (child := os.fork()) == 0:
            os._exit(0)
        os.waitpid(child, 0)
    assert [np.unique(each).tolist() for each in kept] == [[epoch] for epoch in range(200)]
    eventually(lambda: mappings() - before < 200)


def test_received_tensors_work_in_a_data_loader_and_in_a_queue(agents):
    rows = agents[0].call(1, "echo", torch.arange(COUNT).view(64, -1))
    batches = [batch for (batch,) in DataLoader(TensorDataset(rows), batch_size=8, num_workers=1)]
    assert torch.equal(torch.cat(batches), rows)
    queue = torch.multiprocessing.SimpleQueue()
    queue.put(rows)
    del rows
    agents[0].call(1, "echo", torch.zeros(64, COUNT // 64, dtype=torch.int64))
    assert torch.equal(queue.get().view(-1), torch.arange(COUNT))


def report_twice(tensors, pipe):
    for _ in range(2):
        pipe.send([tensor[-1].item() for tensor in tensors])
        ForkingPickler.loads(ForkingPickler.dumps(tensors))
        pipe.recv()


def load():
    return {"x": torch.zeros(COUNT), "y": torch.zeros(3)}


def test_shared_tensors_stay_shared_with_a_spawned_worker_and_with_their_sender(pair):
    sender, receiver = pair
    weights = [sender.allocate(size, torch.float32).zero_() for size in (COUNT, 3, 5)]
    sender.serve(lambda: [tc.share(each) for each in weights], name="weights")
    shared = receiver.call(0, "weights")
    shared[0].share_memory_()
    clean, written = together(*(lambda agent=agent: training.share_dataset(agent, load) for agent in pair))
    written["x"] += 5
    address = clean["x"].data_ptr()

    context = torch.multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    tensors = [*shared, weights[0], clean["x"], written["x"]]
    worker = context.Process(target=report_twice, args=(tensors, theirs), daemon=True)
    worker.start()
    for step in range(2):
        assert pipe.poll(WAIT_LIMIT)
        assert pipe.recv() == [step] * 4 + [0, 5] == [tensor[-1].item() for tensor in tensors]
        for each in weights:
            each += 1
        pipe.send(None)
    worker.join()
    assert clean["x"].data_ptr() == address


@pytest.mark.parametrize("kind", [torch.from_numpy, np.asarray], ids=["tensor", "array"])
def test_a_write_to_a_shared_data_set_stays_on_its_rank(kind):
    with group(3) as agents:
        sets = together(
            *(
                lambda agent=agent: training.share_dataset(agent, lambda: kind(np.zeros(COUNT)))
                for agent in agents
            )
        )
        assert agents[0].stats(1).sent.wire_bytes < COUNT
        sets[0] += 1
        sets[1] += 2
        assert [np.unique(each).tolist() for each in sets] == [[1], [2], [0]]


_POOLS = """
import numpy as np, tensorcall as tc
from pathlib import Path
Path({procs!r}).write_text("0")
with tc.ProcessGroupAgent(transports=[{transport!r}]) as agent:
    agent.serve(lambda *parts: None, name="take")
    agent.barrier()
    if agent.rank == 0:
        part = np.ones(4 << 20, np.uint8)
        agent.call(1, "take", *(part[index:] for index in range(40)))
    agent.barrier()
    while agent.stats().held_bytes:
        pass
    agent.barrier()
    stats = agent.stats()
    print(stats.host_pool_bytes + stats.shared_pool_bytes)
"""


@pytest.fixture
def control_group():
    """A group below this process's own, with 512 MiB."""
    groups = dict(line.split(":")[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    root, name = ("memory", "memory.limit_in_bytes") if "memory" in groups else ("", "memory.max")
    folder = Path("/sys/fs/cgroup", root, groups[root].lstrip("/"), f"tensorcall-test-{os.getpid()}")
    try:
        folder.mkdir()
        (folder / name).write_text(str(512 << 20))
    except OSError as error:
        pytest.skip(f"this process cannot limit a control group's memory: {error}")
    else:
        yield folder
    finally:
        if folder.exists():
            folder.rmdir()


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_pools_keep_a_sixteenth_of_their_control_groups_limit(control_group, transport):
    source, options = _POOLS.format(procs=str(control_group / "cgroup.procs"), transport=transport), meeting()
    with program(source, options, 0, 2) as first, program(source, options, 1, 2) as second:
        assert 0 < max(int(output_of(first)), int(output_of(second))) <= 32 << 20

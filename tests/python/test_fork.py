"""Children forked from a process with agents. Each parent is a program of its own, so pytest never forks."""

import pytest
from support import WAIT_LIMIT, meeting, output_of, program

import tensorcall as tc

# Python 3.12 and later warn of every fork in a process with threads.
PRELUDE = """
    import multiprocessing, os, signal, sys, threading, warnings
    import numpy as np
    import tensorcall as tc

    warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)

    def in_child(work):
        if (child := os.fork()) == 0:
            signal.alarm(30)
            work()
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
"""


@pytest.fixture
def server():
    """Rank 1, not yet joined, and the options of its group."""
    options = meeting()
    agent = tc.ProcessGroupAgent(rank=1, world_size=2, join_timeout=WAIT_LIMIT, **options)
    agent.serve(lambda value: value, name="echo")
    yield agent, options
    agent.close()


def run_beside(server, source):
    agent, options = server
    with program(PRELUDE + source, options, world_size=2) as parent:
        agent.join()
        assert output_of(parent) == "done\n"


@pytest.mark.unsanitized("a busy thread may hold a lock of the sanitizer's during a fork")
def test_data_loader_workers_read_received_tensors_while_the_parent_goes_on_calling(server):
    run_beside(
        server,
        """
    import torch

    def receive(value):
        return agent.call(1, "echo", torch.full((1 << 16,), float(value)))

    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            assert replaced.wait(30)
            return rows[index].add_(0.5).unique()

    def keep_calling():
        while not stop.is_set():
            assert receive(-1).eq(-1).all()

    warnings.filterwarnings("ignore", "This DataLoader will create")
    with tc.ProcessGroupAgent() as agent:
        stop, replaced = threading.Event(), multiprocessing.get_context("fork").Event()
        caller = threading.Thread(target=keep_calling, daemon=True)
        caller.start()
        loader = torch.utils.data.DataLoader(Rows(), 4, num_workers=2, multiprocessing_context="fork")
        for epoch in range(2):
            # These leave idle slabs for the rows to arrive in.
            [receive(0) for _ in range(60)]
            rows = [receive(index) for index in range(8)]
            replaced.clear()
            batches = iter(loader)
            del rows[4:]
            [receive(100) for _ in range(8)]
            replaced.set()
            assert torch.cat(list(batches)).flatten().tolist() == [index + 0.5 for index in range(8)]
            assert all(row.eq(index).all() for index, row in enumerate(rows))
        stop.set()
        caller.join()
        assert agent.stats(1).transport == "shm"
        print("done")
        agent.close()
    """,
    )


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_killed_parent_is_lost_though_its_child_lives(server, transport):
    agent, options = server
    source = f"""
    agent = tc.ProcessGroupAgent(transports=[{transport!r}])
    called = threading.Event()
    agent.serve(lambda: called.set() or threading.Event().wait(), name="block")
    agent.join()
    called.wait()
    in_child(lambda: print("forked") or print(input()))
    """
    with program(PRELUDE + source, options, world_size=2) as parent:
        agent.join()
        call = agent.call_async(0, "block")
        assert parent.stdout.readline() == "forked\n"
        assert agent.stats(0).transport == transport
        parent.kill()
        with pytest.raises(tc.PeerLostError):
            call.result()
        with pytest.raises(tc.PeerLostError, match="no transport reaches"):
            agent.call(0, "block")
        assert parent.communicate("still alive\n", timeout=WAIT_LIMIT) == ("still alive\n", "")


def test_a_child_is_refused_its_parents_agent_and_exits_without_harm(server):
    run_beside(
        server,
        """
    import asyncio

    async def await_it():
        await unfinished

    def misuse():
        global unfinished
        for use in [
            lambda: agent.call(1, "echo", 1),
            lambda: agent.call_async(1, "echo", 1),
            lambda: agent.send(1, "echo", 1),
            lambda: agent.serve(print),
            lambda: agent.stats(1),
            agent.join,
            agent.shutdown,
            unfinished.done,
            unfinished.cancel,
            unfinished.result,
            lambda: unfinished.then(print),
            lambda: asyncio.run(await_it()),
        ]:
            try:
                use()
            except tc.UsageError as error:
                assert "cannot be used in a forked child" in str(error), error
            else:
                raise AssertionError(f"{use} raised nothing")
        assert (agent.rank, agent.world_size) == (0, 2)
        del unfinished

    agent = tc.ProcessGroupAgent(master_addr="localhost")
    started, finish = threading.Event(), threading.Event()

    @agent.serve
    async def slow():
        started.set()
        return await asyncio.to_thread(finish.wait)

    agent.join()
    unfinished = agent.call_async(0, "slow")
    started.wait()
    received = [agent.call(1, "echo", np.full(1 << 16, index)) for index in range(6)]
    in_child(misuse)
    in_child(received.clear)
    in_child(agent.close)
    finish.set()
    assert unfinished.result() is True
    assert all((agent.call(1, "echo", np.full(1 << 16, -1)) == -1).all() for _ in range(6))
    assert all((array == index).all() for index, array in enumerate(received))
    print("done")
    """,
    )


def test_a_multiprocessing_child_makes_its_own_agents(server):
    run_beside(
        server,
        f"""
    def work(rank):
        own = tc.ProcessGroupAgent(rank=rank, world_size=2, **{meeting()!r})
        own.serve(lambda array: array + rank, name="add")
        with own:
            assert (own.call(1 - rank, "add", received[-1]) == 7 + 1 - rank).all()

    agent = tc.ProcessGroupAgent()
    agent.join()
    received = [agent.call(1, "echo", np.full(1 << 16, 7)) for _ in range(3)]
    children = [multiprocessing.get_context("fork").Process(target=work, args=[rank]) for rank in (0, 1)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0, 0]
    print(agent.call(1, "echo", "done"))
    """,
    )

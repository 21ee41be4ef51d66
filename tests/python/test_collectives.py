"""tests/agents/collectives_test.cpp has the faults."""

import signal
import threading
from functools import partial

import numpy as np
import pytest
import torch
from support import eventually, group, joined, meeting, output_of, program, together

import tensorcall as tc


def on_each(agents, function):
    return together(*(partial(function, agent) for agent in agents))


def test_all_gather_takes_uneven_and_sparse_tensors():
    def sparse_rows(rank):
        return torch.sparse_coo_tensor([[rank, 9]], torch.ones(2, 4), (10**7, 4), check_invariants=True)

    with group(3, transports=["tcp"]) as agents:
        for gathered in on_each(agents, lambda agent: agent.all_gather(np.arange(agent.rank))):
            assert [each.tolist() for each in gathered] == [[], [0], [0, 1]]
        for gathered in on_each(agents, lambda agent: agent.all_gather(sparse_rows(agent.rank))):
            total = (gathered[0] + gathered[1] + gathered[2]).coalesce()
            assert (total.indices().tolist(), total.values()[:, 0].tolist()) == ([[0, 1, 2, 9]], [1, 1, 1, 3])
        assert agents[0].stats(1).sent.wire_bytes < 4096


def test_broadcast_among_some_ranks_by_name_and_into_tensors():
    own = {1: torch.zeros(3), 2: torch.ones(3)}

    def run(agent):
        return agent.with_options(into=own[agent.rank]).broadcast(
            own[agent.rank], "worker2", ranks=["worker1", 2]
        )

    with group(3) as agents:
        assert [each is own[rank] for rank, each in enumerate(on_each(agents[1:], run), 1)] == [True, True]
        assert own[1].tolist() == [1, 1, 1]
        assert on_each(agents[1:], lambda agent: agent.all_gather(agent.name, ranks=[2, 1]))[1] == [
            "worker1",
            "worker2",
        ]
        with pytest.raises(tc.UsageError, match="ranks is empty"):
            agents[0].barrier(ranks=[])
        with pytest.raises(tc.TimeoutError, match="without ranks 1, 2"):
            agents[0].with_options(timeout=0.02).barrier()


def test_an_elastic_group_must_name_its_ranks():
    with joined(meeting(), elastic=True, rank=0) as agent:
        with pytest.raises(tc.UsageError, match="must be given its ranks"):
            agent.barrier()
        assert agent.broadcast("alone", ranks=[0]) == "alone"


@pytest.mark.parametrize("rank", [0, 1])
def test_ctrl_c_ends_a_barrier(rank):
    source = """
        import tensorcall as tc
        agent = tc.ProcessGroupAgent(call_timeout=None)
        agent.join()
        try:
            print("waiting")
            agent.barrier()
        except KeyboardInterrupt:
            print("interrupted")
    """
    options = meeting()
    with program(source, options, rank, 2) as process, joined(options, rank=1 - rank, world_size=2):
        assert process.stdout.readline() == "waiting\n"
        process.send_signal(signal.SIGINT)
        assert output_of(process) == "interrupted\n"


@pytest.mark.parametrize("kind", ["broadcast", "all_gather"])
def test_a_value_that_cannot_be_encoded_fails_one_collective_and_not_the_next(kind):
    def take_part(agent, value, error):
        with pytest.raises(error, match="cannot encode"):
            getattr(agent, kind)(value)
        return agent.all_gather(agent.rank)

    with group() as (first, second):
        failing = partial(take_part, first, threading.Lock(), tc.SerializationError)
        assert together(failing, partial(take_part, second, 1, tc.UsageError)) == [[0, 1]] * 2


@pytest.mark.parametrize("kind", ["barrier", "all_gather"])
@pytest.mark.parametrize("rank", [0, 1])
def test_the_collective_after_ctrl_c_works(rank, kind):
    source = f"""
        import tensorcall as tc
        agent = tc.ProcessGroupAgent(call_timeout=None)
        agent.join()
        try:
            print("waiting")
            agent.{kind}(*{["stale"] if kind == "all_gather" else []})
        except KeyboardInterrupt:
            # Its answer proves that the other rank has heard of the interruption.
            agent.call_async(1 - agent.rank, "anything").wait()
            print("interrupted")
        print(agent.all_gather(agent.rank))
        agent.shutdown()
    """
    options = meeting()
    with program(source, options, rank, 2) as process, joined(options, rank=1 - rank, world_size=2) as agent:
        assert process.stdout.readline() == "waiting\n"
        # The first request shows that the other rank is inside the collective.
        eventually(lambda: agent.stats(rank).functions)
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == "interrupted\n"
        with pytest.raises(tc.CancelledError, match=f"interrupted on rank {rank}"):
            agent.barrier() if kind == "barrier" else agent.all_gather("stale")
        assert agent.all_gather(agent.rank) == [0, 1]
        agent.shutdown()
        assert process.stdout.readline() == "[0, 1]\n"


def test_collectives_go_on_while_handlers_hold_every_place_and_all_credit():
    release = threading.Event()
    with group(max_running_handlers=2, credit_bytes=1 << 17, backlog_bytes=1 << 17) as agents:
        calls = []
        try:
            for agent in agents:
                agent.serve(lambda _: release.wait(), name="block")
            for agent in agents:
                agent.call(1 - agent.rank, "echo", 0)
                while not (call := agent.call_async(1 - agent.rank, "block", bytes(1 << 14))).done():
                    calls.append(call)
                assert isinstance(call.exception(), tc.OverloadedError)
            eventually(lambda: all(agent.stats().running_handlers == 2 for agent in agents))
            on_each(agents, lambda agent: agent.barrier())
            assert on_each(agents, lambda agent: agent.all_gather(agent.rank)) == [[0, 1]] * 2
            assert not any(call.done() for call in calls)
        finally:
            release.set()
        assert all(call.result() for call in calls)


def test_a_mismatch_is_told_to_a_rank_whose_handlers_are_busy():
    release = threading.Event()

    def refused(collective):
        with pytest.raises(tc.UsageError, match="is in a"):
            collective()

    with group(max_running_handlers=1) as (first, second):
        second.serve(release.wait)
        busy = first.call_async(1, "wait")
        eventually(lambda: second.stats().running_handlers == 1)
        together(partial(refused, first.barrier), partial(refused, partial(second.all_gather, 1)))
        release.set()
        assert busy.result()

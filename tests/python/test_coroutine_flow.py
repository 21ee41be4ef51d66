"""Coroutine handlers have back-pressure, and neither deadlock on it nor stall their loop."""

import asyncio
import os
import signal
import threading

import numpy as np
import pytest
from support import WAIT_LIMIT, eventually, group, joined, meeting, worker

import tensorcall as tc

CREDIT = 1 << 20
QUARTER = np.zeros(CREDIT // 4, np.uint8)


@pytest.mark.parametrize("serial", [False, True])
@pytest.mark.parametrize("start", ["send", "call_async"])
def test_requests_keep_their_credit_until_their_coroutine_ends(start, serial):
    started, gate = [], threading.Event()

    async def put(data):
        started.append(len(data))
        await asyncio.to_thread(gate.wait, WAIT_LIMIT)

    with group(credit_bytes=CREDIT) as (caller, callee):
        callee.serve(put, serial=serial)
        for _ in range(10):
            getattr(caller, start)(1, "put", QUARTER[:-2000])
        eventually(lambda: started)
        caller.call(1, "echo", 0)
        # Four fit in the credit, and the one that has a serial function's turn holds none.
        assert caller.stats(1).backlog_calls >= 5
        gate.set()
        eventually(lambda: len(started) == 10)


@pytest.mark.parametrize("kind", ["coroutine", "future"])
def test_a_handler_may_call_back_while_queued_calls_hold_the_credit(kind):
    with group(credit_bytes=CREDIT, call_timeout=WAIT_LIMIT) as (trainer, server):

        def future():
            return trainer.call_async(1, "echo", QUARTER)

        async def coroutine():
            return await future()

        trainer.serve({"coroutine": coroutine, "future": future}[kind], name="ask")
        server.serve(lambda data: len(server.call(0, "ask")), name="apply", serial=True)
        futures = [trainer.call_async(1, "apply", QUARTER) for _ in range(12)]
        assert [each.result() for each in futures] == [len(QUARTER)] * 12


@pytest.mark.parametrize("handlers", [1, None])
def test_coroutines_that_hold_the_credit_may_wait_for_a_later_call_of_another_function(handlers):
    with group(credit_bytes=CREDIT, max_running_handlers=handlers, call_timeout=WAIT_LIMIT) as (
        caller,
        callee,
    ):
        opened = asyncio.Event()

        @callee.serve
        async def wait(data):
            return await opened.wait()

        @callee.serve
        async def release(data):
            opened.set()

        waiting = [caller.call_async(1, "wait", QUARTER) for _ in range(6)]
        caller.call(1, "release", QUARTER)
        assert all(future.result() for future in waiting)


def test_coroutines_that_call_each_other_may_nest_deeper_than_the_credit():
    with group(credit_bytes=CREDIT, call_timeout=WAIT_LIMIT) as agents:
        for agent in agents:

            async def bounce(depth, data, agent=agent):
                return depth and 1 + await agent.call_async(1 - agent.rank, "bounce", depth - 1, data)

            agent.serve(bounce)
        assert agents[0].call(1, "bounce", 20, QUARTER) == 20


def test_large_replies_to_a_frozen_caller_leave_the_loop_free():
    # A loop that waited a second for the reader with each of these would outlast the test.
    count = 2 * WAIT_LIMIT
    options, keywords = meeting(), {"world_size": 2, "transports": ["tcp"], "heartbeat_timeout": None}
    asking = f"""
        @agent.serve
        def ask():
            futures = [agent.with_options(timeout=None).call_async(0, "weights") for _ in range({count})]
            return sum(int(future.result().sum()) for future in futures)
    """
    weights, waiting, frozen = np.ones(1 << 20, np.uint8), [], asyncio.Event()
    with worker(options, asking, rank=1, **keywords) as caller, joined(options, rank=0, **keywords) as agent:

        @agent.serve(name="weights")
        async def get_weights():
            waiting.append(None)
            if len(waiting) == count:
                os.kill(caller.pid, signal.SIGSTOP)
                frozen.set()
            await frozen.wait()
            return weights

        @agent.serve
        async def ping():
            await frozen.wait()

        asked = agent.with_options(timeout=None).call_async(1, "ask")
        eventually(frozen.is_set)
        agent.with_options(timeout=WAIT_LIMIT).call(0, "ping")
        os.kill(caller.pid, signal.SIGCONT)
        assert asked.result(WAIT_LIMIT) == count * len(weights)


@pytest.mark.parametrize("spin", [-1, float("nan"), 2, "0"])
def test_a_wrong_spin_is_refused(spin):
    with pytest.raises(tc.UsageError, match="spin"):
        tc.ProcessGroupAgent(rank=0, world_size=1, spin=spin)

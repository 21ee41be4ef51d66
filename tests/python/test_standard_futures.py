"""Futures, references and agents with `concurrent.futures` and `asyncio`."""

import asyncio
import concurrent.futures as standard
import threading

import pytest
from support import WAIT_LIMIT, group, meeting

import tensorcall as tc


@pytest.fixture
def agents():
    with group() as agents:
        agents[1].serve(lambda: 1 / 0, name="fail")
        yield agents


@pytest.fixture
def gate(agents):
    gate = threading.Event()
    agents[1].serve(gate.wait, name="wait")
    yield gate
    gate.set()


def test_wait_has_all_its_modes(agents, gate):
    slow, quick, own = agents[0].call_async(1, "wait"), agents[0].call_async(1, "echo", 1), standard.Future()
    assert standard.wait([slow, quick, own], return_when=standard.FIRST_COMPLETED).done == {quick}
    assert standard.wait([slow, quick], timeout=0.01) == ({quick}, {slow})
    failing = agents[0].call_async(1, "wait").then(lambda _: 1 / 0)
    threading.Timer(0.01, gate.set).start()
    assert failing in standard.wait([failing, own], return_when=standard.FIRST_EXCEPTION).done
    own.set_result(0)
    assert not standard.wait([slow, quick, own]).not_done


def test_as_completed_yields_each_once_and_cancelled_ones_too(agents, gate):
    futures = [agents[0].call_async(1, "echo", number) for number in range(500)]
    cancelled = agents[0].call_async(1, "wait")
    order = standard.as_completed([*futures, cancelled], WAIT_LIMIT)
    assert sorted(next(order).result() for _ in futures) == list(range(500))
    cancelled.cancel()
    assert list(order) == [cancelled]


def test_asyncio_waits_for_them(agents, gate):
    async def main():
        slow, quick = agents[0].call_async(1, "wait"), agents[0].call_async(1, "echo", 1)
        done, pending = await asyncio.wait([slow, quick], return_when=asyncio.FIRST_COMPLETED)
        assert [each.result() for each in done] == [1] and len(pending) == 1
        assert not (await asyncio.wait([slow], timeout=0.01))[0]
        done, _ = await asyncio.wait(
            [slow, agents[0].call_async(1, "fail")], return_when=asyncio.FIRST_EXCEPTION
        )
        assert type(done.pop().exception()) is ZeroDivisionError
        gate.set()
        assert not (await asyncio.wait([slow, *agents[0].call_all([0, 1], "echo", 2)]))[1]
        assert await asyncio.wrap_future(agents[0].call_async(1, "echo", 3)) == 3
        assert [await each for each in asyncio.as_completed([quick])] == [1]
        assert await asyncio.gather(agents[0].remote(1, "echo", 4), agents[1].keep(5)) == [4, 5]
        with pytest.raises(ZeroDivisionError):
            await agents[0].remote(1, "fail")

    asyncio.run(main(), debug=True)


def test_a_handler_may_return_any_standard_future(agents):
    async def main():
        loop = asyncio.get_running_loop()
        with standard.ThreadPoolExecutor(1) as pool:
            agents[1].serve(lambda number: pool.submit(divmod, 6, number), name="pooled")
            agents[1].serve(
                lambda: asyncio.run_coroutine_threadsafe(asyncio.sleep(0, "run"), loop), name="run"
            )
            assert (
                await agents[0].call_async(1, "pooled", 4) == (1, 2)
                and await agents[0].call_async(1, "run") == "run"
            )
            with pytest.raises(ZeroDivisionError):
                await agents[0].call_async(1, "pooled", 0)
        of_this_loop, cancelled = loop.create_future(), standard.Future()
        agents[1].serve(lambda: of_this_loop, name="of_this_loop")
        agents[1].serve(lambda: cancelled, name="cancelled")
        loop.call_later(0.01, of_this_loop.set_result, "set")
        assert await agents[0].call_async(1, "of_this_loop") == "set"
        cancelled.cancel()
        with pytest.raises(tc.RemoteError, match="CancelledError"):
            await agents[0].call_async(1, "cancelled")

    asyncio.run(main(), debug=True)


def test_async_with_keeps_the_loop_running_until_shutdown_ends():
    options = meeting()

    async def member(rank):
        agent = tc.ProcessGroupAgent(rank=rank, world_size=2, **options)
        agent.serve(asyncio.sleep, loop=asyncio.get_running_loop())
        async with agent:
            return agent.call_async(1 - rank, "sleep", 0.01, rank)

    async def main():
        return [each.result(0) for each in await asyncio.gather(member(0), member(1))]

    assert asyncio.run(main()) == [0, 1]


def test_cancelling_async_with_closes_the_agent():
    agent = tc.ProcessGroupAgent(rank=0, world_size=2, **meeting())
    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(agent.__aenter__(), 0.05))
    with pytest.raises(tc.UsageError, match="joins once"):
        agent.join()


def test_call_all_makes_no_call_if_a_peer_is_unknown(agents):
    for peers, cause in ([1, 7], "no rank 7"), ("worker1", "a list of peers"):
        with pytest.raises(tc.UsageError, match=cause):
            agents[0].call_all(peers, "echo", 0)
    assert agents[0].call_all([], "echo", 0) == [] and "echo" not in agents[0].stats().functions

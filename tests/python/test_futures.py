import asyncio
import queue
import threading
from functools import partial

import pytest
from support import WAIT_LIMIT, eventually, group, together

import tensorcall as tc


@pytest.fixture
def gate(pair):
    """Rank 1's "wait" returns True once this is set."""
    event = threading.Event()
    pair[1].serve(partial(event.wait, WAIT_LIMIT), name="wait")
    yield event
    event.set()


def test_a_call_that_times_out_raises_that_from_its_future(pair, gate):
    # This opens the connection, so the next call is sent before it can time out.
    pair[0].call(1, "echo", 0)
    future = pair[0].with_options(timeout=0.01).call_async(1, "wait")
    for each in future, future.then(bool):
        with pytest.raises(tc.TimeoutError, match="may have run"):
            each.result()


def test_a_wait_that_times_out_leaves_the_call_going(pair, gate):
    future = pair[0].call_async(1, "wait")
    assert not future.wait(0.01)
    assert not future.done()
    with pytest.raises(tc.TimeoutError, match="goes on"):
        future.result(timeout=0)
    gate.set()
    assert (future.result(), future.done(), future.exception()) == (True, True, None)


def test_every_thread_gets_the_same_result(pair):
    for _ in range(50):
        future = pair[0].call_async(1, "echo", [1])
        assert len({id(result) for result in together(*[future.result] * 3)}) == 1


def test_a_chain_passes_values_flattens_futures_and_skips_on_errors(pair):
    call = partial(pair[0].call_async, 1)
    assert call("echo", 1).then(lambda n: call("echo", n + 1)).then(str).result() == "2"
    skipped = []
    failed = call("echo", 0).then(lambda n: 1 / n).then(skipped.append)
    assert type(failed.exception()) is ZeroDivisionError
    assert type(call("missing").then(skipped.append).exception()) is tc.UnknownFunctionError
    assert not skipped


def test_a_long_chain_needs_no_deep_stack(pair, gate):
    future = pair[0].call_async(1, "wait")
    for _ in range(20_000):
        future = future.then(lambda n: n + 1)
    gate.set()
    assert future.result() == 20_001


def test_callbacks_run_on_the_agents_threads_and_one_that_fails_is_logged(pair, gate, caplog):
    future = pair[0].call_async(1, "wait")
    ran = queue.Queue()
    future.add_done_callback(lambda done: 1 / 0)
    future.add_done_callback(lambda done: ran.put((done.result(), threading.get_ident())))
    gate.set()
    result, thread = ran.get(timeout=WAIT_LIMIT)
    assert result
    assert thread != threading.get_ident()
    eventually(lambda: "ZeroDivisionError" in caplog.text)


def test_a_callback_may_wait_for_a_later_one(pair, gate):
    future = pair[0].call_async(1, "wait")
    steps = []
    steps += future.then(lambda _: steps[1].result()), future.then(str)
    gate.set()
    assert steps[0].result(WAIT_LIMIT) == "True"


def test_a_future_outlives_its_agent():
    with group() as (caller, _):
        future = caller.call_async(1, "echo", 1)
        future.wait()
    assert future.then(str).result(WAIT_LIMIT) == "1"


def test_awaiting_leaves_the_loop_free(pair, gate):
    async def main():
        waiting = pair[0].call_async(1, "wait")
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(waiting, 0.01)
        with pytest.raises(tc.UnknownFunctionError):
            await pair[0].call_async(1, "missing")
        echoes = await asyncio.gather(*(pair[0].call_async(1, "echo", n) for n in range(100)))
        asyncio.get_running_loop().call_soon(gate.set)
        return echoes, await waiting

    assert asyncio.run(main()) == (list(range(100)), True)


def test_more_coroutines_than_handler_threads_run_at_once():
    with group(max_running_handlers=2) as (caller, callee):
        arrived, everyone = [], asyncio.Event()

        @callee.serve
        async def meet(n):
            arrived.append(n)
            if len(arrived) == 300:
                everyone.set()
            await everyone.wait()
            return await callee.call_async(0, "echo", n)

        futures = [caller.call_async(1, "meet", n) for n in range(300)]
        assert [future.result() for future in futures] == list(range(300))


def test_a_coroutines_errors_arrive_like_any_others(pair):
    @pair[1].serve
    async def fail(how):
        await asyncio.sleep(0)
        raise {"value": ValueError("late"), "exit": SystemExit()}[how]

    with pytest.raises(tc.RemoteError, match="SystemExit"):
        pair[0].call(1, "fail", "exit")
    with pytest.raises(ValueError, match="late") as caught:
        pair[0].call(1, "fail", "value")
    assert "in fail" in caught.value.__cause__.traceback
    with pytest.raises(tc.WrongArgumentsError):
        pair[0].call(1, "fail")


def test_coroutines_can_run_on_the_programs_own_loop(pair):
    async def main():
        mine = asyncio.get_running_loop()

        @pair[1].serve(loop=mine)
        async def where():
            return asyncio.get_running_loop() is mine

        return await pair[0].call_async(1, "where")

    assert asyncio.run(main())
    with pytest.raises(RuntimeError, match="loop is closed"):
        pair[0].call(1, "where")


def test_a_serial_coroutine_keeps_its_turn_until_it_ends(pair):
    log = []

    @pair[1].serve(serial=True)
    async def record(n):
        log.append(n)
        await asyncio.sleep(0.001)
        log.append(n)

    for future in [pair[0].call_async(1, "record", n) for n in range(20)]:
        future.result()
    assert log == [n for n in range(20) for _ in range(2)]


def test_shutdown_waits_for_the_coroutine_of_a_one_way_call(pair):
    ended = []

    @pair[1].serve
    async def slow():
        await asyncio.sleep(0.2)
        ended.append(await pair[1].call_async(0, "echo", "done"))

    pair[0].send(1, "slow")
    together(*(agent.shutdown for agent in pair))
    assert ended == ["done"]


def test_a_handler_may_return_a_future(pair):
    pair[1].serve(lambda function: pair[1].call_async(0, function, 5), name="forward")
    assert pair[0].call(1, "forward", "echo") == 5
    with pytest.raises(tc.RemoteError, match="UnknownFunctionError"):
        pair[0].call(1, "forward", "missing")


def test_blocking_calls_nest_past_the_cap_on_handlers():
    with group(max_running_handlers=2) as agents:
        for agent in agents:
            agent.serve(lambda n, me=agent: n and 1 + me.call(1 - me.rank, "down", n - 1), name="down")
        assert agents[0].call(1, "down", 200) == 200


def test_awaiting_needs_no_free_handler():
    with group(max_running_handlers=1) as (first, second):
        started, gate = threading.Event(), threading.Event()
        first.serve(lambda: started.set() or gate.wait(WAIT_LIMIT), name="block")
        blocked = second.call_async(0, "block")
        started.wait(WAIT_LIMIT)

        async def main():
            future = first.call_async(1, "echo", 1)
            future.add_done_callback(str)
            return await future

        assert asyncio.run(main()) == 1
        gate.set()
        assert blocked.result()

        @second.serve(serial=True)
        async def forward():
            return second.call_async(1, "echo", 2)

        assert first.call(1, "forward") == 2

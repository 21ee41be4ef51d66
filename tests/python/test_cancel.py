"""Cancelling, what a handler knows of its call, nested deadlines, and whether a failed call may have run."""

import asyncio
import concurrent.futures
import copy
import pickle
import queue
import threading
from dataclasses import dataclass

import numpy as np
import pytest
from support import WAIT_LIMIT, eventually, group

import tensorcall as tc


@pytest.fixture
def gate():
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def calls(pair, gate):
    """Rank 1's "wait" puts its call here, and returns True once the gate opens."""
    served = queue.Queue()
    pair[1].serve(lambda: served.put(tc.current_call()) or gate.wait(WAIT_LIMIT), name="wait")
    return lambda: served.get(timeout=WAIT_LIMIT)


def error_of(function, *args):
    with pytest.raises(Exception) as caught:
        function(*args)
    return caught.value


def test_cancelling_ends_the_call_and_its_handler_sees_that(pair, calls):
    future = pair[0].call_async(1, "wait")
    served = calls()
    assert (served.cancelled, future.cancelled()) == (False, False)
    assert future.cancel()
    assert (future.done(), future.cancelled(), future.cancel()) == (True, True, False)
    for take in future.result, future.exception, lambda: asyncio.run(asyncio.wait_for(future, None)):
        error = error_of(take)
        assert (type(error), error.may_have_run) == (tc.CancelledError, True)
    assert isinstance(error, concurrent.futures.CancelledError)
    eventually(lambda: served.cancelled)


def test_a_call_that_has_ended_keeps_its_result(pair):
    future = pair[0].call_async(1, "echo", 1)
    future.wait()
    assert (future.cancel(), future.cancelled(), future.result()) == (False, False, 1)


def test_a_call_that_is_cancelled_in_the_backlog_never_runs(gate):
    with group(credit_bytes=1) as (caller, callee):
        ran = []
        callee.serve(lambda n: gate.wait(WAIT_LIMIT) and ran.append(n), name="record", serial=True)
        futures = [caller.call_async(1, "record", n) for n in range(4)]
        assert futures[2].cancel()
        assert not error_of(futures[2].result).may_have_run
        gate.set()
        futures[3].result()
        assert ran == [0, 1, 3]


def test_cancelling_a_step_cancels_the_call_that_its_chain_waits_for(pair, calls):
    skipped = []
    first = pair[0].call_async(1, "wait")
    last = first.then(skipped.append).then(skipped.append)
    assert (last.cancel(), last.cancelled(), first.cancelled()) == (True, True, True)
    assert not skipped


def test_cancelling_reaches_a_call_that_a_step_has_made(pair, calls):
    last = pair[0].call_async(1, "echo", 1).then(lambda _: pair[0].call_async(1, "wait")).then(str)
    served = calls()
    eventually(last.cancel)
    assert last.cancelled()
    eventually(lambda: served.cancelled)


def test_a_cancelled_call_leaves_its_destination_alone(pair, gate):
    pair[1].serve(lambda: gate.wait(WAIT_LIMIT) and np.ones(3), name="ones", serial=True)
    destination = np.zeros(3)
    assert pair[0].with_options(into=destination).call_async(1, "ones").cancel()
    gate.set()
    pair[0].call(1, "ones")
    assert not destination.any()


def test_cancelling_a_waiter_leaves_the_call_to_its_future(pair, calls):
    async def main():
        future = pair[0].with_options(timeout=None).call_async(1, "wait")
        served = await asyncio.to_thread(calls)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(future, 0.01)
        assert await pair[0].call_async(1, "echo", 1) == 1
        assert (future.done(), served.cancelled) == (False, False)
        assert future.cancel()
        await asyncio.to_thread(eventually, lambda: served.cancelled)

    asyncio.run(main())


def test_a_handler_knows_its_caller_and_its_deadline(pair):
    def describe():
        call = tc.current_call()
        return call.caller, call.remaining, call.cancelled

    async def after_an_await():
        await asyncio.sleep(0)
        return describe()

    async def in_a_thread():
        return await asyncio.to_thread(describe)

    for function in describe, after_an_await, in_a_thread:
        pair[1].serve(function)
        assert pair[1].with_options(timeout=None).call(1, function.__name__) == (1, None, False)
        caller, remaining, cancelled = pair[0].with_options(timeout=1000).call(1, function.__name__)
        assert (caller, remaining, cancelled) == (0, pytest.approx(1000, abs=WAIT_LIMIT), False)


def test_coroutines_that_interleave_each_keep_their_own_call(pair):
    arrived, everyone = [], asyncio.Event()

    @pair[1].serve
    async def meet():
        arrived.append(None)
        if len(arrived) == 5:
            everyone.set()
        await everyone.wait()
        return round(tc.current_call().remaining / 1000)

    futures = [pair[0].with_options(timeout=1000 * n).call_async(1, "meet") for n in range(1, 6)]
    assert [future.result() for future in futures] == [1, 2, 3, 4, 5]


def test_there_is_no_current_call_outside_a_handler(pair):
    for ask in tc.current_call, pair[1].call_async(1, "echo", 1).then(lambda _: tc.current_call()).result:
        with pytest.raises(tc.UsageError, match="no call is being served"):
            ask()


@pytest.mark.parametrize("coroutine", [False, True])
def test_a_deadline_carries_into_blocking_calls_unless_they_ask_for_none(pair, coroutine):
    pair[0].serve(lambda: tc.current_call().remaining, name="remaining")

    def nested():
        callers = pair[1], pair[1].with_options(timeout=5000), pair[1].with_options(timeout=None)
        return [caller.call(0, "remaining") for caller in callers]

    async def in_a_thread():
        return await asyncio.to_thread(nested)

    pair[1].serve(in_a_thread if coroutine else nested, name="nested")
    default, longer, none = pair[0].with_options(timeout=30).call(1, "nested")
    assert (default < 31, longer < 31, none) == (True, True, None)


def test_a_dropped_coroutine_fails_its_call_though_that_is_kept(pair):
    loop, kept = asyncio.new_event_loop(), []

    class Never:
        def __await__(self):
            yield

    pair[1].serve(lambda: kept.append(tc.current_call()) or Never(), name="never", loop=loop)
    future = pair[0].with_options(timeout=None).call_async(1, "never")
    eventually(lambda: loop._ready)
    loop.close()
    assert "dropped before it answered" in str(future.exception(WAIT_LIMIT))
    assert kept[0].caller == 0


@dataclass
class Unlisted:
    pass


def fail(error):
    raise {"key": KeyError("k"), "exit": SystemExit(), "unicode": UnicodeDecodeError("a", b"a", 0, 1, "")}[
        error
    ]


@pytest.mark.parametrize(
    ("call", "kind", "may_have_run"),
    [
        (lambda agent: agent.call(7, "echo"), tc.UsageError, False),
        (lambda agent: agent.call(1, "missing"), tc.UnknownFunctionError, False),
        (lambda agent: agent.call(1, "echo"), tc.WrongArgumentsError, False),
        (lambda agent: agent.call(1, "echo", lambda: 0), tc.SerializationError, False),
        (lambda agent: agent.call(1, "echo", Unlisted()), tc.SerializationError, False),
        (lambda agent: agent.call(1, "unsendable"), tc.SerializationError, True),
        (lambda agent: agent.call(1, "Unlisted"), tc.SerializationError, True),
        (lambda agent: agent.with_options(into=np.ones(1)).call(1, "echo", 1), tc.SerializationError, True),
        (lambda agent: agent.call(1, "fail", "exit"), tc.RemoteError, True),
        (lambda agent: agent.call(1, "fail", "key"), KeyError, True),
        (lambda agent: agent.call(1, "fail", "unicode"), UnicodeDecodeError, True),
        (lambda agent: agent.with_options(timeout=0.05).call(1, "wait"), tc.TimeoutError, True),
        (lambda agent: agent.call_async(1, "wait").result(0), tc.TimeoutError, True),
    ],
)
def test_an_error_and_its_copies_say_whether_the_handler_may_have_run(pair, calls, call, kind, may_have_run):
    pair[1].serve(threading.Lock, name="unsendable")
    pair[1].serve(Unlisted)
    pair[1].serve(fail)
    pair[0].call(1, "echo", 1)
    error = error_of(call, pair[0])
    for each in error, copy.copy(error), copy.deepcopy(error), pickle.loads(pickle.dumps(error)):
        assert isinstance(each, kind)
        assert (each.may_have_run, str(each)) == (may_have_run, str(error))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"attempts": 0}, "attempts is 0"),
        ({"attempts": 2.5}, "whole number"),
        ({"attempts": 2**31}, "whole number"),
        ({"backoff": -1}, "backoff is -1"),
        ({"max_backoff": float("nan")}, "max_backoff is nan"),
        ({"backoff": 6}, "max_backoff is only 5"),
        ({"idempotent": "no"}, "True or False"),
    ],
)
def test_a_bad_retry_is_named(fields, cause):
    with pytest.raises(tc.UsageError, match=cause):
        tc.Retry(**fields)

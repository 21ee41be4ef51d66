"""Generators, plain and async, as streams."""

import asyncio
import itertools
import signal
import threading
import time

import numpy as np
import pytest
import torch
from support import (
    WAIT_LIMIT,
    eventually,
    group,
    joined,
    meeting,
    output_of,
    program,
    together,
    with_short_timeout,
    worker,
)

import tensorcall as tc


@pytest.fixture(params=["shm", "tcp"])
def agents(request):
    with group(transports=[request.param]) as agents:
        yield agents


@pytest.fixture(params=["plain", "async"])
def serve(request, agents):
    """Serves a generator function as `items`, or an async one around it."""

    def as_async(function):
        async def items(*args):
            inner = function(*args)
            try:
                for item in inner:
                    yield item
            finally:
                inner.close()

        return items

    wrap = as_async if request.param == "async" else lambda function: function
    return lambda function, **options: agents[1].serve(wrap(function), name="items", **options)


class Endless:
    def __init__(self):
        self.made = 0
        self.closed = threading.Event()

    def items(self):
        try:
            for self.made in itertools.count(1):
                yield self.made
        finally:
            self.closed.set()


def test_items_come_in_order_and_as_they_were_yielded(agents, serve):
    @serve
    def items(count, size):
        scratch = torch.zeros(size)
        for number in range(count):
            yield {"number": number, "tensor": scratch.fill_(number), "array": scratch.numpy()}
            yield None

    for count, size in (3000, 2), (8, 1 << 20), (0, 0):
        got = list(agents[0].stream(1, "items", count, size))
        assert [each["number"] for each in got[::2]] == list(range(count)) and not any(got[1::2])
        assert all(
            (each["tensor"] == each["number"]).all() and each["array"][-1] == each["number"]
            for each in got[::2]
        )


def test_errors_come_in_their_place_and_end_the_stream(agents, serve):
    @serve
    def items(fault):
        yield from (0, 1)
        yield {"raise": lambda: 1 / 0, "unsendable": threading.Lock, "refused": Endless}[fault]()
        yield 3

    Endless.__getstate__ = lambda self: {}
    for fault, error in (
        ("raise", ZeroDivisionError),
        ("unsendable", tc.SerializationError),
        ("refused", tc.SerializationError),
    ):
        stream = agents[0].stream(1, "items", fault)
        assert (next(stream), next(stream)) == (0, 1)
        with pytest.raises(error):
            next(stream)
        assert list(stream) == []
    with pytest.raises(tc.WrongArgumentsError, match="only `stream`"):
        agents[0].call(1, "items", "raise")
    with pytest.raises(tc.SerializationError, match="no generator"):
        next(agents[0].stream(1, "echo", [1]))


@pytest.mark.parametrize("stop", ["close", "with", "drop", "leave"])
def test_the_consumer_paces_the_generator_and_stops_it(agents, serve, stop):
    source = Endless()
    serve(source.items)
    stream = agents[0].stream(1, "items")
    eventually(lambda: source.made == 16)
    time.sleep(0.02)
    assert source.made == 16 and next(stream) == 1
    if stop == "with":
        with stream:
            pass
    elif stop == "drop":
        del stream
    else:
        (stream if stop == "close" else agents[0]).close()
    assert source.closed.wait(WAIT_LIMIT)


def test_a_generator_that_awaits_is_cancelled_when_its_consumer_stops(agents):
    closed = threading.Event()

    @agents[1].serve
    async def waits():
        try:
            yield 0
            await asyncio.Event().wait()
        finally:
            closed.set()

    with agents[0].stream(1, "waits") as stream:
        assert next(stream) == 0
    assert closed.wait(WAIT_LIMIT)


def test_async_for_leaves_the_loop_free_and_loses_nothing_to_a_timeout(agents):
    may_go = threading.Event()

    @agents[1].serve
    def items():
        may_go.wait()
        yield from range(2000)

    async def main():
        async with agents[0].stream(1, "items") as stream:
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(anext(stream), 0.01)
            may_go.set()
            return [item async for item in stream]

    assert asyncio.run(main()) == list(range(2000))


def test_an_async_generator_that_never_awaits_shares_its_loop(agents):
    @agents[1].serve
    async def endless():
        while True:
            yield 0

    @agents[1].serve
    async def ping():
        return "pong"

    with agents[0].stream(1, "endless") as stream:
        answer = agents[0].call_async(1, "ping")
        next(item for item in stream if answer.done())


def test_threads_may_share_a_stream(agents, serve):
    serve(lambda: (number for number in range(4000)))
    stream = agents[0].stream(1, "items")
    assert sorted(itertools.chain(*together(*[lambda: list(stream)] * 3))) == list(range(4000))


def test_a_paused_generator_keeps_its_modes_and_gives_up_its_turn(agents, serve):
    def items():
        with torch.no_grad():
            for _ in range(100):
                yield torch.is_grad_enabled()

    serve(items, serial="model")
    agents[1].serve(torch.is_grad_enabled, serial="model")
    stream = agents[0].stream(1, "items")
    assert agents[0].call(1, "is_grad_enabled")
    assert list(stream) == [False] * 100


def test_any_iterator_will_do_and_each_item_may_go_into_a_tensor(agents):
    agents[1].serve(lambda: map(np.ones(2).__mul__, range(3)), name="items")
    target = np.zeros(2)
    assert [(item is target, item[0]) for item in agents[0].with_options(into=target).stream(1, "items")] == [
        (True, n) for n in range(3)
    ]


def test_a_stream_counts_as_one_call_and_passes_through_a_generator(agents):
    agents[0].serve(lambda: (yield from range(50)), name="source")
    agents[1].serve(lambda: (yield from agents[1].stream(0, "source")), name="relay")
    assert sum(agents[0].stream(1, "relay")) == 1225
    made = agents[0].stats().functions["relay"].made
    assert (made.calls, made.errors, made.in_flight) == (1, 0, 0)


def test_a_killed_producer_ends_the_stream_after_its_items():
    options = meeting()
    source = "agent.serve(lambda: (yield 1) or threading.Event().wait(), name='one')"
    with (
        worker(options, source, rank=1, world_size=2) as process,
        joined(options, rank=0, world_size=2) as agent,
    ):
        stream = agent.stream(1, "one")
        assert next(stream) == 1
        process.kill()
        with pytest.raises(tc.PeerLostError):
            next(stream)


def test_ctrl_c_ends_the_wait_and_open_streams_do_not_hold_up_exit():
    source = """
        import itertools, threading, tensorcall as tc
        agent, may_go = tc.ProcessGroupAgent(), threading.Event()
        agent.serve(lambda: (may_go.wait() and number for number in itertools.count()), name="items")
        agent.join()
        stream = agent.stream(0, "items")
        try:
            print("waiting")
            next(stream)
        except KeyboardInterrupt:
            may_go.set()
        print(next(stream))
    """
    with program(source) as process:
        assert process.stdout.readline() == "waiting\n"
        process.send_signal(signal.SIGINT)
        assert output_of(process) == "0\n"


def test_a_stream_that_its_callee_cuts_short_ends_with_an_error(agents, serve):
    serve(Endless().items)
    stream = agents[0].stream(1, "items")
    next(stream)

    def consume():
        with pytest.raises(tc.PeerLostError):
            list(stream)

    together(consume, agents[1].close)


def test_a_generator_that_never_pauses_lets_other_calls_have_its_turn(agents):
    queued, stopped = threading.Event(), threading.Event()
    agents[1].serve(stopped.set, name="stop", serial="shared")

    @agents[1].serve(serial="shared")
    def items():
        yield False
        queued.wait(WAIT_LIMIT)
        for _ in range(10):  # fewer than it may run ahead
            yield stopped.wait(0.05)

    stream = agents[0].stream(1, "items")
    next(stream)
    agents[0].send(1, "stop")
    # Requests are read in order, so `stop` is now in line for the turn.
    agents[0].call(1, "echo", 0)
    queued.set()
    assert list(stream)[-1] is True


def test_a_coroutine_may_return_the_generator(agents):
    @agents[1].serve
    async def items(is_async):
        async def counting():
            for number in range(40):
                yield number

        return counting() if is_async else (number for number in range(40))

    assert [list(agents[0].stream(1, "items", each)) for each in (False, True)] == [list(range(40))] * 2


def test_one_caller_has_a_limited_number_of_streams():
    with group() as (consumer, producer):

        @producer.serve
        async def events():
            yield 1
            await asyncio.Event().wait()

        streams = [consumer.stream(1, "events") for _ in range(1024)]
        assert sum(map(next, streams)) == 1024
        with pytest.raises(tc.OverloadedError, match="1024 streams"):
            next(consumer.stream(1, "events"))
        streams.clear()


@pytest.mark.parametrize("elastic", [False, True])
def test_a_forgotten_stream_does_not_hold_up_shutdown(elastic):
    async def events():
        yield 1
        await asyncio.Event().wait()

    def attempt(timeout):
        with group(call_timeout=timeout, elastic=elastic) as agents:
            agents[1].serve(events)
            stream = agents[0].stream(1, "events")
            next(stream)
            together(*[lambda agent=agent: agent.shutdown(WAIT_LIMIT) for agent in agents[elastic:]])
            with pytest.raises(tc.TimeoutError):
                next(stream)

    with_short_timeout(attempt)

"""A reply holds what its tensors held when the handler returned."""

import asyncio
import collections
import os
import signal
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from captures import LARGE, ZEROS, Box, holds, leaves
from support import WAIT_LIMIT, eventually, group, joined, meeting, together, worker

import tensorcall as tc


@pytest.fixture(params=["shm", "tcp"])
def agents(request):
    with group(allow=[Box], transports=[request.param]) as members:
        yield members


def answered_later(agent, function):
    """A future of what `function` returns, which runs once a handler has returned that future."""
    steps = []
    waited = agent.call_async(0, "echo", 0).then(lambda _: eventually(lambda: steps and steps[0]._captures))
    steps.append(waited.then(function))
    return steps[0]


@pytest.fixture
def no_forced_switches():
    """Python may otherwise change threads between the end of a `with` block and the return."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(WAIT_LIMIT)
    yield
    sys.setswitchinterval(before)


@pytest.mark.usefixtures("no_forced_switches")
@pytest.mark.parametrize("kind", ZEROS)
@pytest.mark.parametrize("style", ["plain", "async", "then", "pickled", "serial", "serial async"])
def test_what_is_returned_under_a_lock_is_one_version(agents, kind, style):
    caller, server = agents
    weights, lock, done = {name: ZEROS[kind]() for name in "ab"}, threading.Lock(), threading.Event()

    def get(_=None):
        with lock:
            return Box(weights) if style == "pickled" else weights

    async def get_later(_):
        return get()

    def get_then(_):
        return answered_later(server, get)

    def train():
        views = [np.from_dlpack(each) for each in weights.values()]
        while not done.wait(0.0001):
            with lock:
                for view in views:
                    view += 1

    def versions():
        seen = []

        def has_seen_changes():
            seen.append(set(np.unique(leaves(caller.call(1, "get", torch.ones(1))))))
            return seen[-1] != seen[0]

        try:
            for _ in range(14):
                has_seen_changes()
            eventually(has_seen_changes)
            return seen
        finally:
            done.set()

    handler = {"async": get_later, "serial async": get_later, "then": get_then}.get(style, get)
    server.serve(handler, name="get", serial="serial" in style)
    _, seen = together(train, versions)
    assert {len(each) for each in seen} == {1}


def test_a_handlers_variables_are_gone_and_its_bytearray_is_free_before_its_reply_leaves(agents):
    caller, server = agents
    lock, buffer, replies = threading.Lock(), bytearray(LARGE), []

    def sent():
        buffer.append(0)
        replies.append(server.stats(0).sent.wire_bytes)

    def get():
        with lock:
            temporary = Box(None)
            weakref.finalize(temporary, sent)
            return buffer

    server.serve(get)
    before = server.stats(0).sent.wire_bytes
    assert len(caller.call(1, "get")) == LARGE
    assert replies[0] - before < LARGE <= server.stats(0).sent.wire_bytes - before


class Server:
    """Freeing a tensor lets other threads run. Here, freeing a variable does what one of those might."""

    def __init__(self):
        self.weights, self.lock = np.zeros(4), threading.Lock()

    def get(self, _):
        with self.lock:
            temporary = Box(None)
            weakref.finalize(temporary, self.weights.fill, 1)
            return self.weights

    async def get_later(self, _):
        temporary = Box(None)
        weakref.finalize(temporary, self.weights.fill, 1)
        return self.weights


@pytest.mark.parametrize("style", ["method", "decorated", "async", "then"])
def test_a_result_is_copied_before_its_handlers_variables_are_freed(pair, style):
    server = Server()

    def get_then(_):
        return answered_later(pair[1], server.get)

    handlers = {"decorated": torch.no_grad()(server.get), "async": server.get_later, "then": get_then}
    pair[1].serve(handlers.get(style, server.get), name="get")
    assert holds(pair[0].call(1, "get", None), 0)
    eventually(lambda: holds(server.weights, 1))


def test_a_write_to_the_other_half_of_a_double_buffer_fails_no_call(pair):
    buffers, done = torch.zeros(2, LARGE // 4), threading.Event()

    def fill():
        while not done.is_set():
            buffers[1, :8].add_(1)

    def read():
        try:
            return all(holds(pair[0].call(1, "get"), 0) for _ in range(30))
        finally:
            done.set()

    pair[1].serve(lambda: buffers[0], name="get")
    assert together(fill, read)[1]


def test_a_finished_future_keeps_nothing_of_the_calls_that_it_answers(pair):
    step = pair[1].call_async(0, "echo", 1).then(lambda one: one)
    step.result()
    pair[1].serve(lambda: step, name="get")
    assert [pair[0].call(1, "get") for _ in range(3)] == [1] * 3
    assert not step._captures


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_replies_for_a_frozen_caller_are_bounded_and_it_is_told(transport):
    source = """
        import signal
        @agent.serve
        def ask():
            futures = [agent.call_async(1, "later") for _ in range(6)]
            agent.call(1, "all_started")
            os.kill(os.getpid(), signal.SIGSTOP)
            errors = [future.exception() for future in futures]
            outcomes = [error and (type(error).__name__, error.may_have_run) for error in errors]
            return outcomes, len(agent.call(1, "later"))
    """
    options, weights = meeting(), np.ones(12 << 20, np.uint8)
    bounds = {"transports": [transport], "credit_bytes": 16 << 20, "backlog_bytes": 4 << 20}
    started, frozen = [], threading.Event()

    async def later():
        started.append(None)
        await asyncio.to_thread(frozen.wait, WAIT_LIMIT)
        return weights

    with (
        worker(options, source, rank=0, world_size=2, **bounds) as caller,
        joined(options, rank=1, world_size=2, **bounds) as server,
    ):
        server.serve(later)
        server.serve(lambda: eventually(lambda: len(started) == 6), name="all_started")
        asked = server.call_async(0, "ask")
        os.waitpid(caller.pid, os.WUNTRACED)
        frozen.set()
        eventually(lambda: server.stats(0).served.in_flight == 0)
        # The last refusal is counted before its copy is freed.
        eventually(lambda: server.stats().held_bytes <= 25 << 20)
        caller.send_signal(signal.SIGCONT)
        outcomes, size = asked.result()
    assert collections.Counter(outcomes) == {None: 2, ("OverloadedError", True): 4}
    assert size == weights.size


@pytest.mark.parametrize("wrap", [lambda weights: weights, Box], ids=["plain", "pickled"])
def test_the_copies_for_calls_that_one_future_answers_are_bounded(wrap):
    weights, held = np.ones(LARGE, np.uint8), []
    with group(transports=["tcp"], allow=[Box], credit_bytes=LARGE, backlog_bytes=2 * LARGE + 4096) as (
        caller,
        server,
    ):
        waited = server.call_async(0, "echo", 0).then(lambda _: eventually(lambda: len(held) == 8))
        step = waited.then(lambda _: eventually(lambda: len(step._captures) == 8) or wrap(weights))
        server.serve(lambda: held.append(None) or step, name="get")
        futures = [caller.call_async(1, "get") for _ in range(8)]
        kinds = collections.Counter(type(future.exception()) for future in futures)
        assert kinds == {type(None): 3, tc.OverloadedError: 5}
        assert holds(caller.call(1, "get"), 1)


def test_conjugate_negative_and_inference_tensors_are_results_like_any_other(agents):
    numbers = torch.randn(LARGE // 8, dtype=torch.complex64)
    with torch.inference_mode():
        inferred = torch.randn(LARGE // 4)
    views = [numbers.conj(), numbers.conj().imag, torch._neg_view(inferred.clone()), inferred]
    agents[1].serve(lambda: [*views, tc.give(agents[1].allocate(LARGE, torch.uint8).zero_())], name="views")
    *arrived, gift = agents[0].call(1, "views")
    assert all(map(torch.equal, arrived, views))
    assert holds(gift, 0)


kept_array, kept_tensor = np.ones(LARGE, np.uint8), torch.ones(LARGE, dtype=torch.uint8)
stash = []


def fresh_in_a_block(x):
    with torch.no_grad():
        y = x + 1
        return y  # noqa: RET504 - a variable holds it


async def fresh_later(x):
    y = x + 1
    return y  # noqa: RET504 - a variable holds it


@pytest.mark.parametrize(
    ("handler", "is_copied"),
    [
        pytest.param(lambda x: x, False, id="its argument"),
        pytest.param(lambda x: x + 1, False, id="a new tensor"),
        pytest.param(lambda x: {"y": [kept_array + 1]}, False, id="a new array"),
        pytest.param(lambda x: (kept_array + 1).reshape(2, -1), False, id="the only view of one"),
        pytest.param(fresh_in_a_block, False, id="a variable's new tensor"),
        pytest.param(fresh_later, False, id="a coroutine's new tensor"),
        pytest.param(lambda x: tc.borrow(kept_tensor), False, id="borrowed"),
        pytest.param(lambda x: kept_tensor, True, id="a kept tensor"),
        pytest.param(lambda x: kept_array, True, id="a kept array"),
        pytest.param(lambda x: kept_tensor.detach(), True, id="an alias"),
        pytest.param(lambda x: kept_array[:], True, id="a view"),
        pytest.param(lambda x: kept_tensor.numpy(), True, id="an array on a tensor"),
        pytest.param(lambda x: torch.from_numpy(kept_array), True, id="a tensor on an array"),
        pytest.param(lambda x: (x + 1).share_memory_(), True, id="shared memory"),
        pytest.param(lambda x: stash.append(x) or x, True, id="an argument that is kept"),
        pytest.param(lambda x: stash.append(x.untyped_storage()) or x, True, id="its storage"),
        pytest.param(lambda x: stash.append(x.numpy()) or x, True, id="an array on it"),
        pytest.param(lambda x: stash.append([x + 1]) or stash[-1], True, id="a list that is kept"),
        pytest.param(lambda x: stash.append(x + 1) or {"y": stash[-1]}, True, id="in a new dict"),
    ],
)
def test_a_result_is_copied_only_if_others_can_reach_it(handler, is_copied):
    """The pool shows it: the argument takes one tensor's room there, and a copy another."""
    with group(transports=["tcp"]) as (caller, callee):
        callee.serve(handler, name="answer")
        caller.call(1, "answer", kept_tensor)
        eventually(lambda: callee.stats(0).served.in_flight == callee.stats().running_handlers == 0)
        stats = callee.stats()
        assert stats.held_bytes + stats.host_pool_bytes == (2 if is_copied else 1) * LARGE
    stash.clear()


def test_a_serial_result_is_not_copied_and_is_one_version():
    weights = np.zeros(LARGE, np.uint8)
    with group(transports=["tcp"]) as (caller, server):
        server.serve(lambda: np.add(weights, 1, out=weights), name="step", serial=True)
        futures = [caller.call_async(1, "step") for _ in range(10)]
        assert all(holds(future.result(), step) for step, future in enumerate(futures, 1))
        assert server.stats().held_bytes + server.stats().host_pool_bytes == 0


def test_fetch_waits_for_a_serial_function_on_its_value(agents):
    caller, owner = agents
    half_done, go_on = threading.Event(), threading.Event()

    @owner.serve(serial=True)
    async def update(weights):
        weights["a"] += 1
        half_done.set()
        await asyncio.to_thread(go_on.wait, WAIT_LIMIT)
        weights["b"] += 1

    busy, other = (caller.remote(1, "echo", {"a": torch.zeros(2), "b": torch.zeros(2)}) for _ in range(2))
    caller.send(busy, "update")
    assert half_done.wait(WAIT_LIMIT)
    fetched = caller.fetch_async(busy)
    assert holds(caller.fetch(other), 0)
    assert not fetched.done()
    go_on.set()
    assert holds(fetched.result(), 1)

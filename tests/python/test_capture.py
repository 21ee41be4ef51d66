"""A message holds what its tensors held when the call was made."""

import asyncio
import contextlib
import gc
import random
import threading
import weakref

import numpy as np
import pytest
import torch
from captures import LARGE, LINKS, Box, holds, leaves
from support import WAIT_LIMIT, eventually, group, together

import tensorcall as tc

# The bytes at which a message takes another path.
THRESHOLDS = [8, 256, 2 << 10, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 1088 << 10, 6 << 20]


class Messages:
    """Random messages whose elements are all one mark, and random ways to spoil them."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def make(self, mark):
        parts = [self._leaf(mark) for _ in range(self.random.choice([1, 1, 2, 3]))]
        named = {str(index): part for index, part in enumerate(parts)}
        return self.random.choice([parts[0], parts, tuple(parts), named, named, Box(parts)])

    def _leaf(self, mark):
        size = max(1, self.random.choice(THRESHOLDS) + self.random.randint(-64, 64))
        match self.random.choice(["tensor"] * 5 + ["array", "rows", "gaps", "bytearray"]):
            case "tensor":
                return torch.full((size,), mark, dtype=torch.uint8)
            case "array":
                return np.full(size, mark, np.uint8)
            case "rows":
                return torch.full((size // 2048 + 1, 3000), mark, dtype=torch.uint8)[:, :2048]
            case "gaps":
                return np.full(2 * size, mark, np.uint8)[::2]
        return bytearray([mark]) * size

    def spoil(self, value):
        for leaf in leaves(value):
            np.from_dlpack(leaf).fill(0) if isinstance(leaf, torch.Tensor) else np.asarray(leaf).fill(0)
            if isinstance(leaf, torch.Tensor) and leaf.untyped_storage().resizable():
                leaf.untyped_storage().resize_(self.random.choice([0, 2 * leaf.untyped_storage().nbytes()]))


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("seed", range(2))
def test_no_byte_is_wrong_whatever_becomes_of_the_tensors(link, seed):
    """Little credit makes calls wait in the backlog. The receiver keeps some tensors, and writes to the
    rest."""
    messages, wrong, kept, results = Messages(seed), [], [], {}
    choices = random.Random(seed)

    def check(value, mark):
        if not holds(value, mark):
            wrong.append(mark)
        for leaf in leaves(value):
            if choices.random() < 0.2:
                kept.append((leaf, mark))
            else:
                messages.spoil(leaf)
        return mark

    async def later(mark):
        await asyncio.sleep(0)
        return results[mark]

    with group(credit_bytes=2 << 20, allow=[Box], **LINKS[link]) as (caller, callee):
        callee.serve(check)
        callee.serve(later)
        callee.serve(lambda mark: results[mark], name="plain")
        callee.serve(lambda mark: callee.call_async(0, "echo", mark).then(results.get), name="deferred")
        retrying = caller.with_options(retry=tc.Retry(idempotent=True))
        waits = []

        def encoded(value, mark):
            message = caller.encode(value, mark)
            messages.spoil(value)
            waits.extend(caller.call_async(peer, "check", message).result for peer in (1, 1))

        def remote(value, mark):
            reference = caller.remote(1, "check", value, mark)
            waits.append(lambda: caller.fetch(reference))

        def reply(function, start=None):
            def replied():
                counts = callee.stats().functions.get(function)
                return counts and counts.served.sent.payload_bytes

            def ask(value, mark):
                results[mark] = value
                before = replied() or 0
                future = start(mark) if start else caller.call_async(1, function, mark)
                # The reply has been made, and a large one is still on its way.
                eventually(lambda: (replied() or 0) > before)
                waits.append(lambda: check(future.result(), mark))

            return lambda value, mark: (settle(), ask(value, mark))

        def collective(value, mark):
            got = together(
                lambda: (caller.broadcast(value), messages.spoil(value)), lambda: callee.broadcast(None)
            )
            check(got[1], mark)

        def settle():
            while waits:
                waits.pop()()
            eventually(lambda: callee.stats(0).served.in_flight == 0)

        styles = [
            lambda value, mark: caller.call(1, "check", value, mark),
            lambda value, mark: waits.append(caller.call_async(1, "check", value, mark).result),
            lambda value, mark: waits.append(caller.call_async(1, "check", mark=mark, value=value).result),
            lambda value, mark: waits.append(retrying.call_async(1, "check", value, mark).result),
            lambda value, mark: caller.send(1, "check", value, mark),
            encoded,
            remote,
            collective,
            *map(reply, ["plain", "later", "deferred"]),
            reply("tensorcall:fetch", lambda mark: caller.fetch_async(caller.remote(1, "plain", mark))),
        ]
        for mark in range(1, 200):
            value = messages.make(mark)
            style = messages.random.choice(styles[:7] * 3 + styles[7:])
            style(value, mark)
            if style not in (encoded, collective):
                messages.spoil(value)
        settle()
        together(caller.shutdown, callee.shutdown)
    assert wrong == []
    assert len(kept) > 20
    assert [mark for leaf, mark in kept if not holds(leaf, mark)] == []


@pytest.fixture(params=["shm", "tcp"])
def agents(request):
    with group(allow=[Box], transports=[request.param]) as members:
        yield members


@contextlib.contextmanager
def stalled(**options):
    """An agent whose calls of `block` wait in its backlog until the block ends."""
    opened = threading.Event()
    with group(credit_bytes=1 << 20, **options) as (caller, callee):
        callee.serve(lambda value: opened.wait(WAIT_LIMIT) and value, name="block")
        caller.call(1, "echo", 0)
        blocked = [caller.call_async(1, "block", bytes(1 << 20)) for _ in range(2)]
        yield caller, opened.set
        opened.set()
        assert all(future.result() for future in blocked)


def test_copies_count_against_the_backlog_and_borrowed_tensors_take_none():
    weights = torch.zeros(LARGE, dtype=torch.uint8)
    with stalled(backlog_bytes=5 * LARGE) as (caller, release):
        before = caller.stats().held_bytes
        borrowed = [caller.call_async(1, "block", tc.borrow({"w": [weights], "step": 1})) for _ in range(2)]
        assert caller.stats().held_bytes == before
        copied = [caller.call_async(1, "block", weights) for _ in range(10)]
        assert caller.stats().held_bytes == before + 2 * LARGE
        assert isinstance(copied[2].exception(), tc.OverloadedError)
        weights += 1
        release()
        assert holds(borrowed[0].result()["w"], 1)
        assert holds(copied[0].result(), 0)


def test_borrow_keeps_the_structure_and_the_kinds(agents):
    model = torch.nn.Linear(2, 2)
    state = agents[0].call(1, "echo", tc.borrow(model.state_dict()))
    assert state._metadata == model.state_dict()._metadata
    model.load_state_dict(state)
    sparse, array, box = agents[0].call(1, "echo", tc.borrow((torch.eye(2).to_sparse(), np.ones(2), Box(1))))
    assert (sparse.is_sparse, type(array), box) == (True, np.ndarray, Box(1))
    assert agents[0].call(1, "echo", Box(tc.borrow(model.weight))).contents.requires_grad


def test_an_encoded_result_holds_the_values_that_it_was_made_of(agents):
    weights = torch.ones(LARGE)
    message = agents[1].encode({"w": weights})
    agents[1].serve(lambda: message, name="weights")
    weights.untyped_storage().resize_(0)
    for _ in range(2):
        assert holds(agents[0].call(1, "weights")["w"].add_(1), 2)


def test_copies_for_retries_are_bounded():
    gate, tensor = threading.Event(), np.zeros(1 << 20, np.uint8)
    with group(credit_bytes=4 << 20, backlog_bytes=4 << 20) as (caller, server):
        server.serve(lambda _: gate.wait(WAIT_LIMIT), name="block")
        retrying = caller.with_options(retry=tc.Retry(attempts=1000, max_backoff=0.1))
        futures = [retrying.call_async(1, "block", tensor) for _ in range(30)]
        borrowed = retrying.call_async(1, "block", tc.borrow(tensor))
        assert caller.stats().held_bytes <= 8 << 20
        for future in futures[8:]:
            with pytest.raises(tc.OverloadedError, match="may be retried hold"):
                future.result()
        gate.set()
        assert all(future.result() for future in (*futures[:7], borrowed))
        assert retrying.call_async(1, "block", tensor).result()


def fail(_):
    raise ValueError("no")


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("ending", ["failed", "unknown", "cancelled", "chained", "unreadable", "awaited"])
def test_a_future_that_has_failed_keeps_no_argument(pair, ending):
    caller, callee = pair
    callee.serve(fail)
    callee.serve(lambda _: Box(1), name="unreadable")
    callee.serve(lambda _: threading.Event().wait(1), name="cancelled")

    async def wait_for(future):
        with pytest.raises(ValueError, match="no"):
            await future

    def step():
        argument = np.ones(LARGE, np.uint8)
        function = "fail" if ending in ("failed", "chained", "awaited") else ending
        future = caller.call_async(1, function, tc.borrow(argument))
        if ending == "chained":
            future = future.then(len)
        if ending == "cancelled":
            future.cancel()
        if ending == "awaited":
            asyncio.run(wait_for(future))
        for _ in range(2):
            try:
                future.result()
            except (ValueError, tc.Error):
                continue
            pytest.fail("it has not failed")
        return weakref.ref(argument), future

    argument, future = step()
    eventually(lambda: argument() is None)
    assert future.done()

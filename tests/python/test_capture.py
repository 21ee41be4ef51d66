"""A message holds what its tensors held when the call was made, or when the handler returned."""

import asyncio
import collections
import contextlib
import gc
import random
import sys
import threading
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from support import PATIENCE, eventually, group, together

import tensorcall as tc

LINKS = {
    "shm": {"transports": ["shm"]},
    "tcp": {"transports": ["tcp"]},
    "tls": {"transports": ["tcp"], "tls": True},
}
LARGE = 4 << 20
# The bytes at which a message takes another path.
THRESHOLDS = [8, 256, 2 << 10, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 1088 << 10, 6 << 20]


@dataclass
class Box:
    contents: object


def leaves(value):
    if isinstance(value, Box):
        return leaves(value.contents)
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [leaf for item in items for leaf in leaves(item)]
    return [value]


def holds(value, mark):
    return all(len(leaf) and (np.asarray(leaf) == mark).all() for leaf in leaves(value))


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
    with group(allow=[Box], **LINKS[request.param]) as members:
        yield members


@contextlib.contextmanager
def stalled(**options):
    """An agent whose calls wait in its backlog until the block ends."""
    opened = threading.Event()
    with group(credit_bytes=1 << 20, **options) as (caller, callee):
        callee.serve(lambda _: opened.wait(PATIENCE), name="block")
        caller.call(1, "echo", 0)
        blocked = [caller.call_async(1, "block", bytes(1 << 20)) for _ in range(2)]
        yield caller, opened.set
        opened.set()
        assert all(future.result() for future in blocked)


def test_copies_count_against_the_backlog_and_borrowed_tensors_take_none():
    weights = torch.zeros(LARGE, dtype=torch.uint8)
    with stalled(backlog_bytes=5 * LARGE) as (caller, release):
        before = caller.stats().held_bytes
        borrowed = [caller.call_async(1, "echo", tc.borrow({"w": [weights], "step": 1})) for _ in range(2)]
        assert caller.stats().held_bytes == before
        copied = [caller.call_async(1, "echo", weights) for _ in range(10)]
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


def answered_later(agent, function):
    """A future of what `function` returns, which runs once a handler has returned that future."""
    steps = []
    waited = agent.call_async(0, "echo", 0).then(lambda _: eventually(lambda: steps and steps[0]._captures))
    steps.append(waited.then(function))
    return steps[0]


ZEROS = {
    "array": lambda: np.zeros(LARGE // 4, np.float32),
    "tensor": lambda: torch.zeros(LARGE // 4),
    "uint16": lambda: torch.zeros(LARGE // 2, dtype=torch.uint16),
}


@pytest.fixture
def no_forced_switches():
    """Python may otherwise change threads between the end of a `with` block and the return."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(PATIENCE)
    yield
    sys.setswitchinterval(before)


@pytest.mark.usefixtures("no_forced_switches")
@pytest.mark.parametrize("kind", ZEROS)
@pytest.mark.parametrize("style", ["plain", "async", "then", "pickled"])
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
        try:
            return [set(np.unique(leaves(caller.call(1, "get", torch.ones(1))))) for _ in range(15)]
        finally:
            done.set()

    server.serve({"async": get_later, "then": get_then}.get(style, get), name="get")
    _, seen = together(train, versions)
    assert {len(each) for each in seen} == {1}
    assert len(set.union(*seen)) > 1


class WritesWhenPickled:
    """As another thread could, since the interpreter may change threads in any Python code."""

    def __init__(self, *weights):
        self.weights = weights

    def __reduce__(self):
        for each in self.weights:
            each += 1
        return int, ()


Pair = collections.namedtuple("Pair", "first second")


@dataclass(frozen=True, slots=True)
class Frozen:
    contents: object


WRAPPERS = {
    "list": lambda weights: [weights],
    "object": Box,
    "namedtuple": lambda weights: Pair(weights, weights),
    "deque": lambda weights: collections.deque([weights]),
    "slots": Frozen,
}


@pytest.mark.parametrize("kind", ["array", "tensor"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_result_is_copied_before_it_is_pickled(transport, wrapper, kind):
    large, small = ZEROS[kind](), ZEROS[kind]()[:3]
    result = WritesWhenPickled(large, small), WRAPPERS[wrapper]([large, small])
    with group(transports=transport, allow_pickle=True) as (caller, server):
        server.serve(lambda: result, name="get")
        for version in range(2):
            wrapped = caller.call(1, "get")[1]
            for each in wrapped.contents if wrapper in ("object", "slots") else wrapped[0]:
                assert np.unique(each).tolist() == [version]


def test_what_a_pickle_leaves_out_or_borrows_is_not_copied():
    cache, borrowed, held = np.zeros(LARGE), np.zeros(LARGE), []

    class Probe:
        def __init__(self):
            self.cache = cache

        def __reduce__(self):
            held.append(server.stats().held_bytes)
            return int, ()

    with group(transports="tcp", allow_pickle=True) as (caller, server):
        server.serve(lambda: Box([Probe(), tc.borrow(borrowed), np.ones(LARGE)]), name="spared")
        server.serve(lambda: Box([Probe(), cache]), name="copied")
        caller.call(1, "spared")
        caller.call(1, "copied")
    assert held[0] == 0
    assert held[-1] >= cache.nbytes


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


def test_copies_for_retries_are_bounded():
    gate, tensor = threading.Event(), np.zeros(1 << 20, np.uint8)
    with group(credit_bytes=4 << 20, backlog_bytes=4 << 20) as (caller, server):
        server.serve(lambda _: gate.wait(PATIENCE), name="block")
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


def test_a_fetch_does_not_keep_a_serial_function_from_waking_another(pair):
    caller, server = pair
    popping, pushed = threading.Event(), threading.Event()
    server.serve(lambda items: popping.set() or (pushed.wait(PATIENCE) and items[0]), name="pop", serial=True)
    server.serve(lambda items, item: items.append(item) or pushed.set(), name="push", serial=True)
    items = caller.remote(1, "echo", [])
    popped = caller.call_async(items, "pop")
    assert popping.wait(PATIENCE)
    fetched = caller.fetch_async(items)
    assert not fetched.wait(0.1)
    caller.call(items, "push", 7)
    assert (popped.result(), fetched.result()) == (7, [7])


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


def test_a_write_that_pytorch_counts_during_the_copy_fails_the_call(pair):
    weights = torch.zeros(LARGE)

    class Writer:
        """It is read after the weights, and before a view with wide gaps is copied."""

        def __dlpack__(self, **options):
            weights.add_(1)
            return np.zeros(1).__dlpack__(**options)

    pair[1].serve(lambda: (weights[::4], Writer()), name="copied")
    pair[1].serve(lambda: (tc.borrow(weights), Writer()), name="borrowed")
    with pytest.raises(tc.SerializationError, match="another thread wrote") as caught:
        pair[0].call(1, "copied")
    assert caught.value.may_have_run
    assert holds(pair[0].call(1, "borrowed")[0], 2)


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
        await asyncio.to_thread(go_on.wait, PATIENCE)
        weights["b"] += 1

    busy, other = (caller.remote(1, "echo", {"a": torch.zeros(2), "b": torch.zeros(2)}) for _ in range(2))
    caller.send(busy, "update")
    assert half_done.wait(PATIENCE)
    fetched = caller.fetch_async(busy)
    assert holds(caller.fetch(other), 0)
    assert not fetched.done()
    go_on.set()
    assert holds(fetched.result(), 1)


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

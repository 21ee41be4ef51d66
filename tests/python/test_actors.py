"""Served classes, and methods that are served alone."""

import asyncio
import contextlib
import copy
import functools
import inspect
import pickle
import threading
import time
from dataclasses import dataclass

import pytest
import torch
from support import WAIT_LIMIT, eventually, group, together

import tensorcall as tc


class Counter:
    def __init__(self, start=0):
        if start < 0:
            raise ValueError("negative")
        self.count = start
        self.notes = []

    def add(self, amount=1):
        """Loses an update unless calls take turns."""
        before = self.count
        time.sleep(0)
        self.count = before + amount

    def subtract(self):
        self.add(-1)

    async def add_later(self):
        before = self.count
        await asyncio.sleep(0)
        self.count = before + 1

    def get(self):
        return self.count

    def note(self, item):
        self.notes.append(item)

    def count_up(self, stop):
        yield from range(stop)

    @staticmethod
    def twice(number):
        return 2 * number

    @classmethod
    def kind(cls):
        return cls.__name__

    @functools.lru_cache  # noqa: B019
    def cached(self):
        return self.count

    @property
    def secret(self):
        raise AssertionError("a property was read")

    def _reset(self):
        self.count = 0


class Doubled(Counter):
    def get(self):
        return 2 * self.count

    def extra(self):
        return "extra"


class Shelf:
    def get(self):
        return "shelf"


@dataclass
class Team:
    lead: object


@pytest.fixture
def agents():
    with group(3) as agents:
        agents[2].serve_class(Counter)
        yield agents


def test_a_handle_has_every_style_of_call(agents):
    counter = agents[0].create("worker2", Counter, start=1)
    assert type(counter) is tc.Actor and agents[0].rank_of(counter) == 2
    counter.add.send(amount=2)
    assert counter.add.call_async(3).result() is None
    assert counter.get() == agents[0].fetch(counter.get.remote()) == agents[0].call(counter, "get") == 6
    assert list(counter.count_up.stream(3)) == [0, 1, 2]
    assert (counter.twice(4), counter.kind(), counter.cached()) == (8, "Counter", 6)
    assert counter.get.with_options(timeout=WAIT_LIMIT)() == 6
    assert [
        each.result() for each in agents[0].call_all([counter, agents[0].create(2, "Counter")], "get")
    ] == [6, 0]


def test_a_handle_shows_its_methods(agents):
    counter = agents[0].create(2, Counter)
    assert "add" in dir(counter) and "secret" not in dir(counter)
    assert str(inspect.signature(counter.add)) == "(amount=1)" and counter.add.__doc__ == Counter.add.__doc__
    assert copy.deepcopy(counter) is counter and "Actor of Counter" in repr(counter)


def test_only_public_methods_of_its_class_can_be_reached(agents):
    agents[2].serve_class(Doubled)
    counter = agents[0].create(2, Counter, 5)
    with pytest.raises(AttributeError, match="only an actor's public methods"):
        counter._reset()
    with pytest.raises(AttributeError, match="only by one of its methods"):
        counter.count = 0
    for name in "_reset", "__init__", "secret", "count", "extra", "echo", "Counter":
        with pytest.raises(tc.UnknownFunctionError, match="Counter has no served method"):
            agents[0].call(counter, name)
    with pytest.raises(tc.UnknownFunctionError, match="It is a method"):
        agents[0].call(2, "get", None)
    with pytest.raises(tc.WrongArgumentsError, match="positional"):
        counter.get(1)
    assert counter.get() == 5


def test_plain_and_async_methods_from_two_senders_take_turns(agents):
    counter = agents[0].create(2, Counter)
    received = []
    agents[1].serve(received.append, name="take")
    agents[0].call(1, "take", counter)

    def repeat(method):
        return lambda: [each.result() for each in [method.call_async() for _ in range(200)]]

    together(repeat(counter.add), repeat(counter.add_later), repeat(received[0].subtract))
    assert counter.get() == 200


def test_a_senders_calls_keep_their_order_from_before_the_object_exists(agents):
    is_made = threading.Event()
    agents[2].serve(lambda: is_made.wait() and Counter(), name="slowly")
    counter = agents[0].create(2, "slowly")
    for number in range(50):
        counter.note.send(torch.full((1 << 20 if number == 7 else 1,), number))
        counter.add.send()
    count = counter.get.call_async()
    is_made.set()
    assert count.result() == 50
    agents[2].serve(lambda counter: [int(each[0]) for each in counter.notes], name="notes", serial=True)
    assert agents[0].call(counter._tensorcall_subject.reference, "notes") == list(range(50))


@pytest.mark.parametrize("concurrent", [False, True])
def test_objects_run_at_once_and_so_do_the_calls_of_a_concurrent_one(agents, concurrent):
    barrier = threading.Barrier(2, timeout=WAIT_LIMIT)

    @agents[1].serve_class(concurrent=concurrent, name="Meeting")
    class Local:
        def meet(self):
            return barrier.wait()

    first = agents[0].create(1, "Meeting")
    second = first if concurrent else agents[0].create(1, "Meeting")
    assert {each.result() for each in agents[0].call_all([first, second], "meet")} == {0, 1}


def test_a_handle_travels_at_any_depth_and_keeps_its_object_alive(agents, tmp_path):
    for agent in agents:
        agent.allow(Team)
    counter = agents[0].create(2, Counter, 3)
    back = agents[0].call(1, "echo", {"plain": [counter], "pickled": Team(counter)})
    assert back["plain"] == [counter] and back["pickled"].lead.get() == 3
    for store in pickle.dumps, lambda value: tc.save(value, tmp_path / "actor.pt"):
        with pytest.raises(tc.SerializationError, match=r"cannot (be stored|save)"):
            store(counter)
    get = counter.get
    del counter, back
    assert get() == 3
    del get
    eventually(lambda: agents[2].stats().kept_values == 0)


def test_every_call_fails_as_the_constructor_did_or_the_owner_has(agents):
    with pytest.raises(ValueError, match="negative"):
        agents[0].create(2, Counter, -1).get()
    with pytest.raises(tc.UnknownFunctionError, match="'Shelf'"):
        agents[0].create(2, Shelf).get()
    counter = agents[0].create(2, Counter)
    counter.get()
    agents[2].close()
    with pytest.raises(tc.PeerLostError):
        counter.get()


def test_an_object_gets_its_own_override(agents):
    def patched():
        counter = Counter()
        counter.get = lambda: "patched"
        return counter

    agents[2].serve(Doubled)
    agents[2].serve(patched)
    agents[2].serve_class(Shelf)
    doubled = agents[0].create(2, "Doubled", 4)
    assert (doubled.get(), doubled.kind(), agents[0].create(2, "patched").get()) == (8, "Doubled", "patched")
    assert agents[0].create(2, Shelf).get() == "shelf"
    with pytest.raises(tc.UnknownFunctionError):
        doubled.extra()


def test_methods_that_are_served_alone_are_dispatched_too(agents):
    owner = agents[1]
    for each in Counter, Doubled, Shelf, Counter.get, Shelf.get, Counter.note:
        owner.serve(each)
    owner.serve(functools.wraps(Counter.get)(lambda self: ("wrapped", self.count)), name="peek")
    counter, doubled, shelf = (
        agents[0].remote(1, "Counter", 2),
        agents[0].remote(1, "Doubled", 2),
        agents[0].remote(1, "Shelf"),
    )
    assert [agents[0].call(each, "get") for each in (counter, doubled, shelf)] == [2, 4, "shelf"]
    assert agents[0].call(counter, "peek") == ("wrapped", 2)
    with pytest.raises(tc.WrongArgumentsError, match="another class than its object's, Shelf"):
        agents[0].call(shelf, "note", 1)
    with pytest.raises(tc.UsageError, match="served already"):
        owner.serve(Shelf.get)


def test_serial_methods_that_are_served_alone_share_their_objects_turn(agents):
    agents[1].serve(Counter)
    for method in Counter.add, Counter.subtract, Counter.get:
        agents[1].serve(method, serial=True)
    counter = agents[0].remote(1, "Counter")
    for name in ["add", "subtract"] * 200:
        agents[0].send(counter, name)
    assert agents[0].call(counter, "get") == 0


def test_functions_that_name_a_turn_share_it(agents):
    counter = Counter()
    agents[1].serve(counter.add_later, serial="count")
    agents[1].serve(counter.subtract, serial="count")
    calls = [agents[rank].call_async(1, name) for rank, name in [(0, "add_later"), (2, "subtract")] * 200]
    assert [each.result() for each in calls] == [None] * 400 and counter.count == 0


def test_a_method_may_call_its_own_actor(agents):
    @agents[1].serve_class
    class Recursive:
        def factorial(self, handle, number):
            return number * handle.factorial(handle, number - 1) if number else 1

    handle = agents[0].create(1, Recursive)
    assert handle.factorial(handle, 5) == 120


def test_a_method_keeps_its_own_options_and_takes_the_objects_turn(agents):
    @agents[1].serve_class
    class Policy:
        def __init__(self, scale):
            self.scale = scale

        def rescale(self, scale):
            self.scale = scale

        @agents[1].serve(batch=tc.Batch(max_size=2, max_wait=WAIT_LIMIT))
        def act(self, rows):
            return rows * self.scale

    policies = [agents[0].create(1, Policy, scale) for scale in (2, 3)]
    before = [policy.act.call_async(torch.ones(1)) for policy in policies * 2]
    policies[0].rescale.send(5)
    after = [policies[0].act.call_async(torch.ones(1)) for _ in range(2)]
    assert [each.result().item() for each in before + after] == [2, 3, 2, 3, 5, 5]


def test_a_method_does_not_go_on_beside_its_own_call_that_timed_out(agents):
    @agents[1].serve_class
    class Nested:
        is_inside = False

        def slow(self):
            self.is_inside = True
            time.sleep(0.3)
            self.is_inside = False

        def outer(self, handle):
            with contextlib.suppress(tc.TimeoutError):
                handle.slow.with_options(timeout=0.05)()
            return self.is_inside

    actor = agents[0].create(1, Nested)
    assert actor.outer(actor) is False


def test_classes_from_one_factory_are_told_apart(agents):
    def make(value):
        class Made:
            def get(self):
                return value

        return Made

    for value in "ab":
        agents[1].serve_class(make(value), name=value)
    assert [agents[0].create(1, value).get() for value in "ab"] == ["a", "b"]

"""Jobs that are stuck, as `tensorcall doctor`, `tensorcall top` and a timeout explain them."""

import asyncio
import concurrent.futures
import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time

import numpy
import pytest
from commands import AWKWARD, TOKEN, address_of, answer, command
from manual import snippet
from support import WAIT_LIMIT, environment, eventually, group, joined, meeting, worker

import tensorcall as tc

PATIENT = {"call_timeout": 10 * WAIT_LIMIT}


@pytest.fixture
def place():
    return {**meeting(), "token": TOKEN}


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()


def in_background(function, *arguments):
    """Closing its agent ends it."""

    def run():
        with contextlib.suppress(tc.Error):
            function(*arguments)

    threading.Thread(target=run, daemon=True).start()


def brief(steps):
    """Threads are not told apart, since those that have joined a `group` have ended."""
    names = ["thread" if "thread" in step["name"] else step["function"] or step["name"] for step in steps]
    return [(step["rank"], name, step["waits_for"]) for step, name in zip(steps, names, strict=True)]


def cycles(report):
    """Each starts with its least step."""
    found = [brief(steps) for steps in report["deadlocks"]]
    return sorted(each[each.index(min(each)) :] + each[: each.index(min(each))] for each in found)


def chains(report):
    return [brief(chain["steps"]) for chain in report["waiting"]]


def report_once(place, condition, *flags):
    reports = []
    try:
        eventually(
            lambda: (
                reports.append(answer("top", address_of(place), "--once", *flags)) or condition(reports[-1])
            )
        )
    except AssertionError as error:
        raise AssertionError([(cycles(each), chains(each)) for each in reports[-1:]]) from error
    return reports[-1]


def doctors_screen(place, status):
    """On a busy machine, a member may not get its stacks in time."""
    deadline = time.monotonic() + WAIT_LIMIT
    while "unknown, since" in (
        screen := command("doctor", address_of(place), "--stacks", status=status).stdout
    ):
        assert time.monotonic() < deadline, screen
    return screen


def failures(report):
    return {each["rank"]: each["failure"] for each in report["stacks"] if "failure" in each}


def expect_cycles(place, *expected):
    return report_once(place, lambda report: cycles(report) == sorted(expected))


def test_cycles_through_turns_are_named_however_their_handlers_wait(place):
    with group(3, **place, **PATIENT) as (a, b, c):
        a.serve(lambda: a.call(1, "two"), name="one", serial=True)
        b.serve(lambda: b.call_async(2, "three").then(str).result(), name="two")
        c.serve(lambda: concurrent.futures.wait([c.call_async(0, "one")]), name="three")
        b.serve(lambda: b.with_options(retry=tc.Retry()).call(1, "selfish"), name="selfish", serial=True)
        c.serve(lambda: c.call_async(0, "back"), name="defers", serial=True)
        a.serve(lambda: list(a.stream(2, "items")), name="back")
        c.serve(lambda: (yield c.call(2, "defers")), name="items")
        a.send(0, "one")
        a.call_async(1, "selfish")
        a.call_async(2, "defers")
        expect_cycles(
            place,
            [(0, "one", "call"), (1, "two", "call"), (2, "three", "call"), (0, "one", "turn")],
            [(1, "selfish", "call"), (1, "selfish", "turn")],
            [(0, "back", "call"), (2, "items", "call"), (2, "defers", "turn"), (2, "defers", "call")],
        )


def test_cycles_through_actors_references_and_batches_are_named(place):
    class Account:
        async def pay(self, other):
            await asyncio.gather(other.receive.call_async())

        def receive(self):
            pass

    with group(**place, **PATIENT) as (a, b):
        b.serve_class(Account)
        account = a.create(1, Account)
        account.pay.send(account)

        made = concurrent.futures.Future()
        a.serve(lambda: a.call(1, "use"), name="make")
        b.serve(lambda: b.fetch(made.result()), name="use")
        made.set_result(b.remote(0, "make"))

        b.serve(lambda rows: b.call(1, "act", rows), name="act", serial=True, batch=tc.Batch(max_size=1))
        a.call_async(1, "act", numpy.ones(1))
        expect_cycles(
            place,
            [(1, "pay", "call"), (1, "receive", "turn")],
            [(0, "make", "call"), (1, "use", "call"), (0, "tensorcall:fetch", "reference")],
            [(1, "act", "batch"), (1, "act", "call")],
        )


def test_a_cycle_is_found_behind_a_long_queue_and_through_a_full_backlog(place, release):
    with group(**place, **PATIENT, credit_bytes=1 << 20) as (a, b):
        b.serve(lambda: release.wait() and b.call(0, "back"), name="step", serial=True)
        a.serve(lambda: a.call(1, "step"), name="back")
        for _ in range(2000):
            a.call_async(1, "step")
        release.set()
        (cycle,) = cycles(report_once(place, cycles))
        assert {(0, "back", "call"), (1, "step", "credit"), (1, "step", "call")} <= set(cycle)


def test_a_blocked_event_loop_and_the_stacks_of_coroutines(place):
    async def blocks():
        a.call(1, "back")

    async def never_starts():
        pass

    async def helper():
        await b.call_async(0, "never_starts")

    async def back():
        await helper()

    with group(**place, **PATIENT) as (a, b):
        a.serve(blocks)
        a.serve(never_starts)
        b.serve(back)
        b.call_async(0, "blocks")
        expected = [[(0, "blocks", "call"), (1, "back", "call"), (0, "never_starts", "event_loop")]]
        report = report_once(
            place, lambda report: cycles(report) == expected and not failures(report), "--stacks"
        )
    frames = {each["name"]: each["frames"] for each in report["stacks"]}
    assert frames["'blocks'"][-1]["source"] == 'a.call(1, "back")'
    assert [each["function"] for each in frames["'back'"]][:2] == ["back", "helper"]


def test_cycles_through_pythons_locks_and_the_places_of_handlers_are_named(place):
    class Model:
        lock = threading.Lock()

        def train(self):
            with self.lock:
                held.set()
                eventually(lambda: a.stats().running_handlers == 1)
                a.call(1, "update")

        def read(self):
            with self.lock:
                pass

    model, held, shared = Model(), threading.Event(), asyncio.Lock()

    async def twice():
        async with shared:
            await c.call_async(2, "twice")

    with group(3, **place, **PATIENT, max_running_handlers=1) as (a, b, c):
        a.serve(model.read)
        b.serve(lambda: b.call(0, "echo", 1), name="update")
        c.serve(twice)
        in_background(model.train)
        held.wait()
        b.send(0, "read")
        b.send(2, "twice")
        through_places = [(0, "echo", "place"), (0, "places", "place"), (0, "read", "lock")]
        expect_cycles(
            place,
            [*through_places, (0, "thread", "call"), (1, "update", "call")],
            [(2, "twice", "call"), (2, "twice", "lock")],
        )


@contextlib.contextmanager
def group_with_main_threads(size, place):
    """The agents, and for each an executor whose thread has joined it."""
    with contextlib.ExitStack() as stack:
        mains = [stack.enter_context(concurrent.futures.ThreadPoolExecutor(1)) for _ in range(size)]
        agents = [
            tc.ProcessGroupAgent(rank=rank, world_size=size, **place, **PATIENT) for rank in range(size)
        ]
        for agent in agents:
            stack.callback(agent.close)
        for joining in [main.submit(agent.join) for main, agent in zip(mains, agents, strict=True)]:
            joining.result()
        yield agents, mains


def test_a_barrier_that_a_rank_cannot_reach_is_a_deadlock(place):
    with group_with_main_threads(2, place) as ((a, b), mains):
        a.serve(lambda: a.barrier(), name="meet")
        mains[1].submit(lambda: (b.call(0, "meet"), b.barrier()))
        expect_cycles(place, [(0, "meet", "collective"), (1, "barrier", "collective"), (1, "thread", "call")])


def test_a_broadcast_waits_through_its_root_and_an_rlock_knows_its_holder(place):
    lock = threading.RLock()

    def locks():
        with lock:
            pass

    with group_with_main_threads(3, place) as ((a, b, c), mains):
        b.serve(locks)
        mains[0].submit(a.broadcast, 1)
        mains[1].submit(lock.acquire).result()
        mains[1].submit(b.broadcast)
        mains[1].submit(lock.release)
        mains[2].submit(c.call, 1, "locks")
        through_root = [(0, "thread", "collective"), (2, "broadcast from rank 0", "collective")]
        expect_cycles(
            place, [*through_root, (2, "thread", "call"), (1, "locks", "lock"), (1, "thread", "collective")]
        )


def test_calls_that_can_still_end_are_chains_and_no_deadlock(place, release):
    class Reentrant:
        def outer(self, own):
            b.call(0, "relay", own)

        def inner(self):
            release.wait()

    def impatient():
        concurrent.futures.wait([a.call_async(0, "patient")], timeout=0.01)
        release.wait()

    with group_with_main_threads(2, place) as ((a, b), mains):
        # Rank 1's main thread waits for this barrier, but a handler there will come to it. The report names
        # the first handler that could, so this one starts before all others.
        a.serve(lambda: a.barrier(), name="meet")
        b.serve(lambda: release.wait() and b.barrier(), name=AWKWARD)
        a.send(1, AWKWARD)
        eventually(lambda: b.stats().running_handlers == 1)
        mains[1].submit(b.call, 0, "meet")

        b.serve_class(Reentrant)
        a.serve(lambda actor: actor.inner(), name="relay")
        actor = a.create(1, Reentrant)
        in_background(actor.outer, actor)

        a.serve(impatient, serial="model")
        a.serve(lambda: None, name="patient", serial="model")
        b.send(0, "impatient")

        nested = [(1, "outer", "call"), (0, "relay", "call"), (1, "inner", None)]
        expected = [
            [(0, "thread", "call"), *nested],
            [(0, "patient", "turn"), (0, "impatient", None)],
        ]
        meeting_step = (0, "meet", "collective")
        report_once(
            place,
            lambda report: (
                all(each in chains(report) for each in expected)
                and any(meeting_step in each for each in chains(report))
            ),
        )
        screen = doctors_screen(place, status=0)
        release.set()
    assert "No problem found" not in screen and "Deadlock" not in screen
    assert re.search(r"rank 0 +'meet' .* waits in barrier for rank 1", screen)
    assert re.search(r"Stack of 'inner' on rank 1:\n.* in inner\n +release.wait\(\)", screen)
    assert "\x1b" not in screen and r"\x1b[31m" in screen


def test_serial_functions_that_keep_calling_the_other_rank_are_no_deadlock(place, release):
    def calls(agent):
        while not release.is_set():
            agent.call(1 - agent.rank, "serial")

    with group(**place, **PATIENT) as agents:
        for agent in agents:
            agent.serve(lambda agent=agent: agent.call(1 - agent.rank, "echo", 1), name="serial", serial=True)
        for agent in agents * 3:
            in_background(calls, agent)
        assert answer("top", address_of(place), "--once", "--stacks")["deadlocks"] == []


def timeout_that_says(words, call):
    """On a busy machine the peers may answer late. Then it calls again. Beyond 2 s they get no more time."""
    deadline, timeout = time.monotonic() + WAIT_LIMIT, 0.1
    while True:
        with pytest.raises(tc.TimeoutError) as raised:
            call(timeout)
        if re.search(words, str(raised.value)):
            return
        assert time.monotonic() < deadline, raised.value
        timeout = min(2 * timeout, 2)


def test_a_timeout_says_where_its_chain_stopped(release):
    async def outer():
        await b.call_async(2, "inner")

    async def awaiting(timeout):
        await a.with_options(timeout=timeout).call_async(1, "outer")

    with group(3, **PATIENT) as (a, b, c):
        b.serve(outer)
        c.serve(release.wait, name="update", serial="model")
        c.serve(lambda: None, name="inner", serial="model")
        c.serve(lambda: (yield release.wait()), name="items")
        a.send(2, "update")
        eventually(lambda: c.stats().running_handlers == 1)
        words = (
            r"it was waiting for the call of 'inner' on rank 2 \(worker2\), which was queued behind "
            r"'update', which held the turn and had been running for [\d.]+ s$"
        )
        timeout_that_says(words, lambda timeout: a.with_options(timeout=timeout).call(1, "outer"))
        timeout_that_says(words, lambda timeout: asyncio.run(awaiting(timeout)))
        timeout_that_says("running", lambda timeout: list(a.with_options(timeout=timeout).stream(2, "items")))


def test_a_member_answers_while_a_handler_keeps_the_gil_and_a_frozen_one_delays_no_timeout(place):
    source = """
    import ctypes
    @agent.serve
    def hold():
        # No other thread may get the GIL once the line is out.
        libc = ctypes.PyDLL(None)
        sys.setswitchinterval(600)
        libc.write(1, b"holding\\n", 8)
        libc.sleep(600)
    """
    with (
        worker(place, source, rank=1, world_size=2) as process,
        joined(place, rank=0, world_size=2, heartbeat_timeout=10 * WAIT_LIMIT) as agent,
    ):
        agent.serve(lambda: agent.call_async(1, "echo", 1).result(), name="outer")
        agent.send(1, "hold")
        assert process.stdout.readline() == "holding\n"
        report_once(place, lambda report: "kept the GIL" in failures(report).get(1, ""), "--stacks")
        process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, process.pid, os.WSTOPPED)
        timeout_that_says(
            r"waiting for the call of 'echo' on rank 1 \(worker1\)$",
            lambda timeout: agent.with_options(timeout=timeout).call(0, "outer"),
        )


@contextlib.contextmanager
def ranks_running(source, place, folder):
    (folder / "train.py").write_text(source)
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(2):
            variables = environment(place, rank, 2)
            process = subprocess.Popen(
                [sys.executable, "-u", "train.py"],
                cwd=folder,
                env=variables,
                stdout=subprocess.PIPE,
                text=True,
            )
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield ranks


def test_the_guides_deadlock_is_found_and_its_repair_works(place, tmp_path):
    program = snippet("guides/finding-a-hang", "def weights").text
    program = program.replace("ProcessGroupAgent()", f"ProcessGroupAgent(**{PATIENT})")
    with ranks_running(program, place, tmp_path) as ranks:
        assert ranks[1].stdout.readline() == "pushing\n"
        report_once(place, cycles)
        screen = doctors_screen(place, status=1)

    def plain(text):
        return re.sub(r" +", " ", re.sub(r"[\d.]+ m?s|/.*/(?=train.py)", "", text))

    assert plain(snippet("guides/finding-a-hang", "Deadlock: ", "text").text) in plain(screen)
    assert plain(snippet("guides/finding-a-hang", "Problem: ", "text").text) in plain(screen)
    assert plain(snippet("guides/finding-a-hang", "Stack of", "text").text) in plain(screen)
    assert "No problem found" not in screen

    repair = snippet("guides/finding-a-hang", "agent.send").text
    repaired = re.sub(
        r'@agent.serve\(serial="model"\)\ndef push.*?\n\n', repair + "\n", program, flags=re.DOTALL
    )
    with ranks_running(repaired, {**meeting(), "token": TOKEN}, tmp_path) as ranks:
        assert ranks[1].communicate(timeout=WAIT_LIMIT)[0] == "pushing\nrefreshed: [0.5]\n"
        assert [each.wait(WAIT_LIMIT) for each in ranks] == [0, 0]

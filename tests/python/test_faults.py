"""Peers in other processes that die, freeze, hold the GIL or answer late."""

import contextlib
import os
import signal
import threading
from pathlib import Path

import pytest
from support import WAIT_LIMIT, joined, meeting, output_of, with_short_timeout, worker

import tensorcall as tc

# Hundreds of threads that wait for the GIL can keep a heartbeat from a busy machine's cores for a while.
HEARTBEAT = 3.0

on_each_transport = pytest.mark.parametrize("transport", ["shm", "tcp"])


@contextlib.contextmanager
def with_workers(count=1, source="", own_rank=0, **keywords):
    """An agent, and the processes of the other ranks."""
    options, keywords = meeting(), {"world_size": count + 1, **keywords}
    with contextlib.ExitStack() as stack:
        ranks = [rank for rank in range(count + 1) if rank != own_rank]
        processes = [stack.enter_context(worker(options, source, rank=rank, **keywords)) for rank in ranks]
        yield stack.enter_context(joined(options, rank=own_rank, **keywords)), *processes


@on_each_transport
@pytest.mark.parametrize(("victim", "own_rank"), [(1, 0), (0, 1)])
def test_a_killed_rank_fails_its_calls_and_the_others_carry_on_and_shut_down(transport, victim, own_rank):
    with with_workers(2, own_rank=own_rank, transports=[transport]) as (agent, killed, survivor):
        future = agent.call_async(victim, "block")
        assert killed.stdout.readline() == "blocked\n"
        killed.kill()
        lost = future.exception()
        assert (type(lost), lost.may_have_run) == (tc.PeerLostError, True)
        killed.wait()
        with pytest.raises(tc.PeerLostError) as refused:
            agent.call(victim, "echo", 1)
        assert not refused.value.may_have_run
        assert agent.call(2, "echo", 1) == 1
        agent.call(2, "stop")
        agent.shutdown(WAIT_LIMIT)
        assert survivor.wait(WAIT_LIMIT) == 0


@on_each_transport
def test_a_frozen_peer_is_lost_and_works_again_once_it_resumes(transport):
    with with_workers(transports=[transport], heartbeat_timeout=HEARTBEAT) as (agent, process):
        future = agent.with_options(timeout=None).call_async(1, "block")
        assert process.stdout.readline() == "blocked\n"
        process.send_signal(signal.SIGSTOP)
        lost = future.exception(WAIT_LIMIT)
        assert (type(lost), lost.may_have_run) == (tc.PeerLostError, True)
        assert "heartbeat_timeout" in str(lost)
        process.send_signal(signal.SIGCONT)
        assert agent.call(1, "getpid") == process.pid


# While it holds the GIL, all that needs the GIL comes due: requests, awaited replies, log lines and the
# release of arguments.
HOLDS_THE_GIL = """
    import asyncio, ctypes, logging
    logging.disable()
    ran = []
    agent.serve(ran.append)
    agent.serve(lambda: ran, name="ran")

    @agent.serve
    async def hold(count):
        awaited = asyncio.gather(*(agent.call_async(0, "later") for _ in range(count)))
        for _ in range(count):
            agent.send(0, "fail_later")
        large = [agent.call_async(0, "size_later", bytes(16 << 20)) for _ in range(4)]
        await asyncio.sleep(0)
        # A call through PyDLL keeps the GIL. Between two such calls, another thread could take it.
        ctypes.PyDLL(None).system(b"echo holding; read line")
        return sum(await awaited), sum(await asyncio.gather(*large))
"""


def test_holding_the_gil_is_not_a_death_and_deadlines_still_pass():
    count, gate = 1000, threading.Event()
    with with_workers(1, HOLDS_THE_GIL, heartbeat_timeout=HEARTBEAT) as (agent, process):
        agent.serve(lambda: gate.wait(WAIT_LIMIT), name="later", serial=True)
        agent.serve(lambda: gate.wait(WAIT_LIMIT) / 0, name="fail_later", serial=True)
        agent.serve(lambda data: gate.wait(WAIT_LIMIT) * len(data), name="size_later")
        held = agent.call_async(1, "hold", count)
        assert process.stdout.readline() == "holding\n"
        gate.set()
        queued = [agent.call_async(1, "echo", n) for n in range(500)]
        with pytest.raises(tc.TimeoutError):
            agent.with_options(timeout=1.5 * HEARTBEAT).call(1, "append", "expired")
        # Handlers take threads up to their cap. Replies and log lines must not take one each.
        assert len(list(Path(f"/proc/{process.pid}/task").iterdir())) < 3 * 256
        assert len(agent.members()) == 2
        print(file=process.stdin, flush=True)
        assert held.result() == (count, 64 << 20)
        assert [future.result() for future in queued] == list(range(500))


def test_a_call_that_is_cancelled_while_it_waits_for_the_gil_does_not_run():
    with with_workers(1, HOLDS_THE_GIL) as (agent, process):
        agent.serve(len, name="size_later")
        held = agent.call_async(1, "hold", 0)
        assert process.stdout.readline() == "holding\n"
        future = agent.call_async(1, "append", "cancelled")
        # The core refuses these by itself. So the request has begun, and then the cancellation has arrived.
        assert type(agent.call_async(1, "missing").exception()) is tc.UnknownFunctionError
        assert future.cancel()
        assert type(agent.call_async(1, "missing").exception()) is tc.UnknownFunctionError
        print(file=process.stdin, flush=True)
        held.result()
        assert agent.call(1, "ran") == []


WAITS_FOR_CANCELLATION = """
    import time

    timed_out = threading.Event()
    agent.serve(timed_out.set, name="has_timed_out")

    @agent.serve(serial=True)
    def patient(value):
        print("started")
        while value == "late" and not tc.current_call().cancelled:
            time.sleep(0.002)
        # The clock that this deadline comes from is coarse, so it may pass before the caller's.
        if value == "late" and tc.current_call().remaining is not None:
            timed_out.wait()
        return value

    forwarded = threading.Event()
    agent.serve(forwarded.is_set, name="has_forwarded")

    @agent.serve
    def forward():
        forwarded.set()
        try:
            agent.with_options(timeout=1000).call(1, "patient", "late")
        except tc.TimeoutError:
            print("timed out")
            timed_out.set()
"""


@on_each_transport
def test_a_handler_sees_that_its_call_has_ended_and_its_late_reply_is_dropped(transport):
    with with_workers(1, WAITS_FOR_CANCELLATION, transports=[transport]) as (agent, process):
        cancelled = agent.with_options(timeout=None).call_async(1, "patient", "late")
        assert process.stdout.readline() == "started\n"
        assert cancelled.cancel()
        expired = agent.with_options(timeout=0.1).call_async(1, "patient", "late")
        assert type(expired.exception()) is tc.TimeoutError
        agent.call(1, "has_timed_out")
        assert agent.call(1, "patient", "next") == "next"
        assert cancelled.cancelled()
        agent.call(1, "stop")
        agent.shutdown(WAIT_LIMIT)
        output_of(process)


def test_a_nested_call_ends_by_the_deadline_of_the_outer_one():
    with with_workers(1, WAITS_FOR_CANCELLATION) as (agent, process):

        def attempt(timeout):
            try:
                agent.with_options(timeout=timeout).call(1, "forward")
            except tc.TimeoutError:
                if not agent.call(1, "has_forwarded"):
                    raise

        with_short_timeout(attempt)
        agent.call(1, "stop")
        agent.shutdown(WAIT_LIMIT)
        assert "timed out" in output_of(process)


def test_a_group_with_tls_carries_calls_and_takes_no_member_without_it():
    options, keywords, data = meeting(), {"elastic": True, "transports": ["tcp"]}, os.urandom(1 << 20)
    with (
        worker(options, rank=0, tls=True, **keywords),
        joined(options, rank=1, tls=True, **keywords) as agent,
    ):
        assert agent.call(0, "echo", data) == data
        with pytest.raises(tc.JoinError, match="uses TLS"), joined(options, rank=2, **keywords):
            pass


def test_a_member_that_only_dials_out_can_be_called():
    options = meeting()
    with (
        worker(options, rank=1, world_size=2, dial_only=True) as process,
        joined(options, rank=0, world_size=2) as agent,
    ):
        assert agent.call(1, "getpid") == process.pid
        sockets = {path.resolve().name for path in Path(f"/proc/{process.pid}/fd").iterdir()}
        rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
        states = {row[3] for row in rows if f"socket:[{row[9]}]" in sockets}
        assert ("01" in states, "0A" in states) == (True, False)  # Established, and listening.

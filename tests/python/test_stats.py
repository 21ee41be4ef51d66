"""What an agent counts."""

import contextlib
import os
import socket
import stat
import struct
import threading
import time
from pathlib import Path

import numpy
import pytest
from support import eventually, group, joined, meeting, program

import tensorcall as tc


def test_calls_are_counted_by_peer_and_by_function():
    with group(3, transports=["tcp"]) as (caller, first, second):
        first.serve(lambda: 1 / 0, name="fail")
        for _ in range(500):
            caller.call(1, "echo", bytes(1000))
        caller.call_async(2, "echo", {"a": 1}).result()
        caller.send(2, "echo", 1)
        for name in ("fail", "missing"):
            with pytest.raises((ZeroDivisionError, tc.UnknownFunctionError)):
                caller.call(1, name)

        all_of = caller.stats()
        assert {rank: (each.made.calls, each.made.errors) for rank, each in all_of.peers.items()} == {
            1: (502, 2),
            2: (2, 0),
        }
        assert {name: (each.made.calls, each.made.errors) for name, each in all_of.functions.items()} == {
            "echo": (502, 0),
            "fail": (1, 1),
            "missing": (1, 1),
        }
        assert all_of.functions["echo"].transports == ["tcp"]
        echo = caller.stats(1).functions["echo"].made
        assert echo.sent.payload_bytes == echo.received.payload_bytes == 500_000
        assert echo.sent.messages == {"payload_only": 500, "tensor_zip": 0, "pickle": 0}
        assert echo.sent.wire_bytes == pytest.approx(caller.stats(1).sent.wire_bytes, rel=0.01)
        served = first.stats(0).functions
        assert (served["echo"].served.calls, served["echo"].served.received) == (500, echo.sent)
        assert served["fail"].served.errors == served["(unknown)"].served.errors == 1
        eventually(lambda: second.stats().functions["echo"].served.calls == 2)


def test_percentiles_tell_slow_calls_from_the_rest(pair):
    pair[1].serve(time.sleep)
    elapsed = []
    for pause in [0.001] * 80 + [0.05] * 20:
        start = time.perf_counter()
        pair[0].call(1, "sleep", pause)
        elapsed.append(time.perf_counter() - start)
    elapsed.sort()
    made, served = pair[0].stats(1).made.latency, pair[1].stats(0).served.latency
    assert made.p50 <= 1.07 * elapsed[49] and made.max <= elapsed[-1]
    for side in (made, served):
        assert 0.93 * 0.001 <= side.p50 < side.p90 and 0.93 * 0.05 <= side.p90 <= side.p99 <= side.max


def test_sampling_keeps_in_step_with_no_loop(pair):
    slow = []

    @pair[1].serve
    def step(number):
        if number > 1000 and number % 8 == 0:
            slow.append(time.sleep(0.002))

    for number in range(7000):
        pair[0].call(1, "step", number)
    latency = pair[1].stats(0).served.latency
    assert len(slow) == 749 and latency.p50 < 0.93 * 0.002 <= latency.p99


def test_queues_and_pools():
    release = threading.Event()
    with group(max_running_handlers=1, credit_bytes=1 << 20) as (caller, server):
        server.serve(lambda _: release.wait(), name="hold")
        calls = [caller.call_async(1, "hold", bytes(400_000)) for _ in range(6)]
        eventually(lambda: (server.stats().running_handlers, server.stats().queued_handlers > 0) == (1, True))
        eventually(lambda: caller.stats(1).made.oldest > 0.02)
        peer = caller.stats(1)
        assert peer.made.in_flight == 6 and peer.backlog_bytes >= 400_000 * peer.backlog_calls > 0
        eventually(lambda: server.stats(0).served.in_flight == 6 - peer.backlog_calls)
        release.set()
        assert all(call.result() for call in calls)
        assert (caller.stats(1).made.in_flight, caller.stats(1).made.oldest) == (0, 0)
        kept = caller.allocate((8 << 20,), numpy.uint8)
        assert caller.stats().shared_pool_bytes >= kept.nbytes


def kernel_counts():
    """Bytes sent and received, on all TCP sockets of this process."""
    total = numpy.zeros(2)
    for name in [each.name for each in Path("/proc/self/fd").iterdir()]:
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(int(name)).st_mode):
                with socket.socket(fileno=os.dup(int(name))) as copy:
                    info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
                total += struct.unpack_from("QQ", info, 120)
    return total


@pytest.mark.parametrize(
    "options",
    [{"transports": ["tcp"]}, {"transports": ["tcp"], "tls": True}, {"transports": ["tensorpipe"]}],
    ids=str,
)
@pytest.mark.parametrize(("size", "count"), [(8, 3000), (3 << 20, 10)])
def test_wire_bytes_agree_with_the_kernel(options, size, count):
    source = f"""
        import tensorcall as tc
        agent = tc.ProcessGroupAgent(**{options!r})
        agent.serve(lambda x: x[: len(x) // 2], name="half")
        agent.join()
        input()
    """
    place = meeting()
    with program(source, place, 1, 2), joined(place, rank=0, world_size=2, **options) as agent:
        agent.call(1, "half", bytes(1 << 20))

        def both():
            stats = agent.stats(1)
            return numpy.array([[stats.sent.wire_bytes, stats.received.wire_bytes], kernel_counts()])

        before = both()
        for _ in range(count):
            agent.call(1, "half", numpy.ones(size, numpy.uint8))
        ours, kernels = both() - before
        assert ours[0] > size * count
        assert ours == pytest.approx(kernels, rel=0.01)

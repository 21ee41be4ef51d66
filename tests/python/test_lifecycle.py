"""The GIL, Ctrl-C, leaving, exit and logs."""

import gc
import logging
import os
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import WAIT_LIMIT, eventually, group, meeting, output_of, program, together

import tensorcall as tc


def test_threads_call_in_both_directions_beside_one_that_computes(pair):
    stop = threading.Event()

    def compute():
        while not stop.is_set():
            sum(range(100))

    def calls(agent, size):
        sent = np.full(size, size)
        return all(agent.call_async(1 - agent.rank, "echo", sent).result()[-1] == size for _ in range(10))

    with ThreadPoolExecutor() as pool:
        pool.submit(compute)
        results = [pool.submit(calls, agent, size) for agent in pair for size in (1, 10_000, 1_000_000)]
        try:
            assert all(result.result() for result in results)
        finally:
            stop.set()


BLOCKED_IN = {
    "join": "agent.join()",
    "call": "agent.call(1, 'block')",
    "result": "agent.call_async(1, 'block').result()",
    "chained result": "agent.call_async(1, 'block').then(str).result()",
    "send": "[agent.send(1, 'block', bytes(1 << 20)) for _ in range(9)]",
    "shutdown": "agent.shutdown()",
}


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("wait", BLOCKED_IN)
def test_ctrl_c_ends_a_wait_that_has_no_deadline(wait, rank):
    statement = BLOCKED_IN[wait].replace("(1, ", f"({1 - rank}, ")
    source = f"""
        import logging, os, signal, threading
        import tensorcall as tc
        logging.disable()  # Closing warns of the sends that it drops.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        agent = tc.ProcessGroupAgent(join_timeout=None, call_timeout=None)
        if {wait != "join"}:
            agent.join()
        try:
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            {statement}
        except KeyboardInterrupt:
            print("interrupted")
            agent.close()
    """
    options, gate = meeting(), threading.Event()
    peer = tc.ProcessGroupAgent(rank=1 - rank, world_size=2, credit_bytes=1, **options)
    peer.serve(lambda *_: gate.wait(), name="block")
    try:
        with program(source, options, rank, 2) as process:
            if wait != "join":
                peer.join()
            assert output_of(process) == "interrupted\n"
    finally:
        gate.set()
        peer.close()


def test_a_signal_handler_that_returns_lets_the_wait_go_on_and_may_make_calls(pair):
    gate = threading.Event()

    @pair[1].serve
    def signal_and_wait():
        os.kill(os.getpid(), signal.SIGUSR1)
        return gate.wait(WAIT_LIMIT)

    before = signal.signal(signal.SIGUSR1, lambda *_: pair[0].call(1, "echo", 1) and gate.set())
    try:
        assert pair[0].call(1, "signal_and_wait")
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_signal_handler_may_close_an_agent_that_is_shutting_down(pair):
    before = signal.signal(signal.SIGUSR1, lambda *_: pair[0].close())
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGUSR1)).start()
    try:
        with pytest.raises(tc.UsageError, match="closed before shutdown"):
            pair[0].shutdown()
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_an_exception_leaves_without_waiting_for_peers_or_handlers():
    options, started, gate = meeting(), threading.Event(), threading.Event()
    first, second = (tc.ProcessGroupAgent(rank=rank, world_size=2, **options) for rank in range(2))
    first.serve(lambda: started.set() or gate.wait(), name="block")

    def fail():
        with pytest.raises(ZeroDivisionError), first:
            _ = started.wait(WAIT_LIMIT) / 0

    def call():
        with pytest.raises(tc.PeerLostError), second:
            second.call(0, "block")

    together(fail, call)
    gate.set()
    with pytest.raises(tc.UsageError, match="has left"):
        first.call(1, "echo")


def test_handlers_cannot_call_shutdown(pair):
    async def later():
        pair[1].shutdown()

    pair[1].serve(pair[1].shutdown)
    pair[1].serve(later)
    for function in "shutdown", "later":
        with pytest.raises(tc.RemoteError, match="cannot call shutdown"):
            pair[0].call(1, function)


def test_an_agent_that_has_left_gives_back_its_objects_threads_and_descriptors():
    def cycle():
        with group() as agents:

            @agents[1].serve
            async def rank():
                return agents[1].rank

            assert agents[0].call_async(1, "rank").then(str).result() == "1"
            together(*(agent.shutdown for agent in agents))
        return weakref.ref(agents[1])

    def in_use():
        gc.collect()
        return len(list(Path("/proc/self/fd").iterdir())) + len(list(Path("/proc/self/task").iterdir()))

    cycle()
    before = in_use()
    agents = [cycle() for _ in range(10)]
    eventually(lambda: in_use() <= before and not any(agent() for agent in agents))


HANDLERS = {
    "idle": "def busy(): started.set()",
    "sleeping": "def busy(): started.set(); time.sleep(1000)",
    "computing": "def busy(): started.set(); any(False for _ in itertools.count())",
    "nested": "def busy(): started.set(); agent.call(0, 'sleep', 0.01); agent.call(0, 'busy')",
    "stubborn": "def busy():\n started.set()\n while 1:\n  try: time.sleep(0.001)\n  except: pass",
    "coroutine": "async def busy(): started.set(); await asyncio.sleep(1000)",
}


@pytest.mark.parametrize("handler", HANDLERS)
def test_exit_without_shutdown_is_clean(handler):
    source = f"""
        import asyncio, itertools, sys, threading, time
        import numpy, tensorcall as tc
        agent, started = tc.ProcessGroupAgent(), threading.Event()
        exec({HANDLERS[handler]!r})
        for function in busy, time.sleep, numpy.negative:
            agent.serve(function)
        agent.join()
        kept = agent.call(0, "negative", numpy.ones(1 << 20))
        future = agent.call_async(0, "busy").then(str)
        def call_forever():
            while True:
                agent.call(0, "negative", kept)
        threading.Thread(target=call_forever, daemon=True).start()
        threading.Thread(target=agent.shutdown if {handler != "idle"} else None, daemon=True).start()
        started.wait()
        sys.exit(7)
    """
    with program(source) as process:
        assert output_of(process, status=7) == ""


def test_exit_is_clean_while_a_handler_is_inside_pytorch():
    source = """
        import threading, torch, tensorcall as tc
        agent, started = tc.ProcessGroupAgent(), threading.Event()
        @agent.serve
        def busy(x):
            started.set()
            while True:
                try:
                    x @ x
                except SystemExit:
                    pass
        agent.join()
        agent.call_async(0, "busy", torch.ones(200, 200))
        started.wait()
    """
    with program(source) as process:
        assert output_of(process) == ""


def test_the_cores_lines_go_to_logging_alone(caplog, capfd):
    with (
        caplog.at_level(logging.INFO, "tensorcall"),
        group(transports=["tensorpipe", "tcp"], tls=True) as (caller, callee),
    ):
        callee.serve(lambda: int("%s {}"), name="parse")
        caller.send(1, "parse")
        eventually(lambda: "'%s {}'" in caplog.text and "connected to rank 1" in caplog.text)
        assert caller.stats(1).failed_sends == 1
    levels = {record.getMessage()[:12]: record.levelname for record in caplog.records}
    assert levels == {"skipping the": "WARNING", "connected to": "INFO", "the one-way ": "WARNING"}
    assert capfd.readouterr().err == ""


def test_the_log_variable_works_without_setting_up_logging(monkeypatch):
    monkeypatch.setenv("TENSORCALL_LOG", " Info ")
    options = meeting()
    source = "import tensorcall as tc\nwith tc.ProcessGroupAgent() as agent: agent.call(1, 'len', '')"
    peer = tc.ProcessGroupAgent(rank=1, world_size=2, **options)
    logging.getLogger("tensorcall").setLevel(logging.NOTSET)
    peer.serve(len)
    with program(source, options, 0, 2) as process:
        with peer:
            pass
        assert "connected to rank 1" in process.communicate(timeout=WAIT_LIMIT)[1]

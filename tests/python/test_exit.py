"""A program that ends without `shutdown` still delivers what `send` has accepted."""

import threading

import pytest
from support import WAIT_LIMIT, eventually, meeting, output_of, program, worker

import tensorcall as tc

SENDS = """
import multiprocessing, sys, threading
import numpy as np
import tensorcall as tc

def main(agent):
    for number in range(100):
        agent.send(0, "log", number, np.full(1 << (number % 22), number, np.uint8))

def joined():
    agent = tc.ProcessGroupAgent(transports=[{transport!r}])
    agent.join()
    return agent
"""
ENDINGS = {
    "end of script": "main(joined())",
    "sys.exit in a with block": """
with tc.ProcessGroupAgent(transports=[{transport!r}]) as agent:
    main(agent)
    sys.exit()""",
    "late thread": "agent = joined(); threading.Timer(0.2, main, [agent]).start()",
    "forked process": """
child = multiprocessing.get_context("fork").Process(target=lambda: main(joined()))
child.start()
child.join()""",
}


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("ending", ENDINGS)
def test_accepted_sends_arrive_and_exit_does_not_wait_for_their_handlers(ending, transport):
    options, logged, has_exited = meeting(), [], threading.Event()

    def log(number, array):
        assert has_exited.wait(WAIT_LIMIT)
        logged.append(number if (array == number).all() else None)

    source = (SENDS + ENDINGS[ending]).format(transport=transport)
    with program(source, options, 1, 2) as sender:
        agent = tc.ProcessGroupAgent(rank=0, world_size=2, transports=[transport], **options)
        agent.serve(log, serial=True)
        try:
            agent.join()
            output_of(sender)
            has_exited.set()
            eventually(lambda: len(logged) == 100)
        finally:
            agent.close()
    assert logged == list(range(100))


def test_ctrl_c_ends_the_wait_for_a_peer_that_takes_no_more():
    source = """
        import logging, os, signal, threading
        import tensorcall as tc
        logging.disable()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        agent = tc.ProcessGroupAgent()
        agent.join()
        for _ in range(3):
            agent.send(0, "block")
        timer = threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT))
        timer.daemon = True
        timer.start()
    """
    options, gate, calls = meeting(), threading.Event(), []
    agent = tc.ProcessGroupAgent(rank=0, world_size=2, credit_bytes=1, **options)
    agent.serve(lambda: calls.append(None) or gate.wait(WAIT_LIMIT), name="block")
    try:
        with program(source, options, 1, 2) as sender:
            agent.join()
            output_of(sender)
        assert len(calls) < 3
    finally:
        gate.set()
        agent.close()


def test_sends_to_the_agent_itself_have_run():
    source = """
        import time
        import tensorcall as tc
        agent = tc.ProcessGroupAgent()
        agent.serve(lambda number: time.sleep(0.01) or print(number), name="log", serial=True)
        agent.join()
        for number in range(20):
            agent.send(0, "log", number)
    """
    with program(source) as process:
        assert output_of(process).split() == list(map(str, range(20)))


def test_sends_that_follow_the_first_flush_before_its_answer_arrive_too():
    source = """
        import os, signal, threading, time
        import tensorcall as tc
        agent = tc.ProcessGroupAgent(transports=["tcp"])
        agent.join()
        receiver = agent.call(0, "getpid")
        os.kill(receiver, signal.SIGSTOP)

        def send_more():
            while agent.stats(0).made.calls < 3:
                time.sleep(0.01)
            for _ in range(1000):
                agent.send(0, "log", bytes(60_000))
            os.kill(receiver, signal.SIGCONT)

        agent.send(0, "log", b"")
        threading.Thread(target=send_more).start()
    """
    counting = (
        "count = iter(range(1, 2000)); agent.serve(lambda _: next(count) == 1001 and stop.set(), name='log')"
    )
    options = meeting()
    with (
        worker(options, counting, rank=0, world_size=2) as receiver,
        program(source, options, 1, 2) as sender,
    ):
        output_of(sender)
        assert receiver.wait(WAIT_LIMIT) == 0

"""Groups of agents in this process, and programs in others."""

import contextlib
import os
import socket
import subprocess
import sys
import textwrap
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import tensorcall as tc

SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "")
# Seconds after which something that should have happened has not.
WAIT_LIMIT = 180 if SANITIZED else 60


def unused_port():
    """It is left in TIME_WAIT. So for a minute the kernel gives it to no other test, though a server that
    sets SO_REUSEADDR can listen on it."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        server.accept()[0].close()
        return server.getsockname()[1]


def meeting():
    """Options that keep one group apart from every other."""
    port = unused_port()
    return {"master_addr": "127.0.0.1", "master_port": port, "job_id": uuid.uuid4().hex, "token": "test"}


def environment(options, rank, world_size):
    return {
        **os.environ,
        "RANK": str(rank),
        "WORLD_SIZE": str(world_size),
        "MASTER_ADDR": options["master_addr"],
        "MASTER_PORT": str(options["master_port"]),
        "TENSORCALL_JOB_ID": options["job_id"],
        "TENSORCALL_TOKEN": options["token"],
    }


def together(*functions):
    with ThreadPoolExecutor(len(functions)) as pool:
        return [future.result() for future in [pool.submit(function) for function in functions]]


@contextlib.contextmanager
def group(size=2, **options):
    """Joined agents that each serve `echo`."""
    options = {**meeting(), **options}
    agents = [tc.ProcessGroupAgent(rank=rank, world_size=size, **options) for rank in range(size)]
    try:
        for agent in agents:
            agent.serve(lambda value: value, name="echo")
        together(*(agent.join for agent in agents))
        yield agents
    finally:
        for agent in agents:
            agent.close()


@contextlib.contextmanager
def program(source, options=None, rank=0, world_size=1):
    """A Python process with pipes for all three streams."""
    with subprocess.Popen(
        [sys.executable, "-u", "-c", textwrap.dedent(source)],
        env=environment(options or meeting(), rank, world_size),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()
            if SANITIZED and not process.stderr.closed:
                # A report that no test has read must still reach CTest.
                os.set_blocking(process.stderr.fileno(), False)
                os.write(2, process.stderr.buffer.read() or b"")


def output_of(process, status=0):
    """Requires that exit status, and nothing on standard error."""
    out, errors = process.communicate(timeout=WAIT_LIMIT)
    assert (process.returncode, errors) == (status, ""), f"{process.returncode}: {errors}"
    return out


def eventually(condition):
    deadline = time.monotonic() + WAIT_LIMIT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def with_short_timeout(attempt, shortest=0.1):
    """Runs `attempt(timeout)`, in which one wait must reach that timeout and the others must not. If a busy
    machine makes another one time out, it starts over with ten times as long."""
    timeout = shortest
    while timeout < WAIT_LIMIT:
        try:
            return attempt(timeout)
        except tc.TimeoutError:
            pass
        except AssertionError as error:
            # `pytest.raises` has met the message of another wait.
            if not isinstance(error.__context__, tc.TimeoutError):
                raise
        timeout *= 10
    return attempt(WAIT_LIMIT)


_WORKER = """
import os, sys, threading
import tensorcall as tc
agent, stop = tc.ProcessGroupAgent(**{keywords!r}), threading.Event()
agent.serve(lambda value: value, name="echo")
agent.serve(lambda: print("blocked") or threading.Event().wait(), name="block")
agent.serve(os.getpid)
agent.serve(stop.set, name="stop")
{source}
with agent:
    stop.wait()
"""


def worker(options, source="", **keywords):
    """A process whose agent serves a few functions, and shuts down once one of them, `stop`, is called."""
    return program(_WORKER.format(keywords=keywords, source=textwrap.dedent(source)), options)


@contextlib.contextmanager
def joined(options, **keywords):
    """An agent in this process, which is closed afterwards."""
    agent = tc.ProcessGroupAgent(**{"join_timeout": WAIT_LIMIT, **options, **keywords})
    try:
        agent.join()
        yield agent
    finally:
        agent.close()

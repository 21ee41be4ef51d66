"""A finalizer can run on any thread that has the GIL, in the middle of whatever that thread is doing."""

import threading
import weakref

import numpy as np
import pytest
from support import eventually, group, output_of, program

import tensorcall as tc


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("wait", ["call", "result"])
def test_a_wait_from_a_finalizer_of_a_result_ends_by_its_timeout(transport, wait):
    release, ended = threading.Event(), threading.Event()
    seen = []

    def finalize():
        try:
            caller = second.with_options(timeout=0.02)
            caller.call(0, "wait") if wait == "call" else second.call_async(0, "wait").result(0.02)
        except tc.TimeoutError:
            seen.append(wait)
        ended.set()

    def make():
        result = np.ones(1 << 22)
        weakref.finalize(result, finalize)
        return result

    with group(transports=[transport]) as (first, second):
        first.serve(release.wait)
        second.serve(make)
        try:
            first.call(1, "make")
            eventually(lambda: first.call(1, "echo", ended.is_set()))
            assert seen == [wait]
        finally:
            release.set()


def test_a_finalizer_that_waits_for_the_future_being_decoded_gets_an_error():
    source = """
        import weakref, tensorcall as tc

        def finalize():
            try:
                future.result(0.02)
            except tc.UsageError as error:
                print(error)

        class Reply:
            def __setstate__(self, state):
                # As if the garbage collector ran here.
                weakref.finalize(Reply(), finalize)

        def make():
            reply = Reply()
            reply.state = 1
            return reply

        agent = tc.ProcessGroupAgent(allow=[Reply])
        agent.serve(make)
        with agent:
            future = agent.call_async(0, "make")
            print(type(future.result()).__name__)
    """
    with program(source) as process:
        error, result = output_of(process).splitlines()
    assert "finalizer" in error
    assert result == "Reply"

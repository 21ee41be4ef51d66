"""Objects in forked processes, which stand for the actors of Ray and the workers of vLLM."""

import asyncio
import gc
import inspect
import multiprocessing
import os
import traceback
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import torch
from support import WAIT_LIMIT

forking = multiprocessing.get_context("fork")


class Remote:
    """`remote.method.remote(...)` gives a future, as an actor's handle does. Calls run one at a time."""

    def __init__(self, make, *args, **variables):
        # Otherwise a collection in the child would copy most of this process's pages.
        gc.freeze()
        self._pipe, theirs = forking.Pipe()
        self.process = forking.Process(target=_serve, args=(theirs, make, args, variables))
        self.process.start()
        theirs.close()
        self._caller = ThreadPoolExecutor(1)

    def __getattr__(self, name):
        def remote(*args, **keywords):
            return self.run(lambda served: getattr(served, name)(*args, **keywords))

        remote.remote = remote
        return remote

    def run(self, function):
        return self._caller.submit(self._call, function)

    def kill(self):
        self.process.kill()
        self.process.join()

    def _call(self, function):
        self._pipe.send_bytes(cloudpickle.dumps(function))
        assert self._pipe.poll(WAIT_LIMIT), "the process has not answered"
        result, error = cloudpickle.loads(self._pipe.recv_bytes())
        if error:
            raise RuntimeError(error)
        return result


def _serve(pipe, make, args, variables):
    os.environ.update({name: str(value) for name, value in variables.items()})
    torch.set_num_threads(1)
    served = make(*args)
    while True:
        function = cloudpickle.loads(pipe.recv_bytes())
        try:
            result = function(served)
            answer = asyncio.run(result) if inspect.iscoroutine(result) else result, None
        except Exception:
            answer = None, traceback.format_exc()
        pipe.send_bytes(cloudpickle.dumps(answer))


def results(futures):
    return [future.result() for future in list(futures)]


def bits(named):
    return [
        (
            name,
            each.dtype,
            each.shape,
            each.detach().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes(),
        )
        for name, each in named
    ]


def received_bytes(agent):
    return sum(peer.received.wire_bytes for peer in agent.stats().peers.values())

"""Workers of tensorcall.torch, each in a forked process. The process of the tests never becomes one."""

import contextlib
import faulthandler
import multiprocessing
import os
import sys
import tempfile

import torch
from support import WAIT_LIMIT

from tensorcall.torch import rpc

forking = multiprocessing.get_context("fork")


@contextlib.contextmanager
def child(function, *args):
    def run():
        os.environ.setdefault("TENSORCALL_TOKEN", "test")
        faulthandler.dump_traceback_later(WAIT_LIMIT, exit=True, file=sys.__stderr__)
        torch.set_num_threads(1)
        function(*args)

    process = forking.Process(target=run)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def allow_time_to_compile():
    """`torch.compile` takes most of a minute to warm up on a busy machine."""
    faulthandler.dump_traceback_later(5 * WAIT_LIMIT, exit=True, file=sys.__stderr__)


def succeeds(process):
    process.join()
    return process.exitcode == 0


def init(url, rank, world_size=None, **options):
    chosen = rpc.TensorPipeRpcBackendOptions(init_method=url, **options)
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=world_size, rpc_backend_options=chosen)


def on_rank_zero(size=2, survivors=None, **options):
    """Makes a test of a function that runs on rank 0, while the others serve. All must then shut down."""

    def decorate(function):
        def work(url, rank):
            init(url, rank, size, **options)
            if rank == 0:
                function()
            rpc.shutdown()

        def test():
            with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
                ranks = [stack.enter_context(child(work, f"file://{folder}/meeting", i)) for i in range(size)]
                assert all(succeeds(ranks[rank]) for rank in survivors or range(size))

        return test

    return decorate

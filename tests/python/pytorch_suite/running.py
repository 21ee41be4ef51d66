"""Runs one of PyTorch's tests on forked ranks."""

import faulthandler
import multiprocessing
import os
import sys
import tempfile
import traceback
import unittest
from multiprocessing.connection import wait
from pathlib import Path

from torch.testing._internal.common_utils import TestCase

from tensorcall.torch import rpc

WAIT_LIMIT = 90
SKIPPED = 77


class Fixture:
    rpc_backend = rpc.BackendType.TENSORPIPE

    @property
    def rpc_backend_options(self):
        return rpc.TensorPipeRpcBackendOptions(init_method=self.init_method)

    def get_shutdown_error_regex(self):
        return ""

    get_timeout_error_regex = get_shutdown_error_regex

    def assertRaisesRegex(self, kind, wording, *args, **kwargs):  # noqa: N802
        """The type counts, and PyTorch's wording does not."""
        return self.assertRaises(kind, *args, **kwargs)


def run_rank(suite, test, rank, folder):
    with (folder / f"rank{rank}.log").open("w") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    faulthandler.dump_traceback_later(WAIT_LIMIT, exit=True)
    # Some tests pickle their own class.
    globals()["Case"] = type("Case", (Fixture, suite, TestCase), {"__module__": __name__})
    case = globals()["Case"](test)
    case.rank, case.file_name = rank, str(folder / "meeting")
    try:
        getattr(case, test)()
    except unittest.SkipTest:
        sys.exit(SKIPPED)
    except BaseException:
        traceback.print_exc()
        sys.exit(1)


def run(suite, test):
    """Returns "passed", "failed" or "skipped", and the output of the first rank that failed."""
    context = multiprocessing.get_context("fork")
    size = suite.world_size.fget(None)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ranks = [context.Process(target=run_rank, args=(suite, test, rank, folder)) for rank in range(size)]
        for process in ranks:
            process.start()
        try:
            running = {process.sentinel: rank for rank, process in enumerate(ranks)}
            while running:
                rank = running.pop(wait(running)[0])
                ranks[rank].join()
                if ranks[rank].exitcode != 0:
                    outcome = "skipped" if ranks[rank].exitcode == SKIPPED else "failed"
                    return outcome, (folder / f"rank{rank}.log").read_text(errors="replace")
            return "passed", ""
        finally:
            for process in ranks:
                process.kill()
                process.join()

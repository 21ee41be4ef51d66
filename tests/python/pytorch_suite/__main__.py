"""usage: python -m pytorch_suite [--verbose] [PATTERN...]

The exit status is 1 if a test fails that is not listed below, or if under 95% pass.
"""

import argparse
import gc
import multiprocessing
import os
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatchcase

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", TENSORCALL_TOKEN="pytorch suite")

from pytorch_suite.loading import load_suites
from pytorch_suite.running import run
from pytorch_suite.selection import obstacles

# They count as failures.
KNOWN = {
    "test_all_gather_timeout": "It expects slow unpickling to count toward a timeout.",
    "test_backward_unused_send_function": "It expects backward to hang.",
    "test_custom_exception_throw_during_reconstruction": "It compares the error's wording.",
    "test_init_rpc_twice": "It expects a warning that RPC is deprecated.",
    "test_rref_str": "It compares an RRef's wording.",
    "test_send_remote_module_over_the_wire": "It compares the names and the order of private attributes.",
    "test_wait_all_workers_timeout": "It expects shutdown to call a private function that it has replaced.",
}


def timed_run(suite, test):
    began = time.monotonic()
    return *run(suite, test), time.monotonic() - began


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--verbose", action="store_true", help="list every test, and why any is left out")
    arguments = parser.parse_args()

    chosen = []
    for suite in load_suites():
        for test in dir(suite):
            if test.startswith("test_") and any(fnmatchcase(test, each) for each in arguments.patterns):
                if not (private := obstacles(suite, test)):
                    chosen.append((suite, test))
                elif arguments.verbose:
                    print(f"left out {suite.__name__}.{test}: {', '.join(sorted(private))}")
    sys.stdout.flush()
    gc.freeze()

    counts, surprises = Counter(), 0
    # Many of them sleep.
    with ProcessPoolExecutor(3, multiprocessing.get_context("fork")) as pool:
        runs = [pool.submit(timed_run, *each) for each in chosen]
        for (suite, test), each in zip(chosen, runs, strict=True):
            outcome, output, seconds = each.result()
            counts[outcome] += 1
            if outcome != "passed" or arguments.verbose:
                print(
                    f"{outcome} {suite.__name__}.{test} in {seconds:.1f} s. {KNOWN.get(test, '')}", flush=True
                )
            if outcome == "failed" and test not in KNOWN:
                surprises += 1
                print(output)
    ran = counts["passed"] + counts["failed"]
    print(f"{counts['passed']} of {ran} passed. PyTorch itself skips {counts['skipped']} more here.")
    return 1 if surprises or not ran or (counts["passed"] < 0.95 * ran and arguments.patterns == ["*"]) else 0


# At an ordinary exit, libraries that the tests import report leaks of their own.
status = main()
sys.stdout.flush()
os._exit(status)

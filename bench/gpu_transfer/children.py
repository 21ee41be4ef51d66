"""The child processes of a GPU benchmark. Its main process never uses CUDA, so that it can fork them."""

import gc
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from driver.programs import Counters, ProgramError
from python_echo.processes import Tell, forked

from gpu_transfer.gpu import Gpu, NoGpuError, find_gpu

# Enough for a traceback. TensorPipe can log without end.
LOG_CHARACTERS = 3000


class OutOfTimeError(Exception):
    """The run's time is up. That is not the fault of the trial that was running."""


def hold_driver(tell: Tell) -> None:
    """A GPU that no process holds is slow to wake."""
    try:
        tell(find_gpu())
    except NoGpuError as error:
        tell(error)
    signal.pause()


def with_gpu(run: Callable[[Gpu], int]) -> int:
    """Returns the exit status."""
    # Otherwise a collection in a child would copy every page of torch's objects, in the middle of a call.
    gc.freeze()
    try:
        with forked(hold_driver) as holder:
            gpu = holder.recv()
            if isinstance(gpu, NoGpuError):
                print(f"Nothing to measure, because {gpu}.", file=sys.stderr)
                return 2
            return run(gpu)
    except OSError as error:
        print(f"The benchmark failed: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


@contextmanager
def watched(
    body: Callable[[Path, Tell], None], step_timeout_s: float, deadline: float
) -> Iterator[Callable[[str], Counters]]:
    """Runs `body` in a child, with a temporary folder. Yields a function that takes the name of a step, and
    waits for what the child tells next. A ProgramError from that has the end of the child's output."""

    def run(tell: Tell) -> None:
        with log.open("a") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        try:
            body(log.parent, tell)
        except Exception:
            traceback.print_exc()
            # An ordinary exit would wait for threads that the failed contender has left.
            os._exit(1)

    def answer(step: str) -> Counters:
        left = deadline - time.monotonic()
        if not child.poll(min(step_timeout_s, max(left, 0))):
            if left < step_timeout_s:
                raise OutOfTimeError
            raise ProgramError(f"it hung for {step_timeout_s:.0f} s while {step}")
        try:
            counters: Counters = child.recv()
        except EOFError:
            raise ProgramError(f"it failed while {step}") from None
        return counters

    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        log.touch()
        try:
            with forked(run) as child:
                yield answer
        except ProgramError as error:
            output = log.read_text(errors="replace")[-LOG_CHARACTERS:]
            raise ProgramError(f"{error}\n{output}".strip()) from None

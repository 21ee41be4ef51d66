"""Measures one setting of one contender at every size, in fresh processes.

Sizes share the processes, because a CUDA context takes longer to create than a size to measure.
"""

import importlib
import os
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

from driver.programs import Case, Counters, ProgramError
from python_echo.processes import Tell, forked

from gpu_transfer.contenders import CONTENDERS
from gpu_transfer.transfer import measure

SECTION = "gpu"
# Enough for a traceback. TensorPipe can log without end.
LOG_CHARACTERS = 3000


class OutOfTimeError(Exception):
    """The run's time is up. That is not the fault of the trial that was running."""


@dataclass(frozen=True)
class Trial:
    contender: str
    setting: str
    sizes: tuple[int, ...]
    seconds: float
    # The longest that starting, one size or stopping may take.
    step_timeout_s: float

    def __str__(self) -> str:
        return f"{self.setting}/{self.contender}"

    def case(self, size: int) -> Case:
        return Case(SECTION, self.setting, self.contender, size)

    def run(self, deadline: float) -> dict[Case, Counters]:
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder, "log")
            log.touch()
            try:
                return self.collect(log, deadline)
            except ProgramError as error:
                output = log.read_text(errors="replace")[-LOG_CHARACTERS:]
                raise ProgramError(f"{error}\n{output}".strip()) from None

    def collect(self, log: Path, deadline: float) -> dict[Case, Counters]:
        with forked(lambda tell: self.send(log, tell)) as sender:

            def answer(step: str) -> Counters:
                left = deadline - time.monotonic()
                if not sender.poll(min(self.step_timeout_s, max(left, 0))):
                    if left < self.step_timeout_s:
                        raise OutOfTimeError
                    raise ProgramError(f"it hung for {self.step_timeout_s:.0f} s while {step}")
                try:
                    counters: Counters = sender.recv()
                except EOFError:
                    raise ProgramError(f"it failed while {step}") from None
                return counters

            answer("starting")
            figures = {self.case(size): answer(f"sending {size} bytes") for size in self.sizes}
            answer("checking the path and stopping")
            return figures

    def send(self, log: Path, tell: Tell) -> None:
        with log.open("a") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        try:
            # Only here, so that no contender's processes hold another's libraries or threads.
            module = importlib.import_module(f"gpu_transfer.{CONTENDERS[self.contender].module}")
            with module.pair(self.setting, log.parent) as sender:
                tell({})
                for size in self.sizes:
                    tell(measure(sender, size, self.seconds))
        except Exception:
            traceback.print_exc()
            # An ordinary exit would wait for threads that the failed contender has left.
            os._exit(1)
        tell({})

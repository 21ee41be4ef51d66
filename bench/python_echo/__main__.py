"""Imports torch once, then runs a trial in fresh processes for each line of JSON on its standard input.

Each answer is a line of JSON with either `counters` or `error`. Its argument is the driver's process id.
"""

import gc
import importlib
import json
import os
import signal
import sys
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path

from python_echo.bare_bytes import measure_bytes, size_of
from python_echo.contenders import CONTENDERS, SERVICES
from python_echo.echo import Layout, measure
from python_echo.inference import measure_callers
from python_echo.loopback_only import leave_the_network
from python_echo.processes import Tell, die_with, forked, keep_freed_memory, leaving_no_process
from python_echo.sparse import measure_sparse
from python_echo.step import measure_steps
from python_echo.streams import measure_numbers, measure_tensors


@dataclass(frozen=True)
class Trial:
    section: str
    contender: str
    setting: str
    layout: Layout
    seconds: float
    timeout_s: float

    def run(self, folder: Path) -> dict[str, object]:
        log = folder / "log"
        log.touch()
        with leaving_no_process(), forked(lambda tell: self.client(folder, log, tell)) as client:
            try:
                if client.poll(self.timeout_s):
                    return {"counters": client.recv()}
                problem = f"it did not end within {self.timeout_s:.0f} s"
            except EOFError:
                problem = "it ended without a result"
        return {"error": f"{problem}\n{log.read_text(errors='replace')}".strip()}

    def client(self, folder: Path, log: Path, tell: Tell) -> None:
        with log.open("a") as output:
            os.dup2(output.fileno(), sys.stdout.fileno())
            os.dup2(output.fileno(), sys.stderr.fileno())
        try:
            counters = self.measure(folder)
        except Exception:
            traceback.print_exc()
            # An ordinary exit would wait for threads that the failed contender has left.
            os._exit(1)
        tell(counters)

    def measure(self, folder: Path) -> dict[str, float]:
        if self.section == "sparse":
            return measure_sparse(self.contender, self.setting, self.layout[0][2][0], folder, self.seconds)
        contender = SERVICES.get(self.section, CONTENDERS)[self.contender]
        if contender.keeps_freed_memory:
            keep_freed_memory()
        if contender.loopback_only:
            leave_the_network()
        # Only here, so that no contender's processes hold another's libraries or threads.
        module = importlib.import_module(f"python_echo.{contender.module}")
        if contender.bare_bytes:
            size = size_of(self.layout)
            with module.bytes_pair(self.setting, size, folder) as call:
                return measure_bytes(call, size, self.seconds)
        if self.section == "python_step":
            with module.halves(self.setting, folder) as step:
                return measure_steps(step, list(self.layout[0][2]), self.seconds)
        if self.section == "python_replay":
            count, width = self.layout[0][2]
            with module.replay_buffer(self.setting, width, folder) as sample:
                replay = importlib.import_module("python_echo.replay")
                counters: dict[str, float] = replay.measure_samples(sample, count, width, self.seconds)
                return counters
        if self.section == "python_stream":
            with module.number_stream(self.setting, folder) as stream:
                return measure_numbers(stream, self.seconds)
        if self.section == "python_tensor_stream":
            size = size_of(self.layout)
            with module.tensor_stream(self.setting, size, folder) as stream:
                return measure_tensors(stream, size, self.seconds)
        if self.section == "python_batch":
            with module.callers(self.setting, folder) as callers:
                return measure_callers(callers, self.seconds)
        with module.pair(self.setting, folder) as remote:
            return measure(remote, self.layout, self.seconds)


def main(driver: int) -> None:
    # As an exception, so that a trial's processes and files go too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    die_with(driver, signal.SIGTERM)
    # Otherwise a collection in a child would copy every page of torch's objects, in the middle of a call.
    gc.freeze()
    for line in sys.stdin:
        with tempfile.TemporaryDirectory() as folder:
            answer = Trial(**json.loads(line)).run(Path(folder))
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))

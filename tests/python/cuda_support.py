"""A process that lends its agents to the CUDA tests, and what both sides do on a GPU."""

import contextlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from support import meeting, program

import tensorcall as tc

ON_STAND_IN = os.environ.get("STAND_IN_CUDA") == "1"


@dataclass
class Box:
    contents: object


def hold_back():
    """Keeps the current stream busy for long enough that whatever does not wait for it comes first."""
    sys.modules["torch"].cuda._sleep(100_000_000)


class Remote:
    """Another process, with as many agents as the tests want. Starting one with PyTorch takes seconds."""

    def __init__(self, control, process):
        self._control = control
        self.process = process

    def run(self, source, **variables):
        """Runs statements there, and returns `result`. `kept` is the last argument of a call of `keep`."""
        return self._control.call(1, "run", source, variables)

    def join(self, **options):
        """Makes `agent` there. Returns a future that is done once that has joined."""
        return self._control.call_async(1, "join", **options)

    @contextlib.contextmanager
    def agent(self, theirs=None, **ours):
        """An agent here whose peer, rank 1, is there. That one has the options `theirs`."""
        common = {**meeting(), "world_size": 2}
        joined = self.join(rank=1, name="there", **common, **theirs or {})
        agent = tc.ProcessGroupAgent(rank=0, name="here", allow=[Box], **common, **ours)
        try:
            agent.join()
            joined.result()
            yield agent
        finally:
            agent.close()


@contextlib.contextmanager
def remote(prelude=""):
    options = meeting()
    source = f"import os, sys\n{prelude}\nsys.path.append({str(Path(__file__).parent)!r})\n"
    control = tc.ProcessGroupAgent(rank=0, world_size=2, **options)
    with program(source + "import cuda_support; cuda_support.lend_agents()", options, 1, 2) as process:
        try:
            control.join()
            yield Remote(control, process)
        finally:
            control.close()
            process.kill()
            print(process.stderr.read(), end="", file=sys.stderr)


def lend_agents():
    scope = {"tc": tc, "sys": sys, "hold_back": hold_back}
    control = tc.ProcessGroupAgent()

    @control.serve
    def run(source, variables):
        scope.update(variables, torch=sys.modules.get("torch"))
        exec(source, scope)
        return scope.pop("result", None)

    @control.serve
    def join(**options):
        agent = scope["agent"] = tc.ProcessGroupAgent(allow=[Box], **options)
        agent.serve(lambda value: value, name="echo")
        agent.serve(lambda value: scope.update(kept=value), name="keep")
        agent.serve(lambda value: (str(value.device), value.tolist()), name="read")
        agent.serve(lambda source, **variables: run(source, variables), name="run")
        agent.join()

    control.join()
    sys.stdin.read()

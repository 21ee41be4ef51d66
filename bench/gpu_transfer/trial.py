"""Measures one setting of one contender at every size, in fresh processes.

Sizes share the processes, because a CUDA context takes longer to create than a size to measure.
"""

import importlib
from dataclasses import dataclass
from pathlib import Path

from driver.programs import Case, Counters
from python_echo.processes import Tell

from gpu_transfer.children import watched
from gpu_transfer.contenders import CONTENDERS
from gpu_transfer.transfer import measure

SECTION = "gpu"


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
        with watched(self.send, self.step_timeout_s, deadline) as answer:
            answer("starting")
            figures = {self.case(size): answer(f"sending {size} bytes") for size in self.sizes}
            answer("checking the path and stopping")
            return figures

    def send(self, folder: Path, tell: Tell) -> None:
        # Only here, so that no contender's processes hold another's libraries or threads.
        module = importlib.import_module(f"gpu_transfer.{CONTENDERS[self.contender].module}")
        with module.pair(self.setting, folder) as sender:
            tell({})
            for size in self.sizes:
                tell(measure(sender, size, self.seconds))
        tell({})

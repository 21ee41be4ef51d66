"""The examples that train something do learn."""

import os
import re
import runpy
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch.optim
from support import environment, meeting
from workers import child, succeeds

EXAMPLES = Path(__file__).parents[2] / "examples"
# The first optimizer imports much of PyTorch, which the forked ranks then need not.
torch.optim.SGD([torch.ones(1)])


@pytest.mark.parametrize(
    ("name", "ranks", "has_learnt"),
    [
        ("parameter_server", 3, lambda first, last: last < first / 4),
        ("split_model", 2, lambda first, last: last < first / 4),
        ("actor_learner", 3, lambda first, last: last > first + 0.25),
    ],
)
def test_an_example_learns(name, ranks, has_learnt, capfd):
    options = meeting()

    def run(rank):
        os.environ.update(environment(options, rank, ranks))
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")

    with ExitStack() as stack:
        assert all(map(succeeds, [stack.enter_context(child(run, rank)) for rank in range(ranks)]))
    figures = [float(each) for each in re.findall(r"(?:loss|reward) (\S+\d)", capfd.readouterr().out)]
    assert has_learnt(figures[0], figures[-1]), figures

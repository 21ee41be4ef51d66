"""The examples that train something do learn."""

import os
import re
import runpy
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch.optim
from support import environment, meeting
from workers import child, succeeds

EXAMPLES = Path(__file__).parents[2] / "examples"
# The first optimizer imports much of PyTorch, which the forked ranks then need not.
torch.optim.SGD([torch.ones(1)])


def run_example(name, ranks, *arguments):
    options = meeting()

    def run(rank):
        os.environ.update(environment(options, rank, ranks))
        sys.argv[1:] = arguments
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")

    with ExitStack() as stack:
        assert all(map(succeeds, [stack.enter_context(child(run, rank)) for rank in range(ranks)]))


@pytest.mark.parametrize(
    ("name", "ranks", "arguments", "has_learnt"),
    [
        ("parameter_server", 3, [], lambda first, last: last < first / 4),
        # Its reader may first look when training is far along. An untrained model's loss is about 1.
        ("train_and_serve", 4, [], lambda _, last: last < 1 / 4),
        ("split_model", 2, [], lambda first, last: last < first / 4),
        ("actor_learner", 3, [], lambda first, last: last > first + 0.25),
        ("deepfm", 3, ["--steps=75"], lambda first, last: last < first - 0.05),
    ],
)
def test_an_example_learns(name, ranks, arguments, has_learnt, capfd):
    run_example(name, ranks, *arguments)
    figures = [float(each) for each in re.findall(r"(?:loss|reward) (\S+\d)", capfd.readouterr().out)]
    assert has_learnt(figures[0], figures[-1]), figures


@pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").exists(), reason="it needs dataset-fashion-mnist"
)
def test_the_federated_example_learns_with_a_tenth_of_the_uploads(tmp_path, capfd):
    run_example("federated", 3, "--rounds=12", f"--plot={tmp_path}/plot.svg")
    rows = re.findall(r"round +12: 50 updates, +(\S+) MB up.* accuracy (\S+)%", capfd.readouterr().out)
    (plain_bytes, plain_accuracy), (top_k_bytes, top_k_accuracy) = ([*map(float, row)] for row in rows)
    assert top_k_bytes < plain_bytes / 10
    assert min(plain_accuracy, top_k_accuracy) > 68
    assert "MB uploaded" in (tmp_path / "plot.svg").read_text()

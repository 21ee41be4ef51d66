"""The programs in the guides to weight sync and to leaving PyTorch's RPC print what those pages show."""

import os
import re
import runpy
import shlex
import sys
from contextlib import ExitStack

import pytest
import torch
from manual import ROOT
from support import environment, meeting
from unedited_programs import ENVIRONMENT
from workers import child, succeeds

import tensorcall as tc

# The first optimizer imports much of PyTorch, which the forked ranks then need not.
torch.optim.SGD([torch.ones(1)])


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


@pytest.fixture
def printed_by(tmp_path, capfd):
    """Runs a program as a guide's command does, but forks the ranks, which saves importing PyTorch."""

    def run(program, command):
        launch = re.fullmatch(
            r"(?:torchrun --nproc-per-node (\d)|tensorcall run -n (\d) python) (.*)\n", command
        )
        ranks, arguments, options = int(launch[1] or launch[2]), shlex.split(launch[3]), meeting()
        (tmp_path / arguments[-1]).write_text(program)

        def work(rank):
            os.chdir(tmp_path)
            os.environ.update(environment(options, rank, ranks) | ENVIRONMENT)
            if arguments[0] == "-m":
                sys.argv[:] = arguments[1:]
                runpy.run_module(arguments[1], run_name="__main__")
            else:
                runpy.run_path(arguments[0], run_name="__main__")

        with ExitStack() as stack:
            assert all(map(succeeds, [stack.enter_context(child(work, rank)) for rank in range(ranks)]))
        return capfd.readouterr().out

    return run


def test_the_weight_sync_guide_sends_the_model_once_and_then_only_changes(printed_by):
    (program,), (command,), (shown,) = (
        blocks("guides/weight-sync.md", each) for each in ("py", "sh", "text")
    )
    printed = printed_by(program, command)
    # How many elements a step changes depends on the processor's rounding.
    size = re.compile(r"[\d.]+(?= MB)")
    assert size.sub("", printed) == size.sub("", shown)
    assert [*map(float, size.findall(printed))] == pytest.approx([*map(float, size.findall(shown))], abs=0.5)


@pytest.mark.parametrize("step", ["no edit", "one import", "native"])
def test_each_step_away_from_pytorchs_rpc_prints_the_same(step, printed_by):
    page = "guides/leaving-torch-rpc.md"
    (original, new_import, native), (drop_in, plain) = blocks(page, "py"), blocks(page, "sh")
    program, command = {
        "no edit": (original, drop_in),
        "one import": (original.replace("import torch.distributed.rpc as rpc\n", new_import), plain),
        "native": (native, plain),
    }[step]
    if step != "native":
        program += "from tensorcall.torch import rpc as ours\nassert rpc.rpc_sync is ours.rpc_sync\n"
    assert [printed_by(program, command)] == blocks(page, "text")


def test_the_page_on_resources_names_options_that_exist(monkeypatch):
    for name, value in environment(meeting(), 0, 1).items():
        monkeypatch.setenv(name, value)
    names = {"tc": tc}
    (example,) = blocks("resources.md", "py")
    exec(example, names)
    with names["agent"] as agent:
        assert agent.all_gather("joined") == ["joined"]

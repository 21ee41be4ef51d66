"""The programs of the tutorial, and of the guide to actors, print what their pages show."""

import os
import re
import secrets
from pathlib import Path

import pytest
from commands import TENSORCALL
from machines import PYTHON, succeed
from manual import snippet

pytest_plugins = ["machines"]

FIRST = snippet("tutorial", "def total")


@pytest.fixture
def shell(start, tmp_path):
    """Starts a reader's commands in the test's folder."""
    path = os.pathsep.join([str(TENSORCALL.parent), str(Path(PYTHON).parent), os.environ["PATH"]])
    return lambda commands, **where: start("sh", "-ec", f'cd "$0"\n{commands}', tmp_path, PATH=path, **where)


def with_ending(step):
    return FIRST.text[: FIRST.text.index("with agent:")] + step.text


def without_status(output):
    """A timeout has this sentence only if the peer has answered in time."""
    return re.sub(r"\. Shortly before, .*", "", output)


@pytest.mark.parametrize(
    ("block", "program_of"),
    [
        pytest.param(FIRST, lambda block: block.text, id="a call"),
        pytest.param(snippet("tutorial", "call_async"), with_ending, id="several ranks"),
        pytest.param(snippet("tutorial", "def nap"), with_ending, id="errors"),
        pytest.param(snippet("guides/actors-and-streams", "Engine"), lambda block: block.text, id="actors"),
    ],
)
def test_a_program_on_one_machine(block, program_of, shell, tmp_path):
    command = block.next("sh").text
    (tmp_path / command.split()[-1]).write_text(program_of(block))
    status, output = shell(f"exec {command}").finish()
    assert (status, without_status(output)) == (0, without_status(block.next("text").text))


def test_the_first_program_on_two_machines(shell, nodes, tmp_path):
    (tmp_path / "first.py").write_text(FIRST.text)
    exports = snippet("tutorial", "export", "sh")
    variables = exports.text.replace("YOUR_TOKEN", secrets.token_hex(32))
    commands = exports.next("sh").text.splitlines()
    ranks = [
        shell(f"{variables}exec env {each}", on=node) for each, node in zip(commands, nodes, strict=True)
    ]
    succeed(*ranks)
    assert [rank.said() for rank in ranks] == [exports.next("text").text, ""]

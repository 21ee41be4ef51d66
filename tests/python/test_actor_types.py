"""What a type checker sees of an actor's methods."""

import re
import subprocess
import sys
from pathlib import Path

PROGRAM = """
from collections.abc import Iterator
import tensorcall as tc

agent = tc.ProcessGroupAgent()

@agent.serve_class
class Engine:
    def __init__(self, name: str) -> None: ...
    def load(self, version: int) -> bool: return True
    async def status(self) -> str: return ""
    @tc.method
    def generate(self, prompt: str) -> Iterator[int]: yield 0

engine = agent.create("gen0", Engine, "gpt2")
reveal_type(engine.load(1))  # bool
reveal_type(tc.method(engine.load).call_async(1).result())  # bool
reveal_type(tc.method(engine.status)())  # str
reveal_type(next(engine.generate.stream("text")))  # int
agent.call_all([engine, "gen1"], "load", 1)
agent.create("gen0", "Engine").anything.send(1)
agent.create("gen0", Engine, 2)  # error
engine.load("text")  # error
engine.unload()  # error
tc.method(engine.load).send()  # error
engine.generate.stream(1)  # error
"""


def test_mypy_checks_calls_through_a_handle(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    # The package's own imports, such as PyTorch, would take a minute and tell nothing here.
    settings = "no_site_packages = True\nfollow_imports = silent\n"
    (tmp_path / "mypy.ini").write_text(f"[mypy]\nmypy_path = {Path(__file__).parents[2]}/python\n{settings}")
    command = [sys.executable, "-m", "mypy", "--strict", "program.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False).stdout
    found = re.findall(
        r'^program.py:(\d+): (?:(error)|note: Revealed type is "(?:builtins\.)?(\w+)")', report, re.MULTILINE
    )
    expected = {
        number: line.split("# ")[1] for number, line in enumerate(PROGRAM.split("\n"), 1) if "  # " in line
    }
    assert {int(number): error or kind for number, error, kind in found} == expected, report

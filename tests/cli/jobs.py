"""Runs `tensorcall run` on real processes. TENSORCALL names the command.

Every process of a job holds the job's output pipe, so the end of the output proves that none is left.
"""

import os
import subprocess
import sys
import textwrap

TENSORCALL = os.environ["TENSORCALL"]
WAIT_LIMIT = 60
JOB_VARIABLES = {"MASTER_PORT", "PYTHONUNBUFFERED", "TENSORCALL_ELASTIC", "TENSORCALL_TOKEN"}

# Ranks that wait to be stopped do so for longer than a test waits, but not for ever.
PRELUDE = f"""
import json, os, signal, socket, subprocess, sys, time
rank = int(os.environ["RANK"])
restarts = int(os.environ["TENSORCALL_RESTART_COUNT"])
def say(line): os.write(1, f"{{line}}\\n".encode())
def wait(): time.sleep({2 * WAIT_LIMIT})
"""


def python(script: str) -> list[str]:
    return [sys.executable, "-S", "-c", PRELUDE + textwrap.dedent(script)]


class Job(subprocess.Popen[str]):
    def __init__(self, *words: str, env: dict[str, str] | None = None, via: tuple[str, ...] = ()) -> None:
        inherited = {name: value for name, value in os.environ.items() if name not in JOB_VARIABLES}
        super().__init__(
            [*via, TENSORCALL, *words],
            env=inherited | (env or {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def expect(self, *lines: str) -> None:
        """Reads these lines, in any order."""
        found = [self.stdout.readline().strip() for _ in lines]
        assert sorted(found) == sorted(lines), found

    def finish(self, stdin: str = "") -> tuple[int, str, str]:
        output, errors = self.communicate(stdin, timeout=WAIT_LIMIT)
        return self.returncode, output, errors


def shell(line: str) -> tuple[str, ...]:
    """For `via`: "$@" stands for the launcher."""
    return ("bash", "-o", "pipefail", "-c", line, "bash")

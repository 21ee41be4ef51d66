"""Real groups under `tensorcall run`: restarts, and the commands that find a job."""

import contextlib
import json
import os
import secrets
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from commands import TENSORCALL, answer, command
from support import WAIT_LIMIT, eventually

MEMBER = """
import os, signal, tensorcall as tc
agent = tc.ProcessGroupAgent()
agent.serve(lambda *arguments: [os.getpid(), *arguments], name="pid")
agent.serve(lambda name: os.environ[name], name="variable")
agent.serve(lambda peer: agent.call(peer, "pid"), name="ask")
agent.join()
os.write(1, f"{os.getpid()}\\n".encode())
signal.pause()
"""


@contextlib.contextmanager
def job(*options, ranks=2, **variables):
    """Yields the launcher, and the process ids of the ranks once they have joined."""
    words = [TENSORCALL, "run", "-n", str(ranks), *options, sys.executable, "-c", MEMBER]
    environment = {**os.environ, "TENSORCALL_TOKEN": "", **variables}
    with subprocess.Popen(words, env=environment, stdout=subprocess.PIPE, text=True) as launcher:
        try:
            yield launcher, {int(launcher.stdout.readline()) for _ in range(ranks)}
        finally:
            launcher.terminate()
            launcher.wait(WAIT_LIMIT)


def call(*words, **variables):
    return json.loads(command("call", *words, **variables).stdout)


def pids_in(found):
    return {member["pid"] for member in found["members"]}


def test_the_commands_find_a_job_whose_port_and_token_the_launcher_picked():
    with job() as (launcher, pids):
        chosen = ("--pid", launcher.pid)
        token, job_id = (call(*chosen, 1, "variable", f'"TENSORCALL_{name}"') for name in ("TOKEN", "JOB_ID"))
        # Other tests run jobs at the same time, which the id leaves out.
        alone = {"TENSORCALL_TOKEN": "", "TENSORCALL_JOB_ID": job_id}
        top = command("top", "--once", "--json", **alone)
        assert pids_in(json.loads(top.stdout)) == pids
        assert f"using --pid {launcher.pid}  (-n 2 {sys.executable}"[:60] in top.stderr
        assert pids_in(answer("doctor", **alone)) == pids
        assert call("worker1", "pid", **alone)[0] in pids
        assert call("--job-id", job_id, 0, "pid", "[1,2]", "{}", -3, TENSORCALL_TOKEN="")[1:] == [
            [1, 2],
            {},
            -3,
        ]
        for first in ("{}", "-3", '""'):
            assert call(0, "pid", first, **alone)[1:] == [json.loads(first)]
        assert token not in top.stdout + top.stderr
        assert all(token not in Path(f"/proc/{pid}/cmdline").read_text() for pid in {launcher.pid, *pids})


def test_several_jobs_are_listed_and_a_killed_one_is_not():
    own = {"TENSORCALL_TOKEN": secrets.token_hex(16)}
    with job(**own) as (first, pids), job(ranks=1, **own) as (second, _):
        for words in (["top"], ["call", 0, "pid"]):
            listed = command(*words, status=1, **own).stderr
            assert f"  --pid {first.pid}  (-n 2 " in listed and f"  --pid {second.pid}  (-n 1 " in listed
        machine = command("doctor", "--json", **own)
        assert "2 of your jobs" in machine.stderr and "members" not in json.loads(machine.stdout)
        second.kill()
        second.wait(WAIT_LIMIT)
        assert pids_in(answer("top", "--once", **own)) == pids


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can run a job as another user")
def test_not_even_root_finds_another_users_job():
    own = {"TENSORCALL_TOKEN": secrets.token_hex(16)}
    # The capability lets that user read the build, wherever it is.
    nobody = ["setpriv", "--reuid=65534", "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    if subprocess.run([*nobody, "true"], capture_output=True, check=False).returncode != 0:
        pytest.skip("this container does not let root become another user who can read the build")
    words = [*nobody, TENSORCALL, "run", "-n", "1", "sh", "-c", "echo; read -r _"]
    with subprocess.Popen(
        words, env=os.environ | own, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as launcher:
        assert launcher.stdout.readline() == b"\n"
        found = command("doctor", "--json", **own)
        assert found.stderr == "" and "members" not in json.loads(found.stdout)


def test_a_restarted_member_and_a_restarted_rank_0_rejoin_their_group():
    with job("--elastic", "--max-restarts=1") as (launcher, _):
        chosen = ("--pid", launcher.pid)

        def pid_by_way_of(asked, rank):
            # News of a restart takes a moment to reach the other member.
            words = [TENSORCALL, "call", *map(str, (*chosen, asked, "ask", rank))]
            done = subprocess.run(words, capture_output=True, timeout=WAIT_LIMIT, check=False)
            return json.loads(done.stdout)[0] if done.returncode == 0 else None

        for rank in (1, 0):
            os.kill(call(*chosen, rank, "pid")[0], signal.SIGKILL)
            new = int(launcher.stdout.readline())
            eventually(lambda rank=rank, new=new: pid_by_way_of(1 - rank, rank) == new)
        os.kill(new, signal.SIGKILL)
        assert launcher.wait(WAIT_LIMIT) == 128 + signal.SIGKILL

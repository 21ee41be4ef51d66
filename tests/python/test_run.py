"""Real groups under `tensorcall run`: restarts, and the commands that find a job."""

import contextlib
import json
import os
import secrets
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from commands import TENSORCALL, answer, command
from support import WAIT_LIMIT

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


def patiently(*words, until=lambda output: True, **variables):
    """The commands give a group only seconds to answer, which a busy machine may exceed."""
    deadline = time.monotonic() + WAIT_LIMIT
    while True:
        done = subprocess.run(
            [TENSORCALL, *map(str, words)],
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=2 * WAIT_LIMIT,
            check=False,
        )
        if done.returncode == 0 and until(json.loads(done.stdout)):
            return done
        assert time.monotonic() < deadline, done.stdout + done.stderr


def call(*words, **variables):
    return json.loads(patiently("call", *words, **variables).stdout)


def expect_members(pids, *words, **variables):
    def are_all_there(found):
        return {member.get("pid") for member in found["members"]} == pids

    return patiently(*words, "--json", until=are_all_there, **variables)


def test_the_commands_find_a_job_whose_port_and_token_the_launcher_picked(tmp_path):
    with job() as (launcher, pids):
        chosen = ("--pid", launcher.pid)
        token, job_id = (call(*chosen, 1, "variable", f'"TENSORCALL_{name}"') for name in ("TOKEN", "JOB_ID"))
        # Other tests run jobs at the same time, which the id leaves out.
        alone = {"TENSORCALL_TOKEN": "", "TENSORCALL_JOB_ID": job_id, "XDG_CONFIG_HOME": str(tmp_path)}
        top = expect_members(pids, "top", "--once", **alone)
        assert f"using --pid {launcher.pid}  (-n 2 {sys.executable}"[:60] in top.stderr
        expect_members(pids, "doctor", **alone)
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
        expect_members(pids, "top", "--once", **own)


def test_a_job_without_an_agent_is_a_problem_only_if_it_is_named():
    own = {"TENSORCALL_TOKEN": secrets.token_hex(16)}
    words = [TENSORCALL, "run", "-n", "1", "sh", "-c", "echo; read -r _"]
    theirs = os.environ | own | {"TENSORCALL_TRANSPORTS": "shm,custom"}
    with subprocess.Popen(words, env=theirs, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as launcher:
        assert launcher.stdout.readline() == b"\n"
        found = answer("doctor", **own)
        assert found["problems"] == [] and "cannot attach" in found["unanswered"]
        named = answer("doctor", "--pid", launcher.pid, status=1)
        assert any("cannot attach" in each["problem"] for each in named["problems"])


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
        for rank in (1, 0):
            os.kill(call(*chosen, rank, "pid")[0], signal.SIGKILL)
            new = int(launcher.stdout.readline())
            # This fails until news of the restart has reached the other member.
            assert call(*chosen, 1 - rank, "ask", rank) == [new]
        os.kill(new, signal.SIGKILL)
        assert launcher.wait(WAIT_LIMIT) == 128 + signal.SIGKILL

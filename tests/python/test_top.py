"""`tensorcall top`, and the doctor's look at a group."""

import contextlib
import json
import os
import pty
import re
import signal
import socket
import subprocess
import threading

import pytest
from commands import AWKWARD, STAND_IN_NVML, TENSORCALL, TOKEN, address_of, answer, command
from support import WAIT_LIMIT, eventually, group, joined, meeting, worker


@pytest.fixture
def place():
    return {**meeting(), "token": TOKEN}


@contextlib.contextmanager
def stuck_group(place, **options):
    """Rank 0 waits for rank 2."""
    release = threading.Event()
    with group(3, **place, **options) as agents:
        agents[2].serve(release.wait, name=AWKWARD)
        agents[0].serve(abs, name="<\x1b[31m>")
        agents[0].call(0, "<\x1b[31m>", 1)
        agents[0].call(1, "echo", bytes(5000))
        call = agents[0].call_async(2, AWKWARD)
        eventually(lambda: agents[2].stats().running_handlers == 1)
        try:
            yield agents
        finally:
            release.set()
            call.result()


def members_in_top(*words, answering, **variables):
    """It gives a member a second to answer, which a busy machine may exceed. Then it looks again."""
    looks = []

    def all_have_answered():
        looks.append(answer("top", *words, "--once", **variables)["members"])
        return sum("cpu_percent" in each for each in looks[-1]) >= answering

    eventually(all_have_answered)
    return looks[-1]


@pytest.mark.parametrize(
    "options", [{}, {"transports": ["shm"]}, {"transports": ["tensorpipe"]}, {"tls": True}], ids=str
)
def test_it_shows_every_members_figures_without_becoming_one(place, options):
    with stuck_group(place, **options) as agents:
        members = members_in_top(address_of(place), answering=3, TENSORCALL_TLS=str(options.get("tls", "")))
        assert [(each["name"], each["state"], each["pid"]) for each in members] == [
            (f"worker{rank}", "answers", os.getpid()) for rank in range(3)
        ]
        assert all(each["resident_bytes"] > 1e6 and each["cpu_percent"] >= 0 for each in members)
        made = members[0]["stats"]["peers"]["1"]["functions"]["echo"]["made"]
        assert (made["calls"], made["calls_per_s"], made["sent"]["payload_bytes"]) == (1, 0, 5000)
        assert members[2]["stats"]["functions"][AWKWARD]["served"]["in_flight"] == 1
        assert len(agents[1].members()) == 3 and list(agents[1].stats().peers) == [0]


def test_the_screen_says_who_waits_for_whom_and_obeys_no_name(place):
    with stuck_group(place):
        screen = command("top", place["master_port"], "--once").stdout
    assert re.search(r'^0 +worker0 +[\d.]+ m?s on rank 2: say "hi"', screen, re.MULTILINE)
    assert re.search(r"^1 +echo +served +1 .* 10.0 kB .* shm payload_only$", screen, re.MULTILINE)
    assert "\x1b" not in screen and r"<\x1b[31m>" in screen


def test_it_is_live_on_a_terminal_fits_it_and_ends_with_the_group(place):
    near, far = pty.openpty()
    subprocess.run(["stty", "rows", "24"], stdin=far, check=True)
    with group(8, **place) as agents, os.fdopen(near) as terminal:
        top = subprocess.Popen(
            [TENSORCALL, "top", f"tcp://{address_of(place)}", "--interval=0.05"],
            stdout=far,
            env={"TENSORCALL_TOKEN": TOKEN},
        )
        os.close(far)
        assert "OLDEST CALL" in terminal.readline()
        for agent in agents:
            for rank in range(8):
                agent.call(rank, "echo", 1)
        while "more, which --once shows" not in terminal.readline():
            pass
        for agent in agents:
            agent.close()
        rest = []
        with contextlib.suppress(OSError):
            rest.extend(terminal)
    assert top.wait(WAIT_LIMIT) == 0
    screens = "".join(rest).split("\x1b[H")
    assert "RANK" in screens[-1] and all(each.count("\n") < 24 for each in screens)


def test_a_ranks_process_id_gives_the_address_and_a_frozen_member_is_named(place, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(STAND_IN_NVML))
    with (
        worker(place, elastic=True, name="founder") as founder,
        joined(place, elastic=True, name="hidden", dial_only=True),
        worker(place, elastic=True, rank=-1, name="frozen") as frozen,
        joined(place, elastic=True, name="here") as agent,
    ):
        eventually(lambda: len(agent.members()) == 4)
        frozen.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, frozen.pid, os.WSTOPPED)
        seen = members_in_top("--pid", founder.pid, answering=2, TENSORCALL_TOKEN="another")
        found = answer("doctor", address_of(place), status=1)
    members = {each["name"]: each for each in seen}
    states = {"founder": "answers", "hidden": "dials_only", "frozen": "silent", "here": "answers"}
    assert {name: each["state"] for name, each in members.items()} == states
    assert [(gpu["index"], gpu["percent"], gpu["used_bytes"]) for gpu in members["founder"]["gpus"]] == [
        (1, 41, 2e9)
    ]
    assert {each["name"]: each["state"] for each in found["members"]} == states
    (problem,) = found["problems"]
    assert "(frozen) is not reached" in problem["problem"] and "stopped" in problem["remedy"]


def test_a_group_that_is_slow_to_answer_is_found_though_its_first_port_was_taken(place):
    def is_found_after_a_pause():
        founder.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, founder.pid, os.WSTOPPED)
        (resume := threading.Timer(0.7, founder.send_signal, [signal.SIGCONT])).start()
        top = [TENSORCALL, "top", address_of(place), "--once"]
        done = subprocess.run(top, env={"TENSORCALL_TOKEN": TOKEN}, capture_output=True, timeout=WAIT_LIMIT)
        resume.join()
        return done.returncode == 0

    with socket.socket() as holder:
        # If this fails, another program has taken it.
        with contextlib.suppress(OSError):
            holder.bind(("127.0.0.1", place["master_port"] + 909))
        with worker(place, elastic=True) as founder, joined(place, elastic=True):
            eventually(is_found_after_a_pause)


def test_a_group_is_found_by_its_rendezvous_file(place, tmp_path):
    with group(**place, rendezvous_file=tmp_path / "run"):
        assert "2 of 2 members are reached" in command("doctor", tmp_path / "run").stdout
        with subprocess.Popen(
            [TENSORCALL, "top", tmp_path / "run", "--json"],
            stdout=subprocess.PIPE,
            env={"TENSORCALL_TOKEN": TOKEN},
        ) as top:
            assert len(json.loads(top.stdout.readline())["members"]) == 2
            top.terminate()


def test_a_group_with_a_port_range_listens_for_observers_only_if_told_where(place):
    port = meeting()["master_port"]
    with group(**place, port_range=(20000, 29000)):
        assert "TENSORCALL_OBSERVER_PORT" in command("top", address_of(place), status=1).stderr
    with group(**place, port_range=(20000, 29000), observer_port=port):
        assert (
            "worker1"
            in command("top", address_of(place), "--once", TENSORCALL_OBSERVER_PORT=str(port)).stdout
        )


def test_refusals_name_their_cause(place):
    address = address_of(place)
    assert "no group answers" in command("top", address, status=1).stderr
    assert "must be HOST, HOST:PORT" in command("top", "localhost:http", status=1).stderr
    with group(**place):
        refused = command("top", address, status=1, TENSORCALL_TOKEN="wrong")
        assert "token" in refused.stderr and not refused.stdout
        assert "another job id" in command("top", address, status=1, TENSORCALL_JOB_ID="other").stderr
        assert "TENSORCALL_TLS" in command("top", address, status=1, TENSORCALL_TLS="1").stderr
        (problem,) = answer("doctor", address, status=1, TENSORCALL_TOKEN=TOKEN + "!")["problems"]
        assert "token" in problem["problem"]

"""`tensorcall doctor` on this machine. test_top.py has its look at a group."""

import sys
import uuid
from pathlib import Path

import pytest
from commands import BUILD, STAND_IN_NVML, TOKEN, answer, command

STAND_IN_CUDA = BUILD / "tests/cuda/stand_in/lib"


@pytest.fixture(autouse=True)
def no_job_is_found(monkeypatch):
    """Other suites run jobs at the same time, and none has this id."""
    monkeypatch.setenv("TENSORCALL_JOB_ID", uuid.uuid4().hex)


def test_a_sound_machine_fits_one_screen_and_shows_no_token():
    found = answer("doctor", RANK="3", WORLD_SIZE="8")
    assert found["problems"] == []
    assert all(found["transports"][name]["round_trip_seconds"] > 0 for name in ("shm", "tcp", "tensorpipe"))
    assert found["transports"]["ucx"]["lanes"]
    assert found["address"]["address"] == "127.0.0.1"
    assert found["tls"] == "between machines"
    assert found["token"] == {"source": "TENSORCALL_TOKEN", "length": len(TOKEN)}
    screen = command("doctor").stdout
    assert "No problem found" in screen and screen.count("\n") < 24 and TOKEN not in screen


@pytest.mark.parametrize(
    ("limit", "variables", "problem", "remedy"),
    [
        ("--nofile=100", {}, "descriptors is 100", "ulimit -n"),
        ("--nofile=20", {}, "descriptors is 20", "ulimit -n"),
        (None, {"TENSORCALL_TRACE": __file__ + "/a"}, "no trace can", "TENSORCALL_TRACE"),
        ("--nofile=1024", {"WORLD_SIZE": "1000"}, "below 4064", "ulimit -n 4096"),
        pytest.param(
            *("--as=4000000000", {}, "address_space is 4.00 GB", "ulimit -v"),
            marks=pytest.mark.unsanitized("the sanitizer reserves terabytes of address space"),
        ),
        ("--fsize=4096", {}, "shm cannot be used", "ulimit -f"),
        (None, {"TENSORCALL_TOKEN": "1234"}, "can be guessed", "openssl rand"),
        (None, {"TENSORCALL_NETWORK_INTERFACE": "nosuch0"}, "nosuch0", "ip address"),
        (None, {"MASTER_PORT": "http"}, "MASTER_PORT is 'http'", "Correct"),
        (None, {"TENSORCALL_TRANSPORTS": "shm,tpc"}, "tpc", "TENSORCALL_TRANSPORTS"),
        (
            None,
            {"TENSORCALL_TRANSPORTS": "tensorpipe", "TENSORCALL_TLS": "1"},
            "tensorpipe cannot",
            "TENSORCALL_TLS unset",
        ),
        (
            None,
            {"TENSORCALL_TRANSPORTS": "ucx", "TENSORCALL_UCX_LIBRARY": "/no/libucp.so"},
            "/no/libucp.so",
            "1.13",
        ),
    ],
)
def test_each_problem_comes_with_its_remedy(limit, variables, problem, remedy):
    found = answer("doctor", status=1, prefix=["prlimit", limit] if limit else [], **variables)
    assert any(problem in each["problem"] and remedy in each["remedy"] for each in found["problems"]), found


def test_the_token_file_is_named_and_checked(tmp_path):
    variables = {"TENSORCALL_TOKEN": "", "XDG_CONFIG_HOME": str(tmp_path)}
    token = Path(answer("doctor", **variables)["token"]["source"])
    assert token == tmp_path / "tensorcall/token"
    token.chmod(0o644)
    assert "chmod 600" in command("doctor", status=1, **variables).stdout


@pytest.mark.skipif(not STAND_IN_CUDA.exists(), reason="the library was built without CUDA's headers")
@pytest.mark.parametrize("lacks", ["", "descriptors"])
def test_gpus_are_listed_with_a_real_transfer_on_each(lacks):
    with_driver = [sys.executable, Path(__file__).parents[1] / "cuda/stand_in/with_driver", STAND_IN_CUDA]
    variables = {"STAND_IN_CUDA": "1", "STAND_IN_CUDA_LACKS": lacks, "LD_LIBRARY_PATH": str(STAND_IN_NVML)}
    found = answer("doctor", status=int(bool(lacks)), prefix=with_driver, **variables)
    assert [(gpu["name"], gpu["ipc"]["works"]) for gpu in found["gpus"]] == [
        (f"Stand-in {index}", not lacks) for index in range(2)
    ]
    assert found["transports"]["cuda_ipc"]["works"] == (not lacks)
    assert len(found["problems"]) == 2 * bool(lacks)

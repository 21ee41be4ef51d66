"""One unchanged script under each launcher, on one machine and on two that network namespaces stand for."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parent / "launchers"
SCRIPT = SCRIPTS / "all_to_all.py"
PYTHON = sys.executable
TORCHRUN = [PYTHON, "-m", "torch.distributed.run"]
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
PATIENCE = 120

# What each rank uses to reach each: all on one machine, and two on node 0 with one on node 1.
PAIR = [["self", "shm"], ["shm", "self"]]
TWO_AND_ONE = [["self", "shm", "tcp"], ["shm", "self", "tcp"], ["tcp", "tcp", "self"]]

needs_mpirun = pytest.mark.skipif(not shutil.which("mpirun"), reason="Open MPI's mpirun is not installed")


def ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


class Node:
    """A network namespace with a host name, hosts file and name server setting of its own."""

    def __init__(self, name, directory, hosts):
        self.namespace = f"tensorcall-{os.getpid()}-{name}"
        own = directory / name
        own.mkdir()
        (own / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n{hosts}\n")
        (own / "resolv.conf").write_text("nameserver 127.0.0.1\noptions timeout:30 attempts:5\n")
        (own / "nsswitch.conf").write_text("hosts: files dns\n")
        enter = 'hostname "${0##*/}"; for f in "$0"/*; do mount --bind "$f" "/etc/${f##*/}"; done; exec "$@"'
        unshare = ["unshare", "--uts", "--mount", "sh", "-ec", enter, own]
        self.prefix = ["ip", "netns", "exec", self.namespace, *unshare]

    def link(self, interface, other, other_interface=None):
        peer = ["peer", "name", other_interface or interface, "netns", other.namespace]
        ip("-n", self.namespace, "link", "add", interface, "type", "veth", *peer)

    def bring_up(self, interface, address=None):
        if address:
            ip("-n", self.namespace, "address", "add", address, "dev", interface)
        ip("-n", self.namespace, "link", "set", interface, "up")

    def bytes_received(self, interface):
        (link,) = json.loads(ip("-n", self.namespace, "-json", "-statistics", "link", "show", interface))
        return link["stats64"]["rx"]["bytes"]


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    """Two nodes, or the reason why there are none. As on Debian, each one's name is 127.0.1.1 to itself. They
    share two networks, and node 0's first address is a private one, like Docker's."""
    directory = tmp_path_factory.mktemp("network")
    nodes = [Node("node0", directory, "10.0.0.2 node1"), Node("node1", directory, "10.0.0.1 node0")]
    with ExitStack() as cleanup:
        try:
            for node in nodes:
                ip("netns", "add", node.namespace)
                cleanup.callback(ip, "netns", "delete", node.namespace)
                subprocess.run([*node.prefix, "true"], check=True, capture_output=True, text=True)
            nodes[0].link("docker0", nodes[0], "container")
        except (OSError, subprocess.CalledProcessError) as error:
            yield f"cannot make network namespaces: {getattr(error, 'stderr', error)}"
            return
        nodes[0].bring_up("container")
        nodes[0].bring_up("docker0", "172.17.0.1/16")
        nodes[0].link("eth0", nodes[1])
        nodes[0].link("fast0", nodes[1])
        for number, node in enumerate(nodes, 1):
            node.bring_up("lo")
            node.bring_up("eth0", f"10.0.0.{number}/24")
            node.bring_up("fast0", f"10.0.1.{number}/24")
        yield nodes


@pytest.fixture
def nodes(network):
    if isinstance(network, str):
        pytest.skip(network)
    return network


class Process:
    def __init__(self, command, variables):
        self.output = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.popen = subprocess.Popen(
            command, env=variables, stdin=subprocess.DEVNULL, stdout=self.output, stderr=subprocess.STDOUT
        )

    def finish(self):
        status = self.popen.wait(PATIENCE)
        self.output.seek(0)
        return status, self.output.read()

    def close(self):
        # Unlike SIGKILL, this lets a launcher end its ranks.
        self.popen.terminate()
        self.popen.wait(PATIENCE)
        self.output.close()


@pytest.fixture
def start(network, tmp_path):
    """Starts a command with no launcher's variables but those given. By default it runs on node 0 if there is
    one, where the default ports are nobody else's."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("TENSORCALL_", "MASTER_", "SLURM_", "OMPI_", "PMI", "TORCHELASTIC_"))
        and name not in ("RANK", "WORLD_SIZE")
    }
    inherited |= {"XDG_CONFIG_HOME": tmp_path / "config", "OMP_NUM_THREADS": 1, "PYTHONDONTWRITEBYTECODE": 1}
    home = None if isinstance(network, str) else network[0]

    with ExitStack() as cleanup:

        def start(*command, on=home, **variables):
            words = [str(word) for word in (*(on.prefix if on else ()), *command)]
            process = Process(words, {name: str(value) for name, value in (inherited | variables).items()})
            cleanup.callback(process.close)
            return process

        yield start


@pytest.fixture
def job(tmp_path):
    return tmp_path / "job"


def succeed(*processes):
    for process in processes:
        status, output = process.finish()
        assert status == 0, output


def transports(job):
    return [json.loads(report.read_text()) for report in sorted(job.glob("*.json"))]


def await_files(*paths):
    deadline = time.monotonic() + PATIENCE
    while not all(path.exists() for path in paths):
        assert time.monotonic() < deadline, f"not all of {paths} appeared"
        time.sleep(0.01)


def test_tensorcall_run(start, job):
    succeed(start(PYTHON, "-m", "tensorcall", "run", "-n", 2, PYTHON, SCRIPT, job))
    assert transports(job) == PAIR


def test_torchrun_with_no_settings(start, job):
    succeed(start(*TORCHRUN, "--nproc-per-node=2", SCRIPT, job))
    assert transports(job) == PAIR


def test_torchrun_beside_gloo_by_address_and_through_its_store(start, tmp_path):
    jobs = [tmp_path / name for name in ("by address", "through the store", "through it again")]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    succeed(
        start(*TORCHRUN, "--nproc-per-node=2", f"--master-port={port}", SCRIPTS / "beside_gloo.py", *jobs)
    )
    assert [transports(job) for job in jobs] == [PAIR] * 3


def test_torchrun_on_two_nodes_whose_names_are_loopback_to_themselves(start, nodes, job):
    torchrun = [*TORCHRUN, "--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=node0"]
    succeed(
        start(*torchrun, "--nproc-per-node=2", SCRIPT, job, on=nodes[0]),
        start(*torchrun, "--nproc-per-node=1", SCRIPT, job, on=nodes[1]),
    )
    assert transports(job) == TWO_AND_ONE


@needs_mpirun
def test_two_mpirun_jobs_with_no_settings_stay_apart(start, tmp_path):
    # The first job's rank 0 and the second's rank 1 go ahead, and would make a group if they could.
    jobs, gate = [tmp_path / "first", tmp_path / "second"], tmp_path / "gate"
    hold = 'until [ "$OMPI_COMM_WORLD_RANK" = "$AHEAD" ] || [ -e "$0" ]; do sleep 0.02; done; exec "$@"'
    launchers = []
    for ahead, job in enumerate(jobs):
        launchers.append(start(*MPIRUN, "-n", 2, "sh", "-c", hold, gate, PYTHON, SCRIPT, job, AHEAD=ahead))
        await_files(job / f"{ahead}.joining")
    gate.touch()
    succeed(*launchers)
    assert [transports(job) for job in jobs] == [PAIR] * 2


@needs_mpirun
def test_mpirun_on_two_nodes_asks_for_master_addr_and_works_with_it(start, nodes, job, tmp_path):
    ssh = tmp_path / "to-node1"
    ssh.write_text(f'#!/bin/sh\nshift\nexec {shlex.join(map(str, nodes[1].prefix))} sh -c "$*"\n')
    ssh.chmod(0o755)
    mpirun = [*MPIRUN, "--mca", "plm_rsh_agent", ssh, "--mca", "oob_tcp_if_include", "eth0"]
    mpirun += ["--host", "node0:2,node1:1", "-n", 3]
    status, output = start(*mpirun, PYTHON, SCRIPT, job).finish()
    assert status != 0
    assert "Set MASTER_ADDR" in output
    succeed(start(*mpirun, "-x", "MASTER_ADDR=node0", PYTHON, SCRIPT, job))
    assert transports(job) == TWO_AND_ONE


def slurm_step(step, task, tasks, node_list, node_count):
    return {
        "SLURM_JOB_ID": 4711,
        "SLURM_NTASKS": 16,
        "SLURM_STEP_ID": step,
        "SLURM_PROCID": task,
        "SLURM_STEP_NUM_TASKS": tasks,
        "SLURM_STEP_NODELIST": node_list,
        "SLURM_STEP_NUM_NODES": node_count,
    }


def test_two_slurm_steps_on_one_node_stay_apart(start, tmp_path):
    def task(step, rank):
        return start(PYTHON, SCRIPT, tmp_path / str(step), **slurm_step(step, rank, 2, "node0", 1))

    ahead = [task(0, 0), task(1, 1)]
    await_files(tmp_path / "0" / "0.joining", tmp_path / "1" / "1.joining")
    succeed(*ahead, task(0, 1), task(1, 0))
    assert [transports(tmp_path / step) for step in "01"] == [PAIR] * 2


def test_a_slurm_step_finds_rank_0_in_its_node_list(start, nodes, job):
    tasks = [
        start(PYTHON, SCRIPT, job, on=nodes[rank // 2], **slurm_step(0, rank, 3, "node[0-1]", 2))
        for rank in range(3)
    ]
    succeed(*tasks)
    assert transports(job) == TWO_AND_ONE


def test_a_file_works_after_a_rank_0_that_was_killed(start, job, tmp_path):
    def rank(number):
        return start(
            PYTHON, SCRIPT, job, RANK=number, WORLD_SIZE=2, TENSORCALL_RENDEZVOUS_FILE=tmp_path / "meet"
        )

    killed = rank(0)
    await_files(tmp_path / "meet")
    killed.popen.kill()
    killed.finish()
    early = rank(1)
    await_files(job / "1.joining")
    succeed(early, rank(0))
    assert transports(job) == PAIR


def start_two_and_one(start, nodes, job, **variables):
    return [
        start(PYTHON, SCRIPT, job, on=nodes[rank // 2], RANK=rank, WORLD_SIZE=3, **variables)
        for rank in range(3)
    ]


def test_a_file_joins_two_nodes_though_rank_0s_first_address_is_private(start, nodes, job, tmp_path):
    succeed(*start_two_and_one(start, nodes, job, TENSORCALL_RENDEZVOUS_FILE=tmp_path / "meet"))
    assert transports(job) == TWO_AND_ONE
    assert "172.17.0.1 10.0.0.1" in (tmp_path / "meet").read_text()


def test_calls_take_the_named_interface_and_the_rendezvous_another(start, nodes, job):
    before = {name: nodes[1].bytes_received(name) for name in ("eth0", "fast0")}
    succeed(*start_two_and_one(start, nodes, job, MASTER_ADDR="node0", TENSORCALL_NETWORK_INTERFACE="fast0"))
    assert transports(job) == TWO_AND_ONE
    slow, fast = (nodes[1].bytes_received(name) - count for name, count in before.items())
    assert slow < 1 << 20 < fast


def test_ctrl_c_ends_join_and_the_process_while_a_name_lookup_hangs(start, nodes):
    assert start(PYTHON, SCRIPTS / "silent_name_server.py", on=nodes[1]).finish() == (0, "interrupted\n")

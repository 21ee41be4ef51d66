"""Fixtures for two machines that network namespaces stand for, and for the processes on them."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parent / "launchers"
SCRIPT = SCRIPTS / "all_to_all.py"
PYTHON = sys.executable
DROP_IN = [PYTHON, SCRIPTS / "drop_in.py"]
WAIT_LIMIT = 120

# What each rank uses to reach each: all on one machine, and two on node 0 with one on node 1.
PAIR = [["self", "shm"], ["shm", "self"]]
TWO_AND_ONE = [["self", "shm", "tcp"], ["shm", "self", "tcp"], ["tcp", "tcp", "self"]]
APART = [["self", "tcp"], ["tcp", "self"]]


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

    def run(self, *command):
        return subprocess.run([*self.prefix, *command], check=True, capture_output=True, text=True).stdout

    def listeners(self):
        """Each is an address and a port. The address "*" means every one."""
        sockets = (line.split()[3].rpartition(":") for line in self.run("ss", "-Hltn").splitlines())
        return {(host, int(port)) for host, _, port in sockets}

    @contextmanager
    def firewall(self, chains):
        """The chains of one table of nftables."""
        if not shutil.which("nft"):
            pytest.skip("nftables is not installed")
        self.run("nft", f"table ip test {{ {chains}; }}")
        try:
            yield
        finally:
            self.run("nft", "delete table ip test")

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

    def said(self):
        return os.pread(self.output.fileno(), 1 << 20, 0).decode(errors="replace")

    def finish(self):
        return self.popen.wait(WAIT_LIMIT), self.said()

    def close(self):
        # Unlike SIGKILL, this lets a launcher end its ranks.
        self.popen.terminate()
        self.popen.wait(WAIT_LIMIT)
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


def fail(process, words):
    status, output = process.finish()
    assert status != 0 and words in output, output


def meet(size, **keywords):
    return [PYTHON, SCRIPTS / "meet.py", size, json.dumps(keywords)]


def ranks_in(*processes):
    """What `meet` has printed in them, once they have succeeded."""
    succeed(*processes)
    lines = (line for process in processes for line in process.said().splitlines())
    return sorted(line for line in lines if line.startswith("rank "))


def whole(size):
    return [f"rank {rank} of {size}" for rank in range(size)]


def transports(job):
    return [json.loads(report.read_text()) for report in sorted(job.glob("*.json"))]


def await_that(condition):
    deadline = time.monotonic() + WAIT_LIMIT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def await_files(*paths):
    await_that(lambda: all(path.exists() for path in paths))

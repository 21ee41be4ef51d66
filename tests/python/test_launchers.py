"""One unchanged script under each launcher, on one machine and on two that network namespaces stand for."""

import json
import shlex
import shutil
import socket

import pytest
from commands import TENSORCALL
from machines import (
    DROP_IN,
    PAIR,
    PYTHON,
    SCRIPT,
    SCRIPTS,
    TWO_AND_ONE,
    await_files,
    await_that,
    fail,
    meet,
    ranks_in,
    succeed,
    transports,
    whole,
)

pytest_plugins = ["machines"]

TORCHRUN = [PYTHON, "-m", "torch.distributed.run"]
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]

needs_mpirun = pytest.mark.skipif(not shutil.which("mpirun"), reason="Open MPI's mpirun is not installed")
MPIEXEC = ["mpiexec.hydra"]
needs_mpich = pytest.mark.skipif(not shutil.which(MPIEXEC[0]), reason="MPICH is not installed")
each_mpi = pytest.mark.parametrize(
    "mpi",
    [
        pytest.param(MPIRUN, marks=needs_mpirun, id="Open MPI"),
        pytest.param(MPIEXEC, marks=needs_mpich, id="MPICH"),
    ],
)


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


@each_mpi
def test_two_mpirun_jobs_with_no_settings_stay_apart(start, tmp_path, mpi):
    # The first job's rank 0 and the second's rank 1 go ahead, and would make a group if they could.
    jobs, gate = [tmp_path / "first", tmp_path / "second"], tmp_path / "gate"
    hold = (
        'until [ "$OMPI_COMM_WORLD_RANK$PMI_RANK" = "$AHEAD" ] || [ -e "$0" ]; do sleep 0.02; done; exec "$@"'
    )
    launchers = []
    for ahead, job in enumerate(jobs):
        launchers.append(start(*mpi, "-n", 2, "sh", "-c", hold, gate, PYTHON, SCRIPT, job, AHEAD=ahead))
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


@each_mpi
def test_mpirun_in_a_pod_of_one_makes_one_group(start, mpi):
    assert ranks_in(start(*mpi, "-n", 2, *meet(2), RANK=0, WORLD_SIZE=1, MASTER_ADDR="localhost")) == whole(2)


@needs_mpirun
def test_mpirun_in_a_pod_of_several_says_that_the_rank_is_inherited(start):
    fail(start(*MPIRUN, "-n", 2, *meet(2), RANK=0, WORLD_SIZE=2), "unset it and WORLD_SIZE")


@each_mpi
def test_elastic_members_from_mpirun_join_the_founder(start, mpi):
    founder = start(*meet(3, elastic=True, rank=0))
    assert ranks_in(start(*mpi, "-n", 2, *meet(3, elastic=True)), founder) == whole(3)


@needs_mpich
def test_mpich_with_a_pmi_port_asks_for_the_world_size_and_works_with_it(start):
    command = [*MPIEXEC, "-pmi-port", "-n", 2, *meet(2)]
    fail(start(*command), "set WORLD_SIZE")
    assert ranks_in(start(*command, WORLD_SIZE=2)) == whole(2)


@needs_mpich
def test_mpich_on_two_nodes_asks_for_master_addr_and_works_with_it(start, nodes, tmp_path):
    ssh = tmp_path / "to-node1"
    ssh.write_text(f'#!/bin/sh\nshift 2\nexec {shlex.join(map(str, nodes[1].prefix))} sh -c "$*"\n')
    ssh.chmod(0o755)
    command = [
        *MPIEXEC,
        "-launcher",
        "ssh",
        "-launcher-exec",
        ssh,
        "-hosts",
        "node0,node1",
        "-n",
        2,
        *meet(2),
    ]
    fail(start(*command), "Set MASTER_ADDR")
    assert ranks_in(start(*command, MASTER_ADDR="node0")) == whole(2)


@pytest.mark.parametrize("own_name", ["localhost", "127.0.0.1"])
def test_rank_0s_machine_may_know_itself_by_a_loopback_name(start, nodes, job, own_name):
    names = [own_name, own_name, "node0"]
    succeed(
        *[
            start(PYTHON, SCRIPT, job, on=nodes[rank // 2], RANK=rank, WORLD_SIZE=3, MASTER_ADDR=name)
            for rank, name in enumerate(names)
        ]
    )
    assert transports(job) == TWO_AND_ONE


def test_the_drop_in_takes_a_loopback_url_on_rank_0_and_leaves_the_port_to_gloo(start, nodes):
    succeed(
        *[
            start(*DROP_IN, rank, 2, f"tcp://{host}:29500", "gloo", on=nodes[rank], GLOO_SOCKET_IFNAME="eth0")
            for rank, host in enumerate(["127.0.0.1", "node0"])
        ]
    )


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"MASTER_ADDR": "localhost", "LOCAL_WORLD_SIZE": 2},
        {"MASTER_ADDR": "localhost", "TENSORCALL_NETWORK_INTERFACE": "lo"},
        {"MASTER_ADDR": "localhost", "TENSORCALL_TOKEN": "short"},
        {"MASTER_ADDR": "node0", "LOCAL_WORLD_SIZE": 2, "TORCHELASTIC_RUN_ID": "none"},
    ],
    ids=str,
)
def test_a_group_that_no_other_machine_can_join_listens_on_loopback_alone(start, nodes, variables):
    first = start(*meet(2), RANK=0, WORLD_SIZE=2, **variables)
    await_that(lambda: len(nodes[0].listeners()) == 2)
    assert {host for host, _ in nodes[0].listeners()} == {"127.0.0.1"}
    assert ranks_in(first, start(*meet(2), RANK=1, WORLD_SIZE=2, **variables)) == whole(2)


def test_the_join_timeout_comes_from_its_variable_unless_the_program_gives_one(start):
    alone = {"RANK": 1, "WORLD_SIZE": 2, "TENSORCALL_JOIN_TIMEOUT": " 0.25s"}
    fail(start(*meet(2), **alone), "timed out after 0.25 s")
    fail(start(*meet(2, join_timeout=0.1), **alone), "timed out after 0.1 s")
    fail(start(*DROP_IN, 1, 2, "env://", **alone), "timed out after 0.25 s")


@pytest.mark.parametrize("url", ["env://", "tcp://localhost:29500", "file:///shared/meeting"])
def test_the_drop_in_waits_for_its_workers_as_long_as_pytorch(monkeypatch, url):
    from torch.distributed.constants import default_pg_timeout

    from tensorcall.torch.rpc._init_method import rendezvous_at

    monkeypatch.setenv("TENSORCALL_JOIN_TIMEOUT", " ")
    assert rendezvous_at(url, 0, 2).options["join_timeout"] == default_pg_timeout.total_seconds()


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


def test_top_picks_the_step_of_the_process_that_it_is_given(start, nodes):
    source = "import time, tensorcall as tc; tc.ProcessGroupAgent().join(); print('joined'); time.sleep(600)"
    steps = [
        [start(PYTHON, "-u", "-c", source, **slurm_step(step, rank, 2, "node0", 1)) for rank in range(2)]
        for step in range(2)
    ]
    await_that(lambda: all("joined" in task.said() for tasks in steps for task in tasks))
    for tasks in steps:
        top = start(TENSORCALL, "top", "--pid", tasks[1].popen.pid, "--once", "--json")
        succeed(top)
        assert [each["pid"] for each in json.loads(top.said())["members"]] == [
            each.popen.pid for each in tasks
        ]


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

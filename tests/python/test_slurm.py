"""The ways in which jobs are started under a real Slurm, on two nodes."""

import shlex
import tempfile
from pathlib import Path

import pytest
import slurm
from machines import (
    APART,
    DROP_IN,
    PAIR,
    PYTHON,
    SCRIPT,
    TWO_AND_ONE,
    await_files,
    fail,
    meet,
    ranks_in,
    succeed,
    transports,
    whole,
)
from manual import snippet

pytest_plugins = ["machines"]

ON_NODE_0 = ["--nodelist=node0", "--nodes=1"]
ON_NODE_1 = ["--nodelist=node1", "--nodes=1"]


@pytest.fixture(scope="module")
def cluster(network):
    if reason := network if isinstance(network, str) else slurm.why_unavailable():
        pytest.skip(reason)
    # The paths of its sockets must be short.
    with tempfile.TemporaryDirectory() as folder, slurm.cluster(network, Path(folder)) as variables:
        yield variables


@pytest.fixture
def srun(start, cluster):
    return lambda *words, **variables: start("srun", *words, **cluster, **variables)


@pytest.fixture
def sbatch(start, cluster, tmp_path):
    """The process ends with the job, and has its output."""

    def sbatch(script, *flags, **variables):
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        submit = ["sbatch", "--wait", f"--output={folder}/%j", *flags, "--wrap", script]
        show = f'"$@"; status=$?; cat {shlex.quote(str(folder))}/*; exit $status'
        return start("sh", "-c", show, "sh", *submit, **cluster, **variables)

    return sbatch


def line(*words):
    return shlex.join(map(str, words))


def side_by_side(*lines):
    starts = [f"{each} & job{number}=$!" for number, each in enumerate(lines)]
    return "; ".join([*starts, " && ".join(f"wait $job{number}" for number in range(len(lines)))])


@pytest.mark.parametrize("flags", [[], ["--mpi=pmi2"]], ids=str)
def test_a_step_on_two_nodes_needs_no_settings(srun, job, flags):
    succeed(srun(*flags, "--nodes=2", "--ntasks=3", "--distribution=plane=2", PYTHON, SCRIPT, job))
    assert transports(job) == TWO_AND_ONE


def test_the_manuals_batch_script_prints_what_it_shows(start, cluster, tmp_path):
    program = snippet("guides/slurm-and-kubernetes", "socket.gethostname")
    (tmp_path / "train.py").write_text(program.text)
    (tmp_path / "train.sh").write_text(program.next("sh").text.replace("python", PYTHON))
    submit = ["sbatch", "--wait", f"--chdir={tmp_path}", "--output=output", tmp_path / "train.sh"]
    succeed(start(*submit, **cluster))
    assert program.next("text").text in (tmp_path / "output").read_text()


@pytest.mark.parametrize("keywords", ["", "rank=int(os.environ['SLURM_PROCID']), master_port=29500"])
def test_two_jobs_on_one_node_stay_apart(srun, tmp_path, keywords):
    # The first job's rank 0 and the second's rank 1 go ahead, and would make a group if they could.
    jobs, gate = [tmp_path / "first", tmp_path / "second"], tmp_path / "gate"
    hold = 'until [ "$SLURM_PROCID" = "$AHEAD" ] || [ -e "$0" ]; do sleep 0.02; done; exec "$@"'
    source = f"""import os, sys, pathlib; sys.path.append({str(SCRIPT.parent)!r}); import all_to_all
all_to_all.main(pathlib.Path(sys.argv[1]), {keywords})"""
    steps = []
    for ahead, job in enumerate(jobs):
        steps.append(srun(*ON_NODE_0, "-n2", "sh", "-c", hold, gate, PYTHON, "-c", source, job, AHEAD=ahead))
        await_files(job / f"{ahead}.joining")
    gate.touch()
    succeed(*steps)
    assert [transports(job) for job in jobs] == [PAIR] * 2


def test_elastic_members_from_a_batch_script_an_array_and_a_step_make_one_group(sbatch, srun):
    actor = meet(6, elastic=True, master_addr="node0")
    array = sbatch(line(*actor), "--array=0-1")
    step = srun(*ON_NODE_1, "-n2", *actor)
    single = srun("-n1", *actor)
    learner = sbatch(line(*meet(6, elastic=True, rank=0, master_addr="node0")), *ON_NODE_0)
    assert ranks_in(array, step, single, learner) == whole(6)


def test_each_role_may_have_a_step_of_its_own(sbatch):
    steps = [
        line("srun", "--exact", "-n1", *where, *DROP_IN, rank, 2, "env://")
        for rank, where in enumerate([ON_NODE_0, ON_NODE_1])
    ]
    succeed(sbatch(side_by_side(*steps), "--nodes=2", "-n2", MASTER_ADDR="node0", MASTER_PORT=29500))


def test_each_role_may_have_a_job_of_its_own(srun):
    jobs = [srun("-n1", *ON_NODE_0, *meet(2, rank=rank, world_size=2)) for rank in range(2)]
    assert ranks_in(*jobs) == whole(2)


def test_a_program_may_pair_the_tasks_of_two_steps(sbatch):
    def step(rank):
        task = f"MASTER_PORT=$((29500 + SLURM_PROCID)) exec {line(*meet(2, rank=rank, world_size=2))}"
        return line("srun", "--exact", "-n2", "sh", "-c", task)

    assert ranks_in(sbatch(side_by_side(step(0), step(1)), *ON_NODE_0, "-n4")) == sorted(whole(2) * 2)


def test_a_heterogeneous_job_finds_task_0_on_the_later_node(srun, job):
    command = ["-n1", PYTHON, SCRIPT, job]
    succeed(srun(*ON_NODE_1, *command, ":", *ON_NODE_0, *command))
    assert transports(job) == APART


def test_a_task_0_that_is_placed_elsewhere_asks_for_master_addr(srun, tmp_path):
    # srun may drop the output of a step that it kills.
    logged = ["sh", "-c", 'exec "$@" 2>>"$0"', tmp_path / "errors", *meet(2)]
    step = ["--kill-on-bad-exit", "--distribution=arbitrary", "--nodelist=node1,node0", "-n2", *logged]
    fail(srun(*step), "Exited with exit code 1")
    assert "Set MASTER_ADDR" in (tmp_path / "errors").read_text()
    assert ranks_in(srun(*step, MASTER_ADDR="node1")) == whole(2)


def test_a_batch_script_of_several_tasks_is_told_to_use_srun_and_one_of_one_needs_none(sbatch):
    several, one = sbatch(line(*meet(2)), "-n2"), sbatch(line(*meet(1)), "-n1")
    fail(several, "start the program with srun")
    assert ranks_in(one) == whole(1)


def test_an_inherited_rank_does_not_make_groups_of_one(srun):
    assert ranks_in(srun(*ON_NODE_0, "-n2", *meet(2), RANK=0, WORLD_SIZE=1)) == whole(2)

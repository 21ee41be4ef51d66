"""A real Slurm cluster on the two nodes. Its daemons, keys and state are the test's own."""

import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

from machines import WAIT_LIMIT, Process, await_that

PROGRAMS = ["munged", "slurmctld", "slurmd", "srun", "sbatch", "sinfo", "scancel", "squeue"]

CONFIGURATION = """
ClusterName=tensorcall
SlurmctldHost=node0(10.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
MailProg=/bin/true
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
MessageTimeout=60
NodeName=node0 NodeAddr=10.0.0.1 CPUs=8
NodeName=node1 NodeAddr=10.0.0.2 CPUs=8
PartitionName=all Nodes=node[0-1] Default=YES
"""


def why_unavailable():
    missing = [name for name in PROGRAMS if not shutil.which(name)]
    if missing:
        return f"Slurm is not installed: there is no {', '.join(missing)}"
    return "Slurm's daemons need root" if os.geteuid() != 0 else None


@contextmanager
def cluster(nodes, folder):
    """Yields the variables that lead Slurm's commands to it."""
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
    # Nothing here uses control groups. This plugin, unlike the default, then does not look for them.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    for name in "node0", "node1":
        (folder / name).mkdir()
    (folder / "key").write_bytes(os.urandom(128))
    (folder / "key").chmod(0o600)
    own = {"SLURM_CONF": str(folder / "slurm.conf")}
    variables = {"PATH": os.environ["PATH"], **own}

    def ask(*command):
        words = [*nodes[0].prefix, *command]
        return subprocess.run(words, env=variables, capture_output=True, text=True, timeout=WAIT_LIMIT).stdout

    with ExitStack() as cleanup:
        daemons = []

        def start(node, *command):
            daemons.append(Process([str(word) for word in (*node.prefix, *command)], variables))
            cleanup.callback(daemons[-1].close)

        def await_condition(condition):
            def holds():
                for daemon in daemons:
                    assert daemon.popen.poll() is None, daemon.said()
                return condition()

            await_that(holds)

        files = {"socket": "munge", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
        start(nodes[0], "munged", "-F", "--force", *(f"--{k}={folder / name}" for k, name in files.items()))
        await_condition((folder / "munge").exists)
        start(nodes[0], "slurmctld", "-D")
        for node in nodes:
            start(node, "slurmd", "-D")
        await_condition(lambda: ask("sinfo", "--noheader", "--Node", "--format=%t").split() == ["idle"] * 2)
        try:
            yield own
        finally:
            ask("scancel", "--partition=all")
            await_condition(lambda: not ask("squeue", "--noheader"))

"""A real Slurm on one machine, for tests marked `isolated`. All of its nodes run on this machine."""

import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support import wait_until

# The nodes of the partition `gpu` never come up, so a job waits there for ever. The other nodes' GPUs are stand-ins.
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MpiDefault=none
GresTypes=gpu
NodeName=node[1-2] NodeHostname={host} NodeAddr=127.0.0.1 Port=17001-17002 CPUs=2 Gres=gpu:2
NodeName=gpu[1-2] NodeHostname={host} NodeAddr=127.0.0.1 Port=17003-17004 CPUs=16 RealMemory=64000 Gres=gpu:4 State=DOWN
PartitionName=cpu Nodes=node[1-2] Default=YES
PartitionName=gpu Nodes=gpu[1-2]
"""


def start_slurm(folder, monkeypatch):
    """Start the daemons. They end with the test's own process namespace."""
    if os.geteuid() or not shutil.which("slurmctld"):
        pytest.skip("it needs Slurm and munge, and to be root")
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
    Path(folder).chmod(0o755)
    Path(folder, "slurm.conf").write_text(CONFIGURATION.format(host=socket.gethostname(), folder=folder))
    Path(folder, "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
    monkeypatch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
    Path(folder, "munge.key").touch(0o600)
    Path(folder, "munge.key").write_bytes(os.urandom(64))
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
    subprocess.run(["munged", "--force", f"--socket={folder}/munge.socket", *files], check=True)
    for command in (["slurmctld"], ["slurmd", "-N", "node1"], ["slurmd", "-N", "node2"]):
        subprocess.run(command, check=True)
    wait_until(lambda: slurm("sinfo", "--noheader", "--partition=cpu", "--format=%D %t") == "2 idle", seconds=60)


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def describe_job(job):
    """Return the fields that `scontrol show job` gives."""
    return dict(word.split("=", 1) for word in slurm("scontrol", "show", "job", job).split() if "=" in word)

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ordsweep
from orchestrator.lanes import machine
from tests.support import small_sweep


@pytest.mark.parametrize(
    ("memberships", "files", "limits"),
    [
        (
            "0::/slurm/job_7/step_0\n",
            {"slurm/job_7/step_0/memory.max": "max\n", "slurm/job_7/memory.max": "4096\n", "other/memory.max": "1"},
            [4096],
        ),
        (
            "5:cpu,cpuacct:/other\n4:memory:/slurm/job_7\n",
            {"memory/slurm/job_7/memory.limit_in_bytes": "8192", "memory/other/memory.limit_in_bytes": "1"},
            [8192],
        ),
        ("4:memory:/docker/abc\n", {"memory/memory.limit_in_bytes": "2048"}, [2048]),
        (None, {}, []),
    ],
)
def test_memory_is_limited_by_the_processes_own_control_groups(memberships, files, limits):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": memberships} if memberships else {})).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    assert list(machine.control_group_limits(Path())) == limits


@pytest.mark.parametrize("job", [{"MEM_PER_NODE": 600}, {"MEM_PER_CPU": 600}, {"MEM_PER_GPU": 300, "GPUS_ON_NODE": 2}])
def test_a_slurm_job_limits_cores_and_memory_even_where_slurm_enforces_neither(monkeypatch, job):
    for name, value in (job | {"CPUS_ON_NODE": 1}).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert (machine.usable_cores(), machine.usable_memory_bytes()) == (1, 600 * 2**20)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has `taskset`")
def test_taskset_limits_the_cores():
    code = "from orchestrator.lanes.machine import usable_cores; print(usable_cores())"
    core = str(min(os.sched_getaffinity(0)))
    assert subprocess.check_output(["taskset", "-c", core, sys.executable, "-c", code], text=True) == "1\n"


def test_a_gpu_that_torch_counts_but_cannot_use_is_left_out_with_a_warning(monkeypatch, cli, request):
    # This is what torch does with a driver that is too old: it counts the GPU, and fails when it first uses it.
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(machine, "USE_EVERY_GPU", machine.USE_EVERY_GPU.replace("torch.cuda.device_count()", "1"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    machine.usable_gpus.cache_clear()
    request.addfinalizer(machine.usable_gpus.cache_clear)
    Path("sweep.yaml").write_text(json.dumps(small_sweep()))
    status, printed, said = cli("plan", "sweep.yaml")
    assert (status, "Training time on this machine" in printed) == (0, True), said
    assert "cannot compute on a GPU of this machine, so only the CPU is used" in said and "Error: " in said
    with pytest.raises(ordsweep.InputError, match="torch can use none on this machine"):
        ordsweep.run(small_sweep(resources={"gpus": 1}))

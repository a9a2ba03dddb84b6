"""Submit sweeps to a real Slurm, whose two nodes both run on this machine."""

import json
import os
import re
import shlex
import sys
from pathlib import Path

import psutil
import pytest
import torch
import yaml

import ordsweep
from orchestrator.store.home import Home
from orchestrator.store.storage import checkpoint_key
from tests.faults import GatedSweep
from tests.slurm import describe_job, slurm, start_slurm
from tests.support import documented_commands, ordsweep_process, processes_marked, small_sweep, wait_until
from tests.watched import WatchedSweep

pytestmark = [pytest.mark.slow, pytest.mark.isolated]


@pytest.fixture(autouse=True)
def running_slurm(scratch, monkeypatch):
    start_slurm(scratch, monkeypatch)
    yield
    for path in [*Path().glob("*/slurm/*/output.log"), *Path().glob("*/logs/*.log"), *Path(scratch).glob("slurm*.log")]:
        print(path, path.read_text()[-4000:])


def succeeds(*arguments):
    done = ordsweep_process(*arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def submit(options):
    return re.search(r"Slurm job (\d+)", succeeds("submit", "sweep.yaml", "--slurm", options).stdout)[1]


def wait_for_the_end(job):
    wait_until(lambda: describe_job(job)["JobState"] in ("COMPLETED", "FAILED", "TIMEOUT"), seconds=600)
    return describe_job(job)


def test_a_job_on_one_core_runs_one_lane_meets_its_time_limit_requeues_and_finishes(home, empty_store):
    sweep = GatedSweep(empty_store, cpus=None, max_concurrent=None)
    job, output = submit("-c 1 -t 4"), home.slurm_folder("small") / "output.log"
    sweep.file.write_text("The job runs the sweep as it was submitted.")
    (worker,) = sweep.held_workers()
    assert len(os.sched_getaffinity(worker)) == 1
    assert "Training up to 1 at a time, each on 1 CPU" in succeeds("status", "small").stdout
    wait_until(lambda: describe_job(job)["Restarts"] == "1", seconds=300)
    sweep.open_gate()
    assert wait_for_the_end(job)["JobState"] == "COMPLETED"
    assert "goes back into Slurm's queue" in output.read_text()
    assert sweep.assert_as_if_undisturbed(home) >= 1
    assert "6 finished" in succeeds("status", "small").stdout
    assert "Report:" in succeeds("report", "small").stdout


def test_a_job_on_two_nodes_uses_both_and_can_be_stopped_and_resumed(home, empty_store, tmp_path):
    sweep = GatedSweep(empty_store, splits=4, max_concurrent=None)
    job = submit("-N 2 -t 30")
    raylets = [psutil.Process(worker).parent() for worker in sweep.held_workers(2)]
    assert {raylet.environ()["SLURMD_NODENAME"] for raylet in raylets} == {"node1", "node2"}
    assert {raylet.environ()["RAY_AUTH_MODE"] for raylet in raylets} == {"token"}
    (token,) = {raylet.environ()["RAY_AUTH_TOKEN"] for raylet in raylets}
    assert token not in (home.slurm_folder("small") / "job.sh").read_text()
    refused = ordsweep_process("submit", "sweep.yaml", "--slurm", "")
    assert (refused.returncode, f"already running as the Slurm job {job}" in refused.stderr) == (2, True)

    assert "Stopped" in succeeds("stop", "small").stdout
    assert describe_job(job)["JobState"] == "CANCELLED"
    wait_until(lambda: not processes_marked("SLURM_JOB_ID"), seconds=60)
    assert json.loads(succeeds("status", "small", "--json").stdout)["running"] == 0
    sweep.open_gate()
    assert wait_for_the_end(submit("-N 2 -t 30"))["JobState"] == "COMPLETED"
    assert sweep.assert_as_if_undisturbed(home) == 2


def test_one_trial_trains_on_two_nodes_of_a_job(home):
    sweep = WatchedSweep(1, workers=2)
    job = submit("-N 2 -c 1 -t 30")
    _, raylets, group_sizes = zip(*sweep.workers(2), strict=True)
    assert {psutil.Process(raylet).environ()["SLURMD_NODENAME"] for raylet in raylets} == {"node1", "node2"}
    sweep.let_go()
    assert (wait_for_the_end(job)["JobState"], group_sizes, ordsweep.status("small").finished) == (
        "COMPLETED",
        (2, 2),
        1,
    )


def test_the_documented_job_gets_cores_for_its_gpus_and_keeps_its_files_while_it_waits(monkeypatch):
    monkeypatch.setenv("ORDSWEEP_HOME", "my 100%j home")
    monkeypatch.setenv("SBATCH_PARTITION", "gpu")
    Path("sweep.yaml").write_text(yaml.safe_dump(small_sweep()))
    refused = ordsweep_process("submit", "sweep.yaml", "--slurm", "--partition nowhere")
    assert (refused.returncode, "invalid partition" in refused.stderr.lower()) == (2, True), refused.stderr

    succeeds(*shlex.split(documented_commands("slurm.md", "Slurm")[0])[1:])
    job = describe_job(slurm("squeue", "--noheader", "--format=%i"))
    assert (job["TimeLimit"], job["CpusPerTres"][-5:], job["MemPerTres"][-8:]) == ("08:00:00", "gpu:2", "gpu:8192")
    assert "Waiting in Slurm's queue" in ordsweep.status("small").phase
    assert [(each.name, each.state) for each in ordsweep.sweeps()] == [("small", "running")]
    assert ordsweep.clean() == []
    assert ordsweep.stop("small") and not ordsweep.stop("small")
    assert ordsweep.clean() != []
    assert not list(Home().datasets.glob("*/images.uint8"))


def test_a_job_that_saves_nothing_before_its_time_limit_is_not_requeued(home):
    Path("hang.py").write_text(
        "import sys, time, ordsweep\n"
        "def hang(outputs, labels, weights):\n"
        "    time.sleep(1000 if 'worker' in sys.argv[0] else 0)\n"
        "    return weights @ outputs[:, 0]\n"
        "METHODS = {'hang': ordsweep.Method(loss=hang)}\n"
    )
    Path("sweep.yaml").write_text(yaml.safe_dump(small_sweep(plugins=["hang.py"], methods=["hang"])))
    job = submit("-t 30")
    wait_until(lambda: ordsweep.status("small").running)
    home.storage.put_chunks(checkpoint_key("another sweep", "trial"), [b"This is no progress of ours."])
    slurm("scancel", "--batch", "--signal=USR1", job)
    assert (wait_for_the_end(job)["JobState"], describe_job(job)["Restarts"]) == ("FAILED", "0")
    assert "It is not requeued" in succeeds("status", "small").stderr


@pytest.mark.parametrize(
    "options",
    [
        "--gpus-per-node=2 --cpus-per-gpu=1",
        "--ntasks-per-node=2 --gres=gpu:2 --cpus-per-task=1",
        "--gpus=4 --ntasks-per-gpu=1 --gpu-bind=single:1",
    ],
)
def test_another_node_gets_all_that_the_job_has_there(options):
    Path("launch.py").write_text(
        "import subprocess\n"
        "from orchestrator.targets.slurm.allocation import other_nodes\n"
        "show = 'echo $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES $SLURM_CPUS_ON_NODE'\n"
        "subprocess.run([*other_nodes().launcher, 'sh', '-c', show])\n"
    )
    wrap = f"--wrap={sys.executable} launch.py"
    wait_for_the_end(slurm("sbatch", "--parsable", "-N2", "--output=shown", *options.split(), wrap))
    assert Path("shown").read_text().splitlines()[-1] == "node2 0,1 2"


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch would take a real GPU for the stand-in")
def test_a_job_whose_gpus_cannot_be_used_ends_and_one_submitted_from_it_inherits_nothing(monkeypatch):
    Path("sweep.yaml").write_text(yaml.safe_dump(small_sweep(methods=["nominal"], splits={"count": 1})))
    assert wait_for_the_end(submit("--gpus 1 -c 1 --mem 1"))["JobState"] == "FAILED"
    assert "but torch cannot compute on them" in ordsweep_process("status", "small").stderr
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "1")
    assert wait_for_the_end(submit("-c 1"))["JobState"] == "COMPLETED"

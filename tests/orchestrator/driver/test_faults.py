"""After each kind of fault, the sweep ends with the same results as if nothing had happened, if need be on a rerun."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

import ordsweep
from orchestrator.lanes.machine import usable_cores
from orchestrator.lanes.processes import kill_session
from orchestrator.store.home import Home
from orchestrator.store.ui import server_command
from tests.faults import GatedSweep, driver
from tests.support import free_port, is_listening, ordsweep_process, processes_marked, runs_of, wait_until


@pytest.fixture
def sweep(empty_store):
    return GatedSweep(empty_store)


def run_again():
    done = ordsweep_process("run", "sweep.yaml")
    assert done.returncode == 0, done.stderr
    return done


def test_a_killed_worker_is_replaced_while_its_neighbour_trains_on_and_a_second_start_is_refused(home, empty_store):
    sweep = GatedSweep(empty_store, cpus=0.5, max_concurrent=2)
    with driver() as first:
        killed, neighbour = map(psutil.Process, sweep.held_workers(2))
        with pytest.raises(ordsweep.InputError, match="'small' is already running"):
            ordsweep.run("sweep.yaml")
        titles = [" ".join(child.cmdline()) for child in killed.parent().children()]
        assert sum("TrainController" in title for title in titles) == 1
        killed.kill()
        wait_until(lambda: any("resumed_after" in run.data.tags for run in runs_of(home)))
        assert neighbour.is_running()
        sweep.open_gate()
        assert first.wait(300) == 0
    assert Path("errors").read_text().count("will be tried again: its worker died") == 1
    assert sweep.assert_as_if_undisturbed(home) == 1


@pytest.mark.slow
def test_the_hardware_of_a_killed_controller_goes_to_a_new_pool(home, empty_store):
    sweep = GatedSweep(empty_store, cpus=usable_cores())
    with driver() as first:
        (worker,) = map(psutil.Process, sweep.held_workers())
        next(each for each in worker.parent().children() if "TrainController" in " ".join(each.cmdline())).kill()
        worker.wait(60)
        sweep.open_gate()
        assert first.wait(300) == 0
    assert [run.info.status for run in runs_of(home)] == ["FINISHED"] * sweep.n_trials


@pytest.mark.parametrize(
    "how",
    [
        pytest.param("Ctrl-C", marks=pytest.mark.long),
        *(pytest.param(how, marks=pytest.mark.slow) for how in ("kill -9", "ordsweep stop")),
    ],
)
def test_an_interrupted_driver_leaves_no_process(home, sweep, scratch, how):
    with driver(TMPDIR=scratch) as first:
        (worker,) = sweep.held_workers()
        assert "RayTrainWorker" in " ".join(psutil.Process(worker).cmdline())
        wait_until(lambda: sorted(run.info.status for run in runs_of(home)) == ["FINISHED", "RUNNING"])
        if how == "ordsweep stop":
            assert ordsweep.stop("small")
        else:
            first.send_signal(signal.SIGINT if how == "Ctrl-C" else signal.SIGKILL)
        assert first.wait(120) == (-9 if how == "kill -9" else 130)
    wait_until(lambda: not processes_marked(scratch), seconds=30)
    assert (ordsweep.status("small").running, ordsweep.status("small").interrupted) == (0, how == "kill -9")
    assert not ordsweep.stop("small")
    sweep.open_gate()
    run_again()
    assert sweep.assert_as_if_undisturbed(home) == 1


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["driver", "lane"])
def test_a_kill_during_a_group_loses_no_finished_trial(home, empty_store, scratch, victim):
    def ends():
        return {run.info.run_id: run.info.end_time for run in runs_of(home) if run.info.status == "FINISHED"}

    sweep = GatedSweep(empty_store, frozen=True, checkpoint_seconds=300)
    with driver(TMPDIR=scratch) as first:
        (worker,) = sweep.held_workers()
        wait_until(lambda: len(ends()) >= 1 and len(runs_of(home)) == 6)
        os.kill(first.pid if victim == "driver" else worker, signal.SIGKILL)
        before = ends()
        if victim == "driver":
            wait_until(lambda: not processes_marked(scratch), seconds=30)
        sweep.open_gate()
        assert first.wait(300) == (-9 if victim == "driver" else 0)
    assert 0 < len(before) < 6
    if victim == "driver":
        assert f"{len(before)} finished, {6 - len(before)} to train" in run_again().stderr
    else:
        assert Path("errors").read_text().count("will be tried again: its worker died") == 1
    sweep.assert_as_if_undisturbed(home)
    assert before.items() <= ends().items()


@pytest.mark.slow
def test_mlflow_is_down_for_30_seconds(home, sweep, monkeypatch):
    port = free_port()
    command, environment = server_command(home, port)

    def start_server():
        server = subprocess.Popen(command, env=environment, start_new_session=True)
        wait_until(lambda: is_listening(port))
        return server

    server = start_server()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
    try:
        with driver() as first:
            sweep.held_workers()
            kill_session(server.pid)
            sweep.open_gate()
            time.sleep(30)
            server = start_server()
            assert first.wait(300) == 0
        assert "Trying again" in Path("errors").read_text()
        sweep.assert_as_if_undisturbed(Home())
    finally:
        kill_session(server.pid)


@pytest.mark.slow
def test_s3_refuses_everything_for_a_while_and_then_every_third_request(home, sweep, aws, monkeypatch):
    aws.client("s3").create_bucket(Bucket="bucket")
    monkeypatch.setenv("ORDSWEEP_STORAGE", "s3://bucket/my study")
    with driver(AWS_MAX_ATTEMPTS="2") as first:
        sweep.held_workers()
        # A driver that is still recording the first trial would wait for S3, and not show the worker's warning.
        wait_until(lambda: sorted(run.info.status for run in runs_of(home)) == ["FINISHED", "RUNNING"])
        assert aws.keys("bucket", "my study/checkpoints/")
        aws.refuses = lambda *_: True
        sweep.open_gate()
        wait_until(lambda: all(text in Path("errors").read_text() for text in ("Trying again", "was not saved")))
        aws.refuses = lambda *_: len(aws.requests) % 3 == 0
        assert first.wait(400) == 0
    aws.refuses = lambda *_: False
    sweep.assert_as_if_undisturbed(Home())
    assert sum(key.endswith("weights.safetensors") for key in aws.keys("bucket")) == 2


@pytest.mark.slow
@pytest.mark.isolated
def test_the_disk_fills_up(empty_store, sweep):
    Path("ordsweep-runs").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=40m", "none", "ordsweep-runs"], check=True)
    home = Home(shutil.copytree(empty_store, "ordsweep-runs", dirs_exist_ok=True))
    with driver() as first:
        sweep.held_workers()
        with pytest.raises(OSError, match="No space left"):
            (home.folder / "filler").write_bytes(bytes(50_000_000))
        sweep.open_gate()
        assert first.wait(120) == 1
    assert "Error: a disk is full" in Path("errors").read_text()
    assert "Traceback" not in Path("errors").read_text()
    (home.folder / "filler").unlink()
    run_again()
    sweep.assert_as_if_undisturbed(home)


@pytest.fixture
def postgresql():
    programs = next(Path("/usr/lib/postgresql").glob("*/bin"), None) or pytest.skip("PostgreSQL is not installed")
    user, port = "postgres" if os.geteuid() == 0 else None, free_port()  # PostgreSQL refuses to run as root.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        if user:
            shutil.chown(folder, user)
        subprocess.run([programs / "initdb", "-U", "me", "-A", "trust", folder], user=user, cwd=folder, check=True)
        command = [programs / "postgres", "-D", folder, "-k", folder, "-h", "127.0.0.1", "-p", str(port)]
        with subprocess.Popen(command, user=user, cwd=folder) as server:
            try:
                wait_until(lambda: not subprocess.call([programs / "pg_isready", "-h", "127.0.0.1", "-p", str(port)]))
                yield f"postgresql://me:secret@127.0.0.1:{port}/postgres"
            finally:
                server.send_signal(signal.SIGINT)


@pytest.mark.slow
def test_postgresql_holds_a_sweep_keeps_out_a_driver_from_another_home_and_can_be_copied(
    sweep, postgresql, monkeypatch
):
    from orchestrator.store import database

    monkeypatch.setenv("MLFLOW_TRACKING_URI", postgresql)
    with driver() as first:
        sweep.held_workers()
        second = ordsweep_process("run", "sweep.yaml", ORDSWEEP_HOME="another")
        assert (second.returncode, "is already running on" in second.stderr) == (2, True), second.stderr
        sweep.open_gate()
        assert first.wait(300) == 0
    sweep.assert_as_if_undisturbed(Home())
    assert not Home().database.exists()
    subprocess.run([sys.executable, "-m", "mlflow", "db", "upgrade", postgresql], check=True)

    database.snapshot(postgresql, Home().database)
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    sweep.assert_as_if_undisturbed(Home())

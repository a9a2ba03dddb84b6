"""A sweep always says what it is doing, and a trial that is stuck is named and then fails alone."""

import os
import re
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
import yaml

import ordsweep
from orchestrator.commands.status import status_on
from orchestrator.console import begin_phase
from orchestrator.lanes.messages import Pulse, Stalled, Started
from orchestrator.lanes.watches import StallWatch
from orchestrator.store.home import Home
from orchestrator.store.lease import home_lease
from orchestrator.targets.target import LocalTarget
from tests.support import ORDSWEEP, ordsweep_process, record_without_ray, small_sweep, wait_until

PLUGIN = """
import itertools, os, pathlib, time, ordsweep

CALLS = itertools.count(1)

def hangs(outputs, labels, weights):
    while outputs.shape[1] == int(os.environ["HANGING_CLASSES"]):
        time.sleep(1000)
    return weights @ -outputs.gather(1, labels[:, None])[:, 0]

def slow(outputs, labels, weights):
    # Twice an epoch. Each epoch takes longer than the limit allows a stall to last, and is reported.
    if outputs.shape[1] == 5 and not outputs.requires_grad:
        pathlib.Path(os.environ["WORKER_FILE"]).write_text(str(os.getpid()))
        time.sleep(1.5)
    return weights @ -outputs.gather(1, labels[:, None])[:, 0]

METHODS = {loss.__name__: ordsweep.Method(loss=loss) for loss in (hangs, slow)}
"""


@pytest.fixture(autouse=True)
def plugin(in_a_folder_of_its_own, monkeypatch):
    Path("losses.py").write_text(PLUGIN)
    monkeypatch.setenv("HANGING_CLASSES", "5")
    monkeypatch.setenv("WORKER_FILE", str(Path("worker").absolute()))


def write_sweep(**changes):
    resources = {"cpus": 1, "gpus": 0, "max_concurrent": 1, "stall_seconds": 8}
    sweep = small_sweep(plugins=["losses.py"], splits={"count": 1}, resources=resources)
    Path("sweep.yaml").write_text(yaml.safe_dump(sweep | changes))


@pytest.mark.slow
def test_a_hanging_loss_and_a_stopped_worker_fail_alone_while_a_slow_trial_is_shown(home):
    write_sweep(methods=["hangs", "slow", "nominal"], training={"max_epochs": 100, "patience": None})
    with subprocess.Popen([ORDSWEEP, "run", "sweep.yaml"], stderr=subprocess.PIPE, text=True) as driver:
        try:
            wait_until(Path("worker").exists)
            wait_until(lambda: ordsweep.status("small").epochs.get("eyes / tiny / slow / split 0", 0) >= 4)
            wait_until(
                lambda: re.search(r"Running eyes / tiny / slow / split 0: epoch \d", home.log_file("small").read_text())
            )
            assert ordsweep.status("small").phase.startswith("Training up to 1 at a time")
            worker = psutil.Process(int(wait_until(Path("worker").read_text)))
            assert worker.nice() == os.nice(0)
            worker.send_signal(signal.SIGSTOP)
            said = driver.communicate(timeout=300)[1]
        finally:
            driver.kill()
    assert re.search(
        r"hangs / split 0 has made no progress.*Its worker is here:.*in hangs\n +time.sleep\(1000\)", said, re.S
    )
    assert re.search(r"slow / split 0 has made no progress.*does not answer", said)
    status = ordsweep.status("small")
    assert (driver.returncode, status.finished, status.failed, status.phase) == (1, 1, 2, None)
    assert all("it stalled" in error for error in status.failures.values())
    assert not worker.is_running()
    assert re.search(
        r"\d\d:\d\d:\d\d Reading and checking.*Starting Ray.*Writing the report",
        home.log_file("small").read_text(),
        re.S,
    )


def test_a_short_search_and_its_trial_share_one_ray(home):
    write_sweep(methods=["nominal"], tune={"training": {"lr": [1e-6, 0.01]}, "metric": "log_loss"})
    done = ordsweep_process("run", "sweep.yaml")
    assert done.returncode == 0, done.stderr
    log = home.log_file("small").read_text()
    assert (len(re.findall(r"^Training up to [^:\n]*$", done.stderr, re.M)), log.count("Started a local Ray")) == (2, 1)
    assert ordsweep.report("small").tables["tuned"].value.tolist() == [0.01]


@pytest.mark.slow
def test_a_hanging_tuning_run_fails_alone(home):
    write_sweep(methods=["hangs", "nominal"], tune={"training": {"lr": [1e-6, 0.01]}})
    assert ordsweep_process("run", "sweep.yaml").returncode == 1
    status = ordsweep.status("small")
    assert (status.finished, ["it stalled" in error for error in status.failures.values()]) == (1, [True, True])


@pytest.mark.parametrize("n_classes", ["4", "5"])
def test_plan_gives_up_on_a_hanging_loss_and_shows_where_it_hangs(monkeypatch, capsys, n_classes):
    monkeypatch.setenv("HANGING_CLASSES", n_classes)
    write_sweep(methods=["hangs"], resources={"stall_seconds": 4})
    with pytest.raises(ordsweep.InputError, match=r"(?s)no progress for 4 s.*time.sleep\(1000\)"):
        ordsweep.plan("sweep.yaml")
    assert "has made no progress for 1 s" in capsys.readouterr().err


def test_a_driver_is_seen_from_another_home_that_uses_its_store(lanes, home):
    def look(result):
        phases.append(status_on(LocalTarget(Home("elsewhere", home.tracking_uri)), "small").phase)
        return result

    phases, lanes.change = [], look
    ordsweep.run(small_sweep(methods=["nominal"], splits={"count": 1}))
    look(None)
    assert [phase is not None for phase in phases] == [True, False]


def test_a_pause_of_the_host_is_not_held_against_a_trial():
    times = iter([0, 0, 5000, *range(5001, 6000)])
    watch = StallWatch(600, lambda: next(times))
    watch.look([Started("a"), Pulse("a", 0, 1, "stack")])
    looks = [watch.look([]) for _ in range(700)]
    assert [second for second, (events, _) in enumerate(looks, 2) if events and isinstance(events[0], Stalled)] == [120]
    assert [(second, each.job_id) for second, (_, given_up) in enumerate(looks, 2) for each in given_up] == [(600, "a")]


def test_a_trial_is_not_stalled_while_any_of_its_workers_makes_progress():
    times = iter(range(10**6))
    watch = StallWatch(60, lambda: next(times))
    watch.look([Started("a")])
    for progress in range(200):
        assert watch.look([Pulse("a", 0, 1, "waiting"), Pulse("a", 1, progress, "downloading")]) == ([], [])
    assert any(watch.look([Pulse("a", 0, 1, "waiting"), Pulse("a", 1, 200, "stuck")])[1] for _ in range(70))


def test_status_shows_the_phase_of_a_live_driver_and_no_running_trial_of_a_dead_one(home, cli):
    with home_lease(home, "small"):
        begin_phase("Packing")
        assert "Now: Packing" in cli("status", "small")[1]
        plan, recorder = record_without_ray(small_sweep(), home, only=slice(0))
        recorder.start(plan.trials[0])
        assert (
            "1 running, 5 waiting\nNow: Packing\n  running: eyes / tiny / nominal / split 0: epoch 1"
            in cli("status", "small")[1]
        )
    assert "0 running, 6 waiting\nThe sweep is not running: its driver died" in cli("status", "small")[1]
    assert (ordsweep.plan(small_sweep()).running, ordsweep.sweeps()[0].state) == (0, "interrupted")

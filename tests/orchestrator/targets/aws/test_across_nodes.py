"""Submit sweeps to Ray's real autoscaler, whose nodes are local processes with pretend GPUs."""

import json
from pathlib import Path

import psutil
import pytest
import yaml

import ordsweep
from orchestrator.store.home import Home
from tests.cluster_rig import IDLE_SECONDS, Rig
from tests.support import runs_of, small_sweep, wait_until
from tests.watched import WatchedSweep

pytestmark = [pytest.mark.slow, pytest.mark.isolated]

TRUNK = """
import ordsweep
from torch import nn

def trunk():
    return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten())

BACKBONES = {"pooled": ordsweep.Backbone(trunk=trunk, features=12)}
"""


@pytest.fixture
def rig(aws, scratch, monkeypatch):
    yield (rig := Rig(aws, scratch, monkeypatch))
    for log in rig.head.glob("ordsweep-runs/logs/small@*.log"):
        print(log.read_text()[-8000:])


def n_finished(rig):
    return json.loads(rig.ordsweep("status", "small", "--json").stdout)["finished"]


def n_stored(rig):
    """Count the trials whose outputs are in S3, which is far quicker than asking for the status."""
    return sum(key.endswith("test_outputs.npz") for key in rig.aws.keys("bucket", "ordsweep/artifacts/"))


def helpers_of_ray_train():
    titles = [" ".join(process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"])]
    return [title for title in titles if title.startswith(("ray::TrainController", "ray::PlacementGroupCleaner"))]


def assert_nothing_is_left(rig):
    wait_until(lambda: not rig.local_workers(), seconds=IDLE_SECONDS + 60)
    assert helpers_of_ray_train() == []


def finished_runs():
    runs = runs_of(Home(ordsweep.pull("pulled")))
    assert {run.info.status for run in runs} == {"FINISHED"}
    return runs


def test_a_trial_with_two_workers_finishes_across_two_nodes(rig):
    sweep = WatchedSweep(2, workers=2)
    rig.start_autoscaling_cluster()
    too_large = yaml.safe_load(Path("sweep.yaml").read_text()) | {"resources": {"workers": 3}}
    Path("large.yaml").write_text(yaml.safe_dump(too_large))
    assert "has room for 2 workers" in rig.ordsweep("submit", "large.yaml", status=2).stderr
    assert rig.local_workers() == []

    rig.ordsweep("submit", "sweep.yaml")
    _, nodes, group_sizes = zip(*sweep.workers(2), strict=True)
    assert (len(set(nodes)), group_sizes) == (2, (2, 2))
    assert set(nodes) == {node.pid for node in rig.local_workers()}
    sweep.let_go()
    rig.wait_for_the_job()
    assert (len(finished_runs()), len(sweep.workers())) == (2, 2)
    assert_nothing_is_left(rig)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_stopped_sweep_leaves_no_node_and_no_helper_of_ray_train(rig, workers):
    sweep = WatchedSweep(4, workers=workers)
    rig.start_autoscaling_cluster()
    rig.ordsweep("submit", "sweep.yaml")
    sweep.workers(2)
    assert helpers_of_ray_train()
    rig.ordsweep("stop", "small")
    assert_nothing_is_left(rig)


def test_a_node_without_work_is_released_while_a_long_trial_runs_on_another(rig):
    sweep = WatchedSweep(3)
    rig.start_autoscaling_cluster()
    rig.ordsweep("submit", "sweep.yaml")
    (quick, _, _), (_, node_of_long_trial, _) = sweep.workers(2)
    sweep.let_go(quick)
    wait_until(lambda: n_stored(rig) == 2)
    wait_until(lambda: len(rig.local_workers()) < 2, seconds=IDLE_SECONDS + 60)
    assert ([node.pid for node in rig.local_workers()], n_finished(rig)) == ([node_of_long_trial], 2)
    sweep.let_go()
    rig.wait_for_the_job()
    assert (len(finished_runs()), len(sweep.workers()), rig.launches()) == (3, 2, ["gpu", "gpu"])


def test_a_killed_node_costs_only_its_own_trials(rig):
    sweep = WatchedSweep(4)
    rig.start_autoscaling_cluster(gpus_per_node=2)
    rig.ordsweep("submit", "sweep.yaml")
    first_workers = sweep.workers(4)
    victim, its_node, _ = first_workers[0]
    neighbours = [psutil.Process(pid) for pid, node, _ in first_workers if node != its_node]
    rig.kill_node_of(victim)

    # The neighbours stay in the middle of their trials until a new node has finished the two that were lost.
    wait_until(lambda: sweep.let_go(*(pid for pid, _, _ in sweep.workers(5)[4:])) or n_stored(rig) == 2)
    assert [neighbour.is_running() for neighbour in neighbours] == [True, True]
    sweep.let_go()
    rig.wait_for_the_job()
    assert sorted("resumed_after" in run.data.tags for run in finished_runs()) == [False, False, True, True]


def test_frozen_heads_start_no_gpu_machine(rig):
    Path("trunk.py").write_text(TRUNK)
    rig.start_autoscaling_cluster(cpu_workers=1)

    def submit(**changes):
        frozen = small_sweep(plugins=["trunk.py"], architectures=[{"name": "pooled", "frozen": True}], **changes)
        Path("sweep.yaml").write_text(yaml.safe_dump(frozen))
        rig.ordsweep("submit", "sweep.yaml")
        rig.wait_for_the_job()

    submit(methods=["nominal"], splits={"count": 1})  # This computes the features, for which a GPU is of use.
    wait_until(lambda: not rig.local_workers())
    launched = rig.launches()
    submit(splits={"count": 6})
    assert (launched.count("gpu"), rig.launches()[len(launched) :], n_finished(rig)) == (1, ["cpu"], 12)

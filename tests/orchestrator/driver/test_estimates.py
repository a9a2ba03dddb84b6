import json
import re
from pathlib import Path

import pytest
import torch

import ordsweep
from orchestrator.store.home import Home
from tests.support import CHECKOUT, record_without_ray, runs_of, small_sweep, write_npz
from trainables.data.dataset import Dataset
from trainables.data.splits.split import Splitting
from trainables.data.splits.splitter import Splitter
from trainables.training.timing import ASSUMED_GPU_FLOPS, Timing

ONE_LANE = {"max_concurrent": 1, "gpus": 0}


def test_finished_trials_give_the_time_that_is_left_and_the_disk(home):
    sweep = small_sweep(resources=ONE_LANE | {"checkpoint_seconds": None}, keep_models="all")
    record_without_ray(sweep, home, only=slice(2))
    for run in runs_of(home):
        home.client().log_metric(run.info.run_id, "seconds", 100, step=1)
    estimate = ordsweep.plan(sweep).estimate
    assert (estimate.seconds, estimate.basis) == ((400, 400), "finished trials")

    def bytes_used():
        return sum(path.stat().st_size for path in home.folder.rglob("*"))

    before = bytes_used()
    record_without_ray(sweep, home)
    assert 0.5 < estimate.disk_bytes / (bytes_used() - before) < 3
    assert ordsweep.plan(sweep).estimate.disk_bytes == 0


def test_a_timing_run_gives_a_range_up_to_max_epochs(cli):
    threads = torch.get_num_threads()
    estimate = ordsweep.plan(small_sweep(resources=ONE_LANE, training={"max_epochs": 60, "patience": 5})).estimate
    assert (estimate.seconds[1] / estimate.seconds[0], estimate.basis) == (pytest.approx(10), "a short timing run")
    assert torch.get_num_threads() == threads
    assert json.loads(cli("plan", "demo", "--json")[1])["estimate"]["seconds"][0] > 0


def test_a_sweep_for_a_larger_machine_gets_no_estimate_of_time():
    estimate = ordsweep.plan(small_sweep(resources={"cpus": 4096})).estimate
    assert (estimate.seconds, estimate.disk_bytes > 0) == (None, True)


@pytest.mark.parametrize(
    ("splits", "halving", "runs", "epochs"),
    [
        ({}, False, 3 * 9, 3 * (9 * 9 + 9)),
        ({}, True, 3 * (9 + 3), 3 * (9 * 3 + 3 * 9 + 9)),
        ({"tuning_part": 0.4}, False, 9, 0.4 * 9 * 9 + 3 * 9),
    ],
)
def test_every_round_of_tuning_is_counted(monkeypatch, splits, halving, runs, epochs):
    monkeypatch.setattr("orchestrator.driver.estimates.time_an_epoch", lambda *_: Timing(1.0, 1000))
    sweep = small_sweep(
        methods=["obd"],
        splits={"count": 3} | splits,
        training={"max_epochs": 9, "patience": None},
        tune={"training": {"lr": {"log": [1e-4, 1e-2]}}, "candidates": 9, "halving": halving},
        resources=ONE_LANE,
    )
    planned = ordsweep.plan(sweep)
    assert (planned.to_tune, planned.estimate.seconds) == (runs, pytest.approx((epochs, epochs)))


def test_a_cluster_that_is_down_gives_gpu_hours_and_a_cost_from_a_count_of_operations(aws, cli, monkeypatch):
    monkeypatch.setattr("orchestrator.driver.estimates.usable_gpus", lambda: 0)
    shipped = (CHECKOUT / "cluster.yaml").read_text()
    Path("cluster.yaml").write_text(shipped)
    sweep = small_sweep(
        datasets={"eyes": {"format": "npz", "path": str(write_npz("eyes.npz", counts=(40, 40, 40), side=224))}},
        architectures=["resnet18"],
        splits={"count": 50},
        training={"max_epochs": 100, "patience": None, "batch_size": 32},
    )
    Path("sweep.yaml").write_text(json.dumps(sweep))
    status, printed, said = cli("plan", "sweep.yaml", "--cluster", "cluster.yaml")
    assert (status, "is not up" in said) == (0, True), said
    assert all(words in printed for words in ("assumed speed", "GPU-hours: about 0.", "set `price_per_hour`"))

    priced = re.sub(r"price_per_hour:.*", "price_per_hour: 5", shipped)
    Path("cluster.yaml").write_text(re.sub(r"gpus_per_worker:.*", "gpus_per_worker: 4", priced))
    planned = ordsweep.plan("sweep.yaml", cluster="cluster.yaml")
    # He et al. (2016) give 1.8 billion multiply-adds for ResNet18 at 224 pixels, and training costs three passes.
    split = Splitter(Dataset.open(next(Home().datasets.glob("*/images.uint8")).parent).samples, Splitting()).split(0)
    operations = 100 * 100 * (3 * len(split.train) + len(split.validation)) * 2 * 1.8e9
    assert planned.gpu_hours == pytest.approx([operations / ASSUMED_GPU_FLOPS / 3600] * 2, rel=0.1)
    assert planned.cost == pytest.approx([5 * hours / 4 for hours in planned.gpu_hours])

    one_at_a_time = ordsweep.plan(sweep | {"resources": {"max_concurrent": 1}}, cluster="cluster.yaml")
    assert one_at_a_time.cost == pytest.approx([4 * cost for cost in planned.cost])
    timed = ordsweep.plan(small_sweep(resources={"gpus": 0}), cluster="cluster.yaml")
    assert "timing run on this machine" in timed.estimate.basis

"""Features are computed on Ray's workers, once, and survive what can go wrong on the way."""

import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

import ordsweep
from orchestrator.store.home import Home
from tests.support import ORDSWEEP, processes_marked, runs_of, small_sweep, wait_until, write_npz

# The trunk notes each batch that a worker gives it, and holds the worker in its third shard while the gate exists.
PLUGIN = """
import os, pathlib, time, torch, ordsweep

FOLDER = pathlib.Path({folder!r})

class Counting(torch.nn.Module):
    def __init__(self, factor=1.0):
        super().__init__()
        self.layer, self.factor = torch.nn.Conv2d(3, 6, 16, 16), factor

    def forward(self, pixels):
        if torch.is_inference_mode_enabled() and self.factor == 1:
            with (FOLDER / "counted").open("a") as log:
                log.write("." * len(pixels))
            while (FOLDER / "gate").exists() and (FOLDER / "counted").stat().st_size > 150:
                (FOLDER / "gate" / str(os.getpid())).touch()
                time.sleep(0.05)
        return self.layer(pixels).amax(dim=(2, 3)) * self.factor

BACKBONES = {{
    "counting": ordsweep.Backbone(trunk=Counting, features=6),
    "broken": ordsweep.Backbone(trunk=lambda: Counting(float("nan")), features=6),
}}
"""
ROWS_PER_SHARD = 64  # at 256 x 256 pixels


def write_sweep(**changes):
    Path("trunks.py").write_text(PLUGIN.format(folder=str(Path.cwd())))
    external = {"clinic": {"format": "synthetic", "patients": 10, "seed": 1}}
    sweep = small_sweep(
        plugins=["trunks.py"],
        datasets={"eyes": {"format": "synthetic", "patients": 100, "size": 256, "external": external}},
        architectures=[{"name": "counting", "frozen": True}],
        splits={"count": 2},
        training={"max_epochs": 4},
        resources={"cpus": 1, "gpus": 0, "max_concurrent": 1},
    )
    Path("sweep.yaml").write_text(yaml.safe_dump(sweep | changes))


def n_counted():
    return Path("counted").stat().st_size


@pytest.mark.long
def test_a_kill_loses_one_shard(lanes, home, scratch):
    write_sweep()
    Path("gate").mkdir()
    with subprocess.Popen([ORDSWEEP, "run", "sweep.yaml"], env=os.environ | {"TMPDIR": scratch}) as driver:
        wait_until(lambda: list(Path("gate").iterdir()) or driver.poll() is not None)
        driver.send_signal(signal.SIGKILL)
    wait_until(lambda: not processes_marked(scratch))
    assert len(list(home.folder.glob("checkpoints/@features/*/*.npy"))) == 2
    lost = n_counted() - 2 * ROWS_PER_SHARD
    assert 0 < lost <= ROWS_PER_SHARD

    Path("gate").rename("open gate")
    assert ordsweep.run("sweep.yaml").status.finished == 4
    assert n_counted() == 220 + lost


def test_features_outlast_an_interruption_and_later_sweeps_compute_nothing(lanes, home):
    def interrupt_the_second_shard(result):
        if n_counted() == 2 * ROWS_PER_SHARD:
            raise KeyboardInterrupt
        return result

    write_sweep()
    lanes.change = interrupt_the_second_shard
    with pytest.raises(KeyboardInterrupt):
        ordsweep.run("sweep.yaml")
    assert len(list(home.folder.glob("checkpoints/@features/*/*.npy"))) == 2
    assert (ordsweep.run("sweep.yaml").status.finished, n_counted()) == (4, 220)
    assert list(home.folder.glob("checkpoints/@features/*/*")) == []
    assert sorted(np.load(file).shape for file in home.datasets.glob("features/v1/*")) == [(20, 6), (200, 6)]
    estimates = pd.read_csv(home.report_folder("small") / "estimates.csv")
    assert set(estimates.part) == {"test", "clinic"}
    for run in runs_of(home):
        assert [point.step for point in home.client().get_metric_history(run.info.run_id, "val_loss")] == [1, 2, 3, 4]

    # A trunk whose features cannot be computed fails only its own trials.
    both = [{"name": name, "frozen": True} for name in ("counting", "broken")]
    write_sweep(name="later", methods=["clm"], splits={"count": 1}, architectures=both)
    status = ordsweep.run("sweep.yaml").status
    assert (status.finished, status.failed, n_counted()) == (1, 1, 220)
    assert "features that are not finite" in status.failures["eyes / broken / clm / split 0"]


def test_the_plan_counts_the_time_and_space_of_missing_features():
    write_sweep(architectures=[{"name": "counting", "frozen": True, "views": 50}], keep_models="none")
    with_views = ordsweep.plan("sweep.yaml").estimate
    write_sweep(keep_models="none")
    assert with_views.disk_bytes - ordsweep.plan("sweep.yaml").estimate.disk_bytes == 50 * 200 * 6 * 4
    assert not list(Home().datasets.glob("features"))


def test_a_corrected_label_computes_nothing_and_clean_keeps_only_what_is_in_use(lanes, home):
    arrays = dict(np.load(write_npz("eyes.npz", side=16)))
    datasets = {"eyes": {"format": "npz", "path": "eyes.npz"}}
    write_sweep(datasets=datasets, methods=["nominal"], splits={"count": 1})
    ordsweep.run("sweep.yaml")
    (before,) = home.datasets.glob("features/v1/*")
    arrays["labels"][0] = 1
    np.savez("eyes.npz", **arrays)
    assert (ordsweep.run("sweep.yaml").trained, n_counted()) == (1, 36)
    content = before.read_bytes()
    ordsweep.clean()
    (after,) = home.datasets.glob("features/v1/*")
    assert after != before and after.read_bytes() == content
    ordsweep.delete("small")
    ordsweep.clean()
    assert [path for path in home.datasets.rglob("*") if path.is_file() and path.suffix != ".lock"] == []


def test_a_trial_says_why_the_features_that_it_would_copy_could_not_be_computed(lanes, home):
    arrays = dict(np.load(write_npz("a.npz", side=16)))
    np.savez("b.npz", images=arrays["images"], labels=arrays["labels"][::-1])
    datasets, broken = {name: {"format": "npz", "path": f"{name}.npz"} for name in "ab"}, {"name": "broken"}
    write_sweep(datasets=datasets, architectures=[broken | {"frozen": True}], methods=["nominal"], splits={"count": 1})
    failures = ordsweep.run("sweep.yaml").status.failures
    assert ["features that are not finite" in error for error in failures.values()] == [True, True]

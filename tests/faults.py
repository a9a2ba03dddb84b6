"""A sweep that can be held in the middle of a trial, and the record that it must leave whatever is done to it."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import yaml

import ordsweep
from orchestrator.store.home import Home
from tests.support import ORDSWEEP, record_without_ray, runs_of, small_sweep, wait_until

SCORES = ["trial_id", "qwk", "auc", "rmse", "log_loss", "val_qwk", "epochs"]
EPOCHS = 6
PLUGIN = """
import itertools, os, pathlib, time, ordsweep

GATE, CALLS = pathlib.Path({gate!r}), itertools.count(1)

def gated(outputs, labels, weights):
    outputs.sum().item()  # A stack cannot do this, so the trials of a group are trained one after another.
    # Twice an epoch, and not in the plan's dry run. So a worker is held in the fourth epoch of its second trial.
    if outputs.shape[1] == 5 and not outputs.requires_grad and next(CALLS) == 19 and GATE.exists():
        (GATE / str(os.getpid())).touch()
        while GATE.exists():
            time.sleep(0.05)
    return weights @ -outputs.gather(1, labels[:, None])[:, 0]

METHODS = {{"gated": ordsweep.Method(loss=gated)}}
"""


@contextlib.contextmanager
def driver(**environment):
    """Start `ordsweep run` in the background, with its standard error in the file `errors`."""
    with Path("errors").open("w") as errors:
        command = [ORDSWEEP, "run", "sweep.yaml"]
        with subprocess.Popen(command, env=os.environ | environment, stderr=errors) as process:
            try:
                yield process
            finally:
                process.kill()
                print(Path("errors").read_text(), file=sys.stderr)


def undisturbed(sweep, home):
    """In this process and in reverse order, unless a trial has several workers."""
    if ordsweep.load_sweep(sweep).workers_of("tiny") > 1:
        ordsweep.run(sweep, home=home.folder)
    else:
        record_without_ray(sweep, home, only=slice(None, None, -1))
    return ordsweep.report("small", home=home.folder).tables["runs"][SCORES]


class GatedSweep:
    def __init__(self, empty_store, splits=3, frozen=False, **resources):
        self.gate, self.file, self.n_trials = Path("gate").absolute(), Path("sweep.yaml").absolute(), 2 * splits
        Path("gated.py").write_text(PLUGIN.format(gate=str(self.gate)))
        sweep = small_sweep(
            plugins=["gated.py"],
            methods=["gated", {"name": "slower", "method": "gated", "training": {"lr": 0.003}}],
            splits={"count": splits},
            training={"max_epochs": EPOCHS, "patience": None, "lr": 0.01, "batch_size": 8},
            resources={"cpus": 1, "gpus": 0, "max_concurrent": 1, "checkpoint_seconds": 0} | resources,
        )
        if frozen:
            sweep["architectures"] = [{"name": "tiny", "frozen": True, "pretrained": False}]
        self.n_kept = self.n_trials if frozen else 2
        self.file.write_text(yaml.safe_dump(sweep))
        self.expected = undisturbed(self.file, Home(shutil.copytree(empty_store, "reference")))
        self.close_gate()

    def close_gate(self):
        self.gate.mkdir()

    def held_workers(self, count=1):
        wait_until(lambda: len(list(self.gate.iterdir())) >= count, seconds=400)
        return [int(path.name) for path in self.gate.iterdir()]

    def open_gate(self):
        shutil.rmtree(self.gate)

    def assert_as_if_undisturbed(self, home):
        """Returns how many of the runs went on from a checkpoint."""
        runs, client = runs_of(home), home.client()
        assert [run.info.status for run in runs] == ["FINISHED"] * self.n_trials
        for run in runs:
            assert [point.step for point in client.get_metric_history(run.info.run_id, "val_loss")] == [
                *range(1, EPOCHS + 1)
            ]
            assert len(client.get_metric_history(run.info.run_id, "test_qwk")) == 1
        assert sum(run.data.tags["weights"] == "kept" for run in runs) == self.n_kept
        assert home.storage.states("checkpoints/") == {}
        found = ordsweep.report("small", home=home.folder).tables["runs"][SCORES]
        pd.testing.assert_frame_equal(found, self.expected, check_exact=True)
        return sum("resumed_after" in run.data.tags for run in runs)

"""One trial on two workers, through the installed command and Ray Train's TorchTrainer."""

import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest
import yaml

import ordsweep
from orchestrator.lanes.machine import usable_cores
from orchestrator.store.home import Home
from tests.faults import GatedSweep, driver
from tests.network_trace import assert_only_loopback, tracing_the_network
from tests.support import ordsweep_process, record_without_ray, runs_of, small_sweep
from trainables.methods.builtin import METHODS

TWO = {"workers": 2, "cpus": 0.5, "gpus": 0, "max_concurrent": 1}


def outputs_in(home):
    found = {}
    for run in runs_of(home):
        saved = np.load(home.client().download_artifacts(run.info.run_id, "test_outputs.npz", "."))
        found[run.data.params["method"], run.data.params["split"]] = saved["outputs"]
    return found


@pytest.mark.long
def test_two_workers_stay_on_loopback_and_give_the_outputs_of_one(home, empty_store):
    # The 86 training images leave a last batch of 17. Unlike Adam, SGD does not magnify rounding.
    training = {"max_epochs": 2, "batch_size": 23, "optimizer": "sgd", "lr": 0.003, "monitor": None, "patience": None}
    methods = [{"name": name, "switch_epoch": 1} if name.endswith("_warm") else name for name in METHODS]
    sweep = small_sweep(methods=methods, splits={"count": 1}, training=training)
    record_without_ray(sweep, alone := Home(shutil.copytree(empty_store, "alone")))
    Path("sweep.yaml").write_text(yaml.safe_dump(sweep | {"resources": TWO}))
    done = ordsweep_process("run", "sweep.yaml", prefix=tracing_the_network("trace"))
    assert done.returncode == 0, done.stderr
    assert_only_loopback(Path("trace").read_text())

    together, expected = outputs_in(home), outputs_in(alone)
    assert together.keys() == expected.keys() and {run.data.params["workers"] for run in runs_of(home)} == {"2"}
    for key, outputs in together.items():
        np.testing.assert_allclose(outputs, expected[key], atol=2e-4, err_msg=str(key))
    n_training = len(np.load(home.client().download_artifacts(runs_of(home)[0].info.run_id, "split.npz", "."))["train"])
    assert n_training % 23 % 2 == 1


@pytest.mark.slow
@pytest.mark.parametrize("victim", [min, max])
def test_killing_one_of_two_workers_resumes_to_the_same_result(home, empty_store, victim):
    sweep = GatedSweep(empty_store, splits=1, **TWO)
    with driver() as first:
        workers = sweep.held_workers(2)
        psutil.Process(victim(workers)).kill()
        sweep.open_gate()
        assert first.wait(300) == 0
    assert Path("errors").read_text().count("will be tried again") == 1
    assert sweep.assert_as_if_undisturbed(home) == 1


@pytest.mark.slow
def test_a_trial_that_fails_on_one_worker_fails_alone_and_others_are_tuned_scored_late_and_retrained(home):
    Path("lopsided.py").write_text(
        "import ordsweep, torch\n"
        "def loss(outputs, labels, weights):\n"
        "    if torch.distributed.is_initialized() and torch.distributed.get_rank() == 1:\n"
        "        raise ArithmeticError('only here')\n"
        "    return weights @ -outputs.gather(1, labels[:, None])[:, 0]\n"
        "METHODS = {'lopsided': ordsweep.Method(loss=loss)}\n"
    )
    sweep = small_sweep(
        plugins=["lopsided.py"],
        methods=[{"name": "lopsided", "training": {"lr": 0.01}}, "nominal"],
        splits={"count": 2},
        tune={"training": {"lr": [0.01, 0.02]}},
        resources=TWO | {"attempts": 1},
    )
    status = ordsweep.run(sweep).status
    assert (status.finished, ["ArithmeticError: only here" in error for error in status.failures.values()]) == (
        2,
        [True, True],
    )
    sweep["methods"].pop(0)
    sweep["datasets"]["eyes"]["external"] = {"clinic": {"format": "synthetic", "patients": 10, "seed": 1}}
    summary = ordsweep.run(sweep)
    assert (summary.trained, summary.status.unscored) == (1, 0)
    assert ordsweep.run(sweep, retrain=summary.report.tables["runs"].trial_id[0]).trained == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"resources": {"workers": usable_cores() + 1, "gpus": 0}},
            f"this machine has room for {usable_cores()} worker",
        ),
        ({"resources": TWO | {"cpus": 0.1, "workers": 3}, "training": {"batch_size": 2}}, "batches of only 2 images"),
    ],
)
def test_too_many_workers_are_refused_before_ray_starts(monkeypatch, changes, message):
    monkeypatch.setattr("orchestrator.lanes.client.RayExecutor.start", None)
    with pytest.raises(ordsweep.InputError, match=message):
        ordsweep.run(small_sweep(training={"batch_size": 4096}) | changes)
    assert not Path("ordsweep-runs").exists()

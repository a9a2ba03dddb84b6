import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import ordsweep
from orchestrator.driver.dispatch import Dispatcher
from orchestrator.lanes.messages import Failed
from orchestrator.planning.cells import resolve_cells
from orchestrator.store.home import Home
from orchestrator.sweep.search_space import Range, draw_candidates, plan_rounds
from tests.support import ordsweep_process, runs_of, small_sweep, trial_for, write_npz
from trainables.data.splits.split import Splitting
from trainables.data.splits.splitter import Splitter

LR = {"training": {"lr": {"log": [1e-5, 1e-1]}}, "candidates": 4}
SHORT_TRAINING = {"max_epochs": 3, "batch_size": 16}


@pytest.fixture
def trained(lanes):
    """Return a list that collects each round's jobs. A trial whose learning rate is 0.123 is made to fail."""

    def fail_some(result):
        (job,) = (job for job in lanes.rounds[-1] if job.id == result.job_id)
        return Failed(job.id, "made to fail", "") if job.trial.recipe.lr == 0.123 else result

    lanes.change = fail_some
    return lanes.rounds


def tuning_runs(home):
    client = home.client()
    return client.search_runs([client.get_experiment_by_name("small").experiment_id], "tags.tuning_trial_id LIKE '%'")


def test_a_range_is_covered_evenly_and_a_small_grid_whole():
    space = {"lr": Range(log=(1e-5, 1e-1)), "size": Range(choices=[8, 16])}
    points = pd.DataFrame(draw_candidates(space, 4, seed=0))
    assert sorted(points.lr) == [3.16e-5, 3.16e-4, 3.16e-3, 3.16e-2]
    assert sorted(points["size"]) == [8, 8, 16, 16]
    grid = draw_candidates({"a": Range(choices=[1, 2]), "b": Range(choices=[3, 4])}, 8, seed=0)
    assert sorted(tuple(point.values()) for point in grid) == [(1, 3), (1, 4), (2, 3), (2, 4)]


@given(st.integers(2, 1000), st.integers(1, 300))
def test_halving_ends_with_one_candidate_at_full_length(count, epochs):
    assert plan_rounds(count, epochs, halving=False) == [(epochs, 1)]
    assert plan_rounds(count, epochs, halving=True)[-1] == (epochs, 1)
    assert plan_rounds(27, 90, halving=True) == [(10, 9), (30, 3), (90, 1)]


def test_a_short_round_has_both_losses_and_the_whole_schedule():
    short = trial_for(None, method="qwk_warm", max_epochs=90, lr_steps=[45, 72]).for_tuning(10)
    assert (short.recipe.max_epochs, short.recipe.lr_steps, short.parameters["switch_epoch"]) == (10, (5, 8), 6)


def test_what_an_entry_sets_is_not_searched_and_parameters_go_to_the_methods_that_have_them():
    methods = ["nominal", "cdw_ce", {"name": "obd", "training": {"lr": 0.5}}]
    tune = LR | {"parameters": {"alpha": {"uniform": [1, 5]}}}
    nominal, cdw, obd = resolve_cells(ordsweep.load_sweep(small_sweep(methods=methods, tune=tune)))
    assert [candidate.values["lr"] for candidate in nominal.candidates] == [
        candidate.trial.recipe.lr for candidate in cdw.candidates
    ]
    assert sorted(candidate.trial.parameters["alpha"] for candidate in cdw.candidates) == [1.5, 2.5, 3.5, 4.5]
    assert obd.candidates == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tune": {"training": {"learning_rate": [1]}}}, "unknown training setting"),
        ({"tune": {"training": {"max_epochs": [1, 2]}}}, "it is the budget"),
        ({"tune": {"training": {"lr": {"log": [1, 0.1]}}}}, "give a list of values"),
        ({"tune": {"training": {"lr": [-1, 1]}}}, "`tune` would try an invalid value: training.lr"),
        ({"tune": {"parameters": {"alpha": [1, 2]}}}, "nothing to search: .* has no such setting"),
        (
            {"tune": {"parameters": {"link": ["logit"]}}, "methods": ["clm_probit"]},
            "nothing to search: .* has a fixed value",
        ),
        ({"tune": {"parameters": {"obd.alpha": [1, 2]}}, "methods": ["cdw_ce", "obd"]}, "names obd.alpha, but"),
        ({"tune": LR, "splits": {"test": 0}}, "on the very images that are scored"),
        ({"tune": LR | {"metric": "auc"}, "methods": ["regression"]}, "needs probabilities"),
        ({"tune": LR, "splits": {"tuning_part": 0.02}}, "in the tuning part"),
        ({"splits": {"settle": {"margin": 0.01}}, "methods": ["obd"]}, "needs two or more"),
    ],
)
def test_what_cannot_work_is_refused_before_training(changes, message):
    with pytest.raises(ordsweep.InputError, match=message):
        ordsweep.plan(small_sweep(**changes))


def test_no_test_part_has_an_image_or_a_patient_of_the_tuning_part(small_dataset):
    samples = small_dataset.samples
    splitter = Splitter(samples, Splitting(tuning_part=0.4))
    tuning = splitter.for_tuning(0)
    part = np.union1d(tuning.train, tuning.validation)
    assert (len(tuning.test), len(part)) == (0, pytest.approx(48, abs=2))
    for split in map(splitter.split, range(30)):
        assert sorted(np.concatenate([split.train, split.validation, split.test])) == list(range(120))
        assert not {samples.groups[row] for row in part} & {samples.groups[row] for row in split.test}


@pytest.mark.parametrize(
    "splits", [pytest.param({"count": 2}, marks=pytest.mark.long), {"count": 2, "tuning_part": 0.3}]
)
def test_changing_a_splits_test_pixels_changes_nothing_in_its_search(home, empty_store, trained, splits):
    write_npz("a.npz", counts=(30, 30, 30))
    eyes = {"eyes": {"format": "npz", "path": "a.npz"}}
    sweep = small_sweep(datasets=eyes, methods=["obd"], splits=splits, training=SHORT_TRAINING, tune=LR)

    def search(home):
        tables = ordsweep.run(sweep, home=home.folder).report.tables
        losses = [
            {
                run.data.params["lr"]: run.data.metrics["best_epoch_val_log_loss"]
                for run in tuning_runs(home)
                if run.data.params["split"] == split
            }
            for split in "01"
        ]
        return tables["tuned"].value[0], losses, tables["runs"]

    choice, losses, runs = search(home)
    assert len(losses[0]) == 4
    arrays = dict(np.load("a.npz"))
    test_rows = np.load(home.client().download_artifacts(runs.run_id[0], "split.npz", "."))["test"]
    arrays["images"][test_rows] = 255 - arrays["images"][test_rows]
    np.savez("a.npz", **arrays)
    new_choice, new_losses, new_runs = search(Home(shutil.copytree(empty_store, "changed")))
    assert (new_choice, new_losses[0]) == (choice, losses[0])
    assert new_runs.log_loss[0] != runs.log_loss[0]
    assert (new_losses[1] == losses[1]) == ("tuning_part" in splits)  # The other split trains on those pixels.


@pytest.mark.parametrize(("rates", "status"), [([100, 1000, 0.03], "warning"), ([1000, 0.02, 0.03], "ok")])
def test_a_search_in_which_most_runs_collapse_is_reported(home, trained, rates, status):
    training = {"max_epochs": 8, "batch_size": 8, "patience": None}
    sweep = small_sweep(methods=["nominal"], splits={"count": 1}, training=training, tune={"training": {"lr": rates}})
    ordsweep.run(sweep)
    n_collapsed = 0
    for run in tuning_runs(home):
        saved = np.load(home.client().download_artifacts(run.info.run_id, "validation_outputs.npz", "."))
        n_collapsed += len(set(saved["outputs"].argmax(axis=1))) == 1
    finding = ordsweep.report("small").tables["health"].set_index("check").loc["Tuning"]
    assert f"{n_collapsed} of 3 tuning runs" in finding.text
    assert finding.status == status


def test_halving_keeps_the_best_and_its_choice_goes_into_the_ids_and_the_report(home, trained):
    sweep = small_sweep(splits={"count": 2}, training=SHORT_TRAINING, tune=LR | {"halving": True})
    assert (ordsweep.plan(sweep).to_tune, ordsweep.plan(sweep).planned) == (16 + 8, 4)
    summary = ordsweep.run(sweep)
    assert [(len(batch), batch[0].trial.recipe.max_epochs) for batch in trained] == [(16, 1), (8, 3), (4, 3)]
    table = pd.DataFrame([run.data.params | run.data.metrics for run in tuning_runs(home)])
    assert table.filter(like="test_").empty and (table.epochs == table.max_epochs.astype(int)).all()
    for run in runs_of(home):
        own = table[(table.method == run.data.params["method"]) & (table.split == run.data.params["split"])]
        first, second = (own[own.epochs == epochs].set_index("lr").best_epoch_val_qwk for epochs in (1, 3))
        assert first[second.index].min() >= first.drop(second.index).max()
        assert second[run.data.params["lr"]] == second.max()
    assert (summary.trained, len(summary.report.tables["runs"]), len(summary.report.tables["tuned"])) == (4, 4, 4)
    assert "anew on each split" in " ".join(summary.report.notes)
    assert sum(run.data.tags["weights"] == "kept" for run in runs_of(home)) == 2

    assert (ordsweep.run(sweep).trained, ordsweep.plan(sweep).finished, len(trained)) == (0, 4, 3)


def test_a_search_with_a_failed_run_chooses_nothing(home, trained):
    methods = ["nominal", {"name": "obd", "training": {"lr": 0.01}}]
    sweep = small_sweep(methods=methods, splits={"count": 1}, tune={"training": {"lr": [0.01, 0.123]}})
    summary = ordsweep.run(sweep)
    status, notes = summary.status, " ".join(summary.report.notes)
    assert (status.planned, status.finished, status.failed, len(trained)) == (2, 1, 1, 2)
    assert "Only 1 of 2 planned trials finished, and 1 failed" in notes
    assert "There was no search for (tiny, obd)" in notes
    assert "Each search tried up to 2 candidate settings" in notes  # and not the number that `candidates` allows
    assert ordsweep.plan(sweep).failures == status.failures
    assert ordsweep.plan(sweep | {"tune": {"training": {"lr": [0.01, 0.02]}}}).failures == {}
    assert status.failures == {"tuning: eyes / tiny / nominal / split 0 / lr=0.123 / 2 epochs": "made to fail"}


def test_a_range_for_one_entry_wins_over_one_for_all():
    tune = {"parameters": {"cdw_ce.alpha": [3, 4], "alpha": [0.1, 0.2]}}
    cells = resolve_cells(ordsweep.load_sweep(small_sweep(methods=["cdw_ce", "soft_geometric"], tune=tune)))
    alphas = [sorted(candidate.trial.parameters["alpha"] for candidate in cell.candidates) for cell in cells]
    assert alphas == [[3, 4], [0.1, 0.2]]


def test_a_method_that_shares_only_some_trials_keeps_all_its_splits_under_another_rule(home, trained):
    methods = ["nominal", {"name": "fixed", "method": "nominal", "training": {"lr": 0.01}}]
    sweep = small_sweep(methods=methods, splits={"count": 4}, tune={"training": {"lr": [0.01, 0.011]}})
    assert 0 < ordsweep.run(sweep).report.tables["runs"].trial_id.duplicated().sum() < 4
    runs = ordsweep.report("small", rule="median").tables["runs"]
    assert runs.method.value_counts().to_dict() == {"nominal": 4, "fixed": 4}


def test_a_replay_on_a_sweep_that_stopped_early_keeps_its_looks_and_level(home, trained):
    ordsweep.run(small_sweep(splits={"count": 8, "settle": {"margin": 50, "every": 2}}))
    settled = ordsweep.report("small", settle={"ccr": 50}).tables["settled"]
    rows = settled[["metric", "splits", "alpha", "replayed"]].to_numpy().tolist()
    assert rows == [["qwk", 2, 0.05 / 4, False], ["ccr", 2, 0.05 / 4, True]]


USELESS = {"name": "useless", "method": "nominal", "training": {"lr": 1e-9}}
SETTLING = small_sweep(
    datasets={"eyes": {"format": "synthetic", "patients": 200, "size": 16}},
    methods=["obd", USELESS],
    splits={"count": 30, "settle": {"metric": "qwk", "margin": 0.01}},
    training={"max_epochs": 5, "lr": 0.01, "batch_size": 16},
)


def test_a_failed_trial_holds_back_the_look_and_the_splits_after_it(home, trained):
    failing = {"name": "failing", "method": "obd", "training": {"lr": 0.123}}
    splits = {"count": 4, "settle": {"margin": 5, "every": 2}}
    summary = ordsweep.run(small_sweep(methods=["nominal", "obd", failing], splits=splits))
    assert (summary.status.finished, summary.status.failed) == (4, 2)
    assert summary.report.tables["settled"].splits.isna().tolist() == [True]
    assert "has not settled" in " ".join(summary.report.notes)


@pytest.mark.slow
def test_a_live_sweep_is_tuned_by_ray_tune_stops_early_and_then_trains_nothing(home, monkeypatch):
    Path("pids.py").write_text(
        "import os, ordsweep\n"
        "def loss(logits, labels, weights):\n"
        f"    logits.shape[1] == 4 and open({str(Path('pid').absolute())!r} + str(os.getpid()), 'w').close()\n"
        "    return ordsweep.Method(head='exceedances', loss='squared_code_distance').build_losses({})[0]"
        "(logits, labels, weights)\n"
        "METHODS = {'ours': ordsweep.Method(head='exceedances', loss=loss)}"
    )
    sweep = SETTLING | {
        "plugins": ["pids.py"],
        "methods": ["ours", USELESS],
        "resources": {"max_concurrent": 1, "cpus": 1},
    }
    Path("sweep.yaml").write_text(json.dumps(sweep | {"tune": {"training": {"lr": [1e-7, 0.01]}}}))
    done = ordsweep_process("run", "sweep.yaml")
    assert done.returncode == 0, done.stderr
    assert (len(runs_of(home)), len(tuning_runs(home))) == (10, 10)
    assert len(list(Path().glob("pid[0-9]*"))) == 1  # One lane serves the searches and the trials.
    assert "0.05 / 6 = 0.00833" in done.stdout and "stopped after 5 of 30 splits" in done.stdout

    monkeypatch.setattr(Dispatcher, "train", None)
    again = ordsweep.run("sweep.yaml")
    assert (again.trained, again.status.planned, again.status.finished) == (0, 10, 10)
    tables = again.report.tables
    assert (tables["settled"].splits.item(), set(tables["tuned"].value)) == (5, {0.01})
    ours, useless = (runs.qwk for _, runs in tables["runs"].groupby("method"))
    interval = stats.ttest_ind(ours, useless).confidence_interval(1 - 0.05 / 6)
    assert tables["tukey"].iloc[0][["low", "high"]].tolist() == pytest.approx(list(interval))
    assert "99.17% CI" in again.report.answer[0]


DYING = """
import os, pathlib, ordsweep

def loss(outputs, labels, weights, *, lives: int = 0):
    # This loss kills its process `lives` times, and then works. It spares the plan's dry run, which has four classes.
    deaths = pathlib.Path({folder!r})
    if outputs.shape[1] == 5 and len(list(deaths.glob(f"died-{{lives}}-*"))) < lives:
        (deaths / f"died-{{lives}}-{{os.getpid()}}").touch()
        os._exit(1)
    return weights @ -outputs.gather(1, labels[:, None])[:, 0]

METHODS = {{"dying": ordsweep.Method(loss=loss)}}
"""


@pytest.mark.slow
def test_a_tuning_run_whose_worker_dies_is_tried_again_and_then_fails_until_a_rerun(home):
    Path("dying.py").write_text(DYING.format(folder=str(Path.cwd())))
    sweep = small_sweep(
        plugins=["dying.py"],
        methods=["dying"],
        splits={"count": 1},
        tune={"parameters": {"lives": [1, 2]}},
        resources={"attempts": 2},
    )
    status = ordsweep.run(sweep).status
    ((title, error),) = status.failures.items()
    assert (status.finished, "method.lives=2" in title, "its worker died" in error) == (0, True, True)
    assert sorted(run.info.status for run in tuning_runs(home)) == ["FAILED", "FINISHED"]

    status = ordsweep.run(sweep).status
    assert (status.finished, status.failures) == (1, {})
    assert [run.info.status for run in tuning_runs(home)] == ["FINISHED", "FINISHED"]

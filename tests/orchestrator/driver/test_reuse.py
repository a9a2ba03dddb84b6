"""Work that is already done, by this sweep or another, is not done again."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

import ordsweep
from orchestrator.commands import report as reporting
from orchestrator.store import last_reports
from orchestrator.store.home import Home
from tests.support import graded_well, runs_of, write_image, write_npz

TUNE = {"training": {"lr": [1e-5, 0.01]}}


def test_reused_trials_give_what_training_them_would(lanes, home, empty_store, cli):
    first = graded_well(tune=TUNE)
    first["datasets"]["eyes"]["external"] = {"clinic": {"format": "npz", "path": str(write_npz("b.npz", seed=1))}}
    methods = [{"name": "mine", "method": "nominal"}, "obd"]
    second = first | {"name": "second", "methods": methods, "register": True}
    expected = ordsweep.run(second, home=shutil.copytree(empty_store, "alone")).report.tables
    ordsweep.run(first)
    Path("second.yaml").write_text(yaml.safe_dump(second))
    planned = json.loads(cli("plan", "second.yaml", "--json")[1])
    assert [planned[key] for key in ("planned", "finished", "reusable", "to_tune")] == [4, 0, 2, 4]

    for done in (lanes.trained, lanes.tuned, lanes.scored):
        done.clear()
    summary = ordsweep.run(second)
    assert (summary.trained, len(lanes.trained), len(lanes.tuned), len(lanes.scored), len(summary.models)) == (
        2,
        2,
        4,
        0,
        1,
    )
    ordsweep.delete("small")
    tables = ordsweep.report("second").tables
    for name in ("runs", "estimates", "comparisons", "tuned"):
        pd.testing.assert_frame_equal(
            *(each[name].drop(columns=["run_id", "seconds"], errors="ignore") for each in (tables, expected))
        )
    for name, table in summary.report.tables.items():  # `report` has remembered those of `run`.
        pd.testing.assert_frame_equal(tables[name], table)
    copies = [run for run in runs_of(home, "second") if "reused_from_run" in run.data.tags]
    assert [len(home.client().get_metric_history(run.info.run_id, "val_loss")) for run in copies] == [8, 8]


@pytest.mark.parametrize(("wish", "trained"), [({}, 0), ({"register": True}, 1), ({"keep_models": "all"}, 2)])
def test_a_trial_is_trained_again_only_for_weights_that_are_needed(lanes, wish, trained):
    ordsweep.run(graded_well(keep_models="none"))
    assert ordsweep.plan(graded_well(name="second", **wish)).reusable == 2 - trained
    summary = ordsweep.run(graded_well(name="second", **wish))
    assert (summary.trained, summary.status.finished, len(summary.models)) == (trained, 2, "register" in wish)


def test_a_run_whose_files_are_damaged_is_not_reused(lanes, home):
    ordsweep.run(graded_well())
    next(home.artifacts.rglob("test_outputs.npz")).write_bytes(b"damaged")
    assert ordsweep.run(graded_well(name="second")).trained == 1


def test_a_rerun_reads_no_run_and_gives_the_same_answer_until_something_changes(lanes, home, monkeypatch):
    sweep = graded_well(methods=["nominal", "obd"], register=True, report={"refer_from": 1, "sensitivity": 0.5})
    first = ordsweep.run(sweep)

    def is_recalled(changes=None):
        with monkeypatch.context() as patch:
            opened, real = [], Home.client
            patch.setattr(Home, "client", lambda *arguments: opened.append(1) or real(*arguments))
            return ordsweep.run(sweep | (changes or {})), not opened

    again, was_quick = is_recalled()
    assert (was_quick, again.trained, again.status, again.models[0].is_new) == (True, 0, first.status, False)
    assert vars(again.report) | {"tables": None} == vars(first.report) | {"tables": None}
    for name, table in first.report.tables.items():
        pd.testing.assert_frame_equal(again.report.tables[name], table, check_exact=True)

    client = home.client()
    for change in (
        lambda: (first.report.folder / "summary.csv").unlink(),
        lambda: next(home.artifacts.glob("small/plan-*")).unlink(),
        lambda: client.delete_registered_model_alias("small-eyes", "champion"),
        lambda: client.delete_run(runs_of(home)[0].info.run_id),
    ):
        change()
        assert [is_recalled()[1], is_recalled()[1]] == [False, True]
    assert not is_recalled({"report": {"refer_from": 2, "sensitivity": 0.5}})[1]


def test_a_report_is_recalled_until_anything_that_it_rests_on_changes(lanes, home, monkeypatch, tmp_path):
    first = ordsweep.run(sweep := graded_well(report={"metrics": ["qwk"]})).report
    (file := tmp_path / "sweep.yaml").write_text(json.dumps(sweep))
    client, (run_id, other_id) = home.client(), first.tables["runs"].run_id
    written, meanwhile, real = [], [], reporting.report_sweep

    def report_sweep(*arguments):
        written.append(real(*arguments))
        while meanwhile:
            meanwhile.pop()()
        return written[-1]

    monkeypatch.setattr(reporting, "report_sweep", report_sweep)
    assert ordsweep.report("small").summary == ordsweep.report(file).summary == first.summary
    assert not written

    def recalled(name="small", **options):
        n_written = len(written)
        ordsweep.report(name, **options)
        return len(written) == n_written

    assert [recalled(metrics="mae"), recalled(metrics="mae"), recalled(out=tmp_path / "out"), recalled()] == [
        0,
        1,
        0,
        1,
    ]
    file.write_text(json.dumps(sweep | {"report": {"metrics": ["ccr"]}}))
    assert [recalled(file), set(ordsweep.report("small").tables["summary"].metric)] == [False, {"qwk"}]
    description = next(home.datasets.glob("*/dataset.json"))
    for change in (
        lambda: client.log_metric(run_id, "seconds", 99, timestamp=1, step=99),
        lambda: client.log_param(run_id, "note", "late"),
        lambda: client.set_tag(run_id, "diverged", "true"),
        lambda: next(home.artifacts.rglob("details.json")).write_text("{"),
        lambda: next(home.artifacts.rglob("summary.csv")).unlink(),
        lambda: description.rename(description.with_name("gone")),
        lambda: monkeypatch.setattr(last_reports, "CODE", ["later"]),
    ):
        change()
        assert [recalled(), recalled()] == [False, True]
    monkeypatch.setattr(last_reports, "source_files", dict)  # An upgrade does not change the code that is running.
    assert recalled()

    (first.folder / "summary.csv").write_text("mine")
    assert "edited-1" in ordsweep.report("small").summary
    assert "edited-1" not in ordsweep.report("small").summary
    meanwhile.append(lambda: client.delete_run(other_id))
    (first.folder / "summary.csv").unlink()
    assert not recalled()
    assert len(ordsweep.report("small").tables["runs"]) == len(first.tables["runs"]) - 1


def test_a_copied_trial_without_weights_never_costs_a_cell_its_weights(lanes, home):
    def rising(result):
        """Make each later split look better on its validation images."""
        validation = result.outcome.validation
        is_right = np.arange(len(validation.labels)) < len(lanes.trained) ** 4
        grades = np.where(is_right, validation.labels, 0)
        outputs = np.log(np.eye(validation.n_classes, dtype=np.float32)[grades] * 0.9 + 0.02)
        return replace(result, outcome=replace(result.outcome, validation=replace(validation, outputs=outputs)))

    lanes.change = rising
    ordsweep.run(graded_well(splits={"count": 1}))
    ordsweep.run(graded_well(name="longer", keep_models="none"))
    assert ordsweep.run(graded_well()).trained == 0
    assert len(list(home.artifacts.glob("small/*/artifacts/weights.safetensors"))) == 1


@pytest.mark.slow
def test_changed_attributes_and_plugin_scores_reach_a_remembered_report(lanes, home):
    def run_with(site, score):
        table.assign(site=site).to_csv("labels.csv", index=False)
        Path("mine.py").write_text(
            f"import ordsweep\nMETRICS = {{'mine': ordsweep.Metric('mine', lambda *_: {score})}}"
        )
        ordsweep.run(sweep)
        report = ordsweep.report("small")
        assert set(pd.read_csv(report.folder / "predictions.csv").site) == {site}
        assert set(report.tables["runs"].mine) == {score}

    table = pd.DataFrame([(write_image(f"scans/{n}.png", n), n % 2) for n in range(30)], columns=["image", "label"])
    eyes = {"format": "table", "path": "labels.csv", "size": 8, "attributes": ["site"]}
    sweep = graded_well(datasets={"eyes": eyes}, plugins=["mine.py"], report={"metrics": ["qwk"]})
    run_with("north", 0.25)
    run_with("south", 0.25)
    run_with("south", 0.75)

    assert home.last_run_file("small").exists()
    sweep["report"]["pictures"] = True  # Such a report is not remembered, and the outdated one must not stay.
    run_with("west", 0.75)
    assert not home.last_run_file("small").exists()

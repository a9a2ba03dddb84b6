"""A second model, trained on more patients: its comparison with the first, its promotion, and the reports they keep."""

import json
import shlex
import shutil
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import stats

import ordsweep
from analysis.stored.run_store import local_path
from analysis.stored.runs import find_report
from analysis.studies.model_options import RegisterOptions
from orchestrator.commands import kept_report
from orchestrator.commands.report import report_sweep
from orchestrator.models.description import ModelDescription
from orchestrator.models.model_location import open_model_folder
from orchestrator.store.home import Home
from orchestrator.store.packed_datasets import open_sweep
from orchestrator.store.sweep_artifacts import DOCUMENTS, FILES_WITH_NAMES, copy_logged_report
from tests.orchestrator.models.test_evaluate import CLASSES, write_patients
from tests.support import CHECKOUT, FROZEN_TINY, contents_of, files_holding, record_without_ray, small_sweep

OLD, NEW = "models:/small-eyes/1", "models:/small-eyes/2"
OPTIONS = {"group_column": "patient", "same_patients": True, "metrics": ["mae"]}


def sweep_of(folder, table, size, architecture):
    eyes = {"format": "table", "path": str(folder / table), "group_column": "patient", "classes": CLASSES, "size": size}
    return small_sweep(
        datasets={"eyes": eyes},
        architectures=[architecture],
        methods=["nominal"],
        splits={"count": 1, "test": 0.2, "validation": 0.35},
        training={"max_epochs": 6, "lr": 0.02, "batch_size": 8, "patience": None},
        report={"refer_from": "moderate", "sensitivity": 0.7, "coverage": 0.7, "metrics": ["qwk"]},
    )


@pytest.fixture(scope="module", autouse=True)
def kept_reports_with_blank_documents():
    def without_drawing(*arguments):
        with mock.patch("analysis.report.documents.render_documents", return_value=dict.fromkeys(DOCUMENTS, b"")):
            return report_sweep(*arguments)

    with mock.patch.object(kept_report, "report_sweep", without_drawing):
        yield


@pytest.fixture(scope="module")
def folder(empty_store, tmp_path_factory):
    """Version 1 is the champion, and has patients 0 to 39. Version 2 has 20 to 79. Neither has 80 to 119."""
    folder = tmp_path_factory.mktemp("months") / "eyes"
    write_patients(folder, 120, 0, "smith")
    table, home = pd.read_csv(folder / "labels.csv"), Home(shutil.copytree(empty_store, folder.parent / "home"))
    table[:80].to_csv(folder / "may.csv", index=False)
    table[40:160].to_csv(folder / "june.csv", index=False)
    record_without_ray(sweep_of(folder, "may.csv", 12, "tiny"), home)
    ordsweep.register("small", alias="champion", home=home.folder)
    record_without_ray(sweep_of(folder, "june.csv", 16, FROZEN_TINY), home)
    ordsweep.register("small", home=home.folder)
    return folder


@pytest.fixture
def both(folder):
    return Home(shutil.copytree(folder.parent / "home", "ordsweep-runs"))


def aliases(home):
    return {alias: int(number) for alias, number in home.client().get_registered_model("small-eyes").aliases.items()}


def test_two_models_are_paired_by_patient_on_what_neither_has_seen(folder, both, no_page):
    ordsweep.clean()  # The champion's data are no longer the sweep's.
    shutil.copytree(folder, "all")
    Path("all/smith119_l.png").write_text("broken")
    table = pd.read_csv("all/labels.csv")
    alone = {uri: ordsweep.evaluate(uri, "all/labels.csv", **OPTIONS) for uri in (NEW, OLD)}
    seen = {uri: set(report.tables["left_out"].image) for uri, report in alone.items()}
    assert seen[OLD] - seen[NEW] and seen[NEW] - seen[OLD] and len(seen[OLD] & seen[NEW]) > 1

    report = ordsweep.evaluate(NEW, "all/labels.csv", against="champion", **OPTIONS)
    left_out = report.tables["left_out"].set_index("image")
    assert sorted(left_out.index) == sorted(seen[OLD] | seen[NEW])
    assert set(left_out.model[list(seen[OLD] - seen[NEW])]) == {"small-eyes-1"}
    assert left_out.loc["smith119_l", ["reason", "model"]].tolist() == ["unreadable", "both"]
    assert report.tables["exclusions"].select_dtypes("number").to_numpy().sum() == len(left_out)
    assert f"leave out {(left_out.reason == 'training').sum()} images of either model's" in " ".join(report.notes)

    scored = table[~table.image.isin(left_out.index)].reset_index(drop=True)
    written, errors = pd.read_csv(report.folder / "predictions.csv").set_index(["method", "image"]), []
    for uri, name in ((NEW, "small-eyes-2"), (OLD, "small-eyes-1")):
        served = ordsweep.predict(uri, [f"all/{image}.png" for image in scored.image])
        own = written.loc[name].loc[scored.image]
        assert len(written.loc[name]) == len(scored)
        assert (own.prediction.tolist(), own.refer.tolist()) == (served["rank"].tolist(), served.refer.tolist())
        assert own.referral_probability.tolist() == pytest.approx(served.referral_probability.tolist(), abs=1e-4)
        errors.append((served["rank"] - scored.label.map(CLASSES.index)).abs().astype(float))
    change = errors[0] - errors[1]
    by_patient = (change - change.mean()).groupby(scored.patient).sum()
    half_width = stats.t.ppf(0.975, len(by_patient) - 1) * np.sqrt((by_patient**2).sum()) / len(change)
    (pair,) = report.tables["comparisons"].itertuples()
    assert (pair.a, pair.b, pair.difference) == ("small-eyes-2", "small-eyes-1", pytest.approx(change.mean()))
    assert (pair.high - pair.low) / 2 == pytest.approx(half_width, rel=0.05)
    (heading,) = (line for line in report.summary.splitlines() if "score (95% CI)" in line)
    assert sorted(heading.split()[-2:]) == ["small-eyes-1", "small-eyes-2"], "the referrals of both are printed"
    assert len({report.folder, *(each.folder for each in alone.values())}) == 3

    table[table.image.isin(seen[OLD] ^ seen[NEW])].to_csv("all/seen.csv", index=False)
    with pytest.raises(ordsweep.InputError, match=r"no image is left to score.* both models' scores leave out"):
        ordsweep.evaluate(NEW, "all/seen.csv", against=1, **OPTIONS)


def test_exported_models_are_compared_only_if_they_differ_and_share_their_scale_and_targets(folder, both, no_page):
    new, old = ordsweep.export(NEW, out="june/model"), ordsweep.export(OLD, out="may/model")
    pd.read_csv(folder / "labels.csv")[200:].to_csv("new.csv", index=False)

    def compare(uri, against, **options):
        return ordsweep.evaluate(uri, "new.csv", images=folder, against=against, **OPTIONS, **options)

    def edit_old(**changes):
        (old / "artifacts/grader.json").write_text(json.dumps(description | changes))

    description = ModelDescription.read(old).model_dump(mode="json")
    refusals = [
        (OLD, "champion", "the same model is given twice"),
        (NEW, new, "the same model is given twice"),
        (new, "champion", "Give the whole URI"),
        (NEW, "@next-month", "unknown alias 'next-month'"),
    ]
    for uri, against, message in refusals:
        with pytest.raises(ordsweep.InputError, match=message):
            compare(uri, against)
    for changes, message in [
        ({"classes": CLASSES[::-1]}, "different scales"),
        ({"files_per_case": (2, 2)}, "grades cases of pictures"),
        ({"calibration": description["calibration"] | {"sensitivity": 0.8}}, "Choose one with --sensitivity"),
    ]:
        edit_old(**changes)
        with pytest.raises(ordsweep.InputError, match=message):
            compare(new, old)
    report = compare(new, old, sensitivity=0.7)
    assert report.tables["runs"].method.tolist() == ["model", "model (--against)"]
    assert [note.partition(":")[0] for note in report.notes if "not registered with" in note] == ["model (--against)"]


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_a_champion_of_an_earlier_release_is_compared_replaced_and_restored(release, no_page):
    with tarfile.open(CHECKOUT / "tests/released" / release / "stored.tar.xz") as archive:
        archive.extractall(filter="data")
    (model,) = ordsweep.register("small")
    assert Path(model.report).with_name("runs.csv").exists()
    random = np.random.default_rng(5)
    for number in range(30):
        (place := Path("new", CLASSES[number % 3])).mkdir(parents=True, exist_ok=True)
        pixels = random.integers(0, 120, (12, 12, 3)) + 50 * (number % 3)
        Image.fromarray(pixels.astype(np.uint8)).save(place / f"{number}.png")
    report = ordsweep.evaluate(model.uri, "new", against="champion", metrics=["mae"], coverage=0.9)
    assert len(report.tables["comparisons"]) == 1
    Path("new", CLASSES[0], "3.png").write_text("broken")
    patients = ordsweep.predict("small-eyes@champion", "new", group_pattern=r"(\d)\.png").set_index("group")
    assert patients.label.isna().to_dict() == {str(digit): digit == 3 for digit in range(10)}
    assert set(patients.model_version) == {OLD}
    assert ordsweep.promote("small-eyes", model.version).replaced == 1
    restored = ordsweep.promote("small-eyes", 1)
    assert (restored.replaced, restored.report) == (model.version, None)


def test_promotion_says_what_it_replaced_and_its_command_goes_back(both, cli):
    assert aliases(both) == {"champion": 1, "challenger": 2}
    for command in (["promote", "small-eyes", "challenger"], ["register", "small", "--alias", "champion"]):
        status, output, _ = cli(*command)
        assert (status, aliases(both)) == (0, {"champion": 2}) and "replaces version 1" in output
        assert "(eyes / tiny_wide / nominal / split 0)" in output
        assert cli(*shlex.split(output.partition("To go back: ordsweep ")[2]))[0] == 0
        assert aliases(both) == {"champion": 1}
    status, output, error = cli("promote", "models:/small-eyes", "1")
    assert status == 0 and "champion already" in error and "replaces" not in output
    assert ordsweep.register("small")[0].aliases == [], "registering again does not undo going back"

    both.client().set_registered_model_alias("small-eyes", "challenger", "2")
    assert (ordsweep.promote("small-eyes", 1).replaced, aliases(both)) == (None, {"champion": 1, "challenger": 2})


def test_only_a_version_that_can_be_served_is_promoted(both):
    shutil.rmtree(Path(ordsweep.register("small")[0].report).parents[1])
    refusals = {
        ("small-eyes", 2): "have been deleted",
        ("small-eyes", 3): "no version 3. It has: 1, 2",
        ("small-eye", 1): "Did you mean 'small-eyes'",
        ("small-eyes@champion", 2): "give a model's name",
        ("small-eyes", ""): "give a model's name",
    }
    for arguments, message in refusals.items():
        with pytest.raises(ordsweep.InputError, match=message):
            ordsweep.promote(*arguments)
    both.client().delete_model_version("small-eyes", "2")
    with pytest.raises(ordsweep.InputError, match="no version 2"):
        ordsweep.promote("small-eyes", 2)
    assert aliases(both) == {"champion": 1}


def test_each_version_keeps_its_own_report_without_names_when_the_sweep_is_gone(both):
    ordsweep.delete("small")
    ordsweep.clean()
    assert not list(both.datasets.glob("*/dataset.json"))
    for version, architecture in ((2, "tiny_wide"), (1, "tiny")):
        model = ordsweep.promote("small-eyes", version)
        kept = ordsweep.export(model.uri, with_report=True) / "report"
        assert (kept / "report.html").read_bytes() == Path(model.report).read_bytes()
        assert pd.read_csv(kept / "runs.csv")[["run_id", "architecture"]].values.tolist() == [
            [model.run_id, architecture]
        ]
        assert FILES_WITH_NAMES.isdisjoint(file.name for file in kept.iterdir())
    assert files_holding("smith", both.artifacts) == []


def test_an_export_has_the_sweeps_report_only_on_request(both, cli):
    assert cli("export", OLD, "--with-report", "--out", "whole")[0] == 0 and Path("whole/report/runs.csv").exists()
    for source, out in ((OLD, "from-uri"), ("whole", "from-folder")):
        assert not (ordsweep.export(source, out=out) / "report").exists()
    with pytest.raises(ordsweep.InputError, match="keeps no report"):
        ordsweep.export("from-uri", out="again", with_report=True)


@pytest.mark.long
def test_a_kept_report_has_its_versions_targets_and_stays_once_that_has_been_champion(folder, both):
    def kept(model, table):
        return pd.read_csv(Path(model.report).with_name(f"{table}.csv"))

    (other,) = ordsweep.register("small", sensitivity=0.6)
    assert set(kept(other, "referral").threshold) == {"rule", "0.6"}
    run_id = kept(ordsweep.promote("small-eyes", 2), "runs").run_id.item()
    ordsweep.promote("small-eyes", 1)
    record_without_ray(sweep_of(folder, "june.csv", 16, FROZEN_TINY) | {"methods": ["nominal", "obd"]}, both)
    (promoted,), (other,) = (ordsweep.register("small", run=run_id, sensitivity=each) for each in (None, 0.6))
    assert (promoted.version, len(kept(promoted, "runs")), other.version, len(kept(other, "runs"))) == (2, 1, 3, 2)


def test_an_answer_names_a_version_that_was_renamed_in_mlflow_by_its_present_name(folder, both):
    both.client().rename_registered_model("small-eyes", "clinic-eyes")
    assert ordsweep.predict("clinic-eyes", folder / "smith0_l.png").model_version.item() == "models:/clinic-eyes/1"


def test_a_version_is_read_in_place_and_each_change_in_the_registry_is_noticed(both):
    def found(uri):
        with open_model_folder(uri, Home(), None) as (model, name):
            return name, model.is_relative_to(both.folder)

    assert found("small-eyes") == ("small-eyes-1", False), "a copied home's store still points to the original"
    assert found("small-eyes") == found(OLD) == ("small-eyes-1", True)
    both.client().set_registered_model_alias("small-eyes", "champion", "2")
    assert found("models:/small-eyes@champion") == found("small-eyes@challenger") == ("small-eyes-2", True)
    assert found("small-eyes/latest")[0] == "small-eyes-2"
    both.client().delete_model_version("small-eyes", "2")
    shutil.rmtree(local_path(both.client().get_model_version("small-eyes", "1").source))
    for uri, message in {"small-eyes": "alias", NEW: "no version 2", OLD: "have been deleted"}.items():
        with pytest.raises(ordsweep.InputError, match=message):
            found(uri)


def test_the_report_in_mlflow_is_copied_only_while_it_is_that_of_the_sweep(both, tmp_path_factory):
    def copy():
        return copy_logged_report(open_sweep(both, "small"), target := tmp_path_factory.mktemp("copy")), target

    stored = open_sweep(both, "small")
    with stored.client.writing(find_report(stored.client, stored.experiment).info.artifact_uri) as notes:
        (notes / "smith1.csv").write_text("a user's own file")
    is_current, target = copy()
    kept = Path(ordsweep.register("small")[0].report).parent
    assert is_current and sorted(contents_of(target).values()) == sorted(contents_of(kept).values())
    stored.client.delete_run(stored.runs[stored.finished()[0].trial_id].info.run_id)
    assert not copy()[0]


def test_subgroups_that_are_named_after_patients_stay_out_of_a_model(folder, home, no_page, tmp_path):
    pd.read_csv(folder / "labels.csv")[:32].assign(side=["left", "right"] * 16).to_csv("few.csv", index=False)
    sweep = sweep_of(tmp_path, "few.csv", 12, "tiny")
    sweep["datasets"]["eyes"] |= {"images": str(folder), "attributes": ["side", "patient"]}
    for attribute in ("side", "patient"):
        record_without_ray(sweep | {"report": {"subgroups": [attribute], "metrics": ["qwk"]}}, home)
        Path(attribute).mkdir()
        kept_report.write_kept_report(open_sweep(home, "small"), home, Path(attribute), RegisterOptions())
        assert Path(attribute, "runs.csv").exists() and files_holding("smith", Path(attribute)) == []
    assert set(pd.read_csv("side/subgroups.csv").subgroup) == {"left", "right"}

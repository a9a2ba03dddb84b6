"""No command destroys a user's file, another report or a registered model."""

import errno
import json
import shutil
import tarfile
from pathlib import Path

import pandas as pd
import pytest

import ordsweep
from analysis.report.manifest import MANIFEST
from orchestrator.store.home import Home
from tests.released.record import FOLDER
from tests.support import collect_garbage, contents_of, graded_well, runs_of, write_image

CHAMPION = "models:/small-eyes@champion"


def write_table(path, last=0.53):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(f"method,split,qwk\na,0,0.41\na,1,0.43\nb,0,0.50\nb,1,{last}\n")
    return path


def fill_the_disk(*arguments, **options):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_users_own_file_is_never_overwritten_and_an_edited_one_is_kept(lanes):
    write_table("mine/summary.csv")
    before = contents_of("mine")
    with pytest.raises(ordsweep.InputError, match=r"no part of an earlier report: summary\.csv"):
        ordsweep.report(write_table("runs.csv"), out="mine")
    assert contents_of("mine") == before

    for out in ("out", None):
        folder = ordsweep.report("runs.csv", out=out).folder
        (folder / "summary.csv").write_text("my notes")
        again = ordsweep.report("runs.csv", out=out)
        assert (folder / "summary.edited-1.csv").read_text() == "my notes"
        assert (again.folder, "summary.edited-1.csv" in again.notes[-1]) == (folder, True)


def test_a_report_goes_elsewhere_only_if_a_different_one_would_be_lost(lanes, home, capsys):
    usual = ordsweep.run(graded_well()).report.folder
    before = contents_of(usual)

    def others():
        tables = [ordsweep.report(path) for path in ("small.csv", "other/small.csv")]
        return [report.folder for report in [*tables, ordsweep.report("small", metrics=["mae"])]]

    write_table("small.csv"), write_table("other/small.csv")
    folders = others()
    assert (usual, contents_of(usual), len({usual, *folders})) == (home.folder / "reports/small", before, 4)
    assert all(f"this one goes to {folder}" in "".join(said) for said in [capsys.readouterr()] for folder in folders)
    write_table("small.csv", last=0.9)
    assert others() == folders
    assert ordsweep.run(graded_well(splits={"count": 3})).report.folder == usual
    assert ordsweep.report(write_table("new.csv"), test_share=0.2).folder == home.folder / "reports/new"


def test_the_full_report_takes_its_folder_back_and_loses_no_other(lanes, home):
    shutil.rmtree(usual := ordsweep.run(graded_well()).report.folder)
    assert ordsweep.report("small", metrics=["mae"]).folder == usual
    variation = (usual / "summary.csv").read_bytes()
    assert ordsweep.report("small").folder == usual
    assert [path.read_bytes() for path in usual.parent.glob("small@*/summary.csv")] == [variation]


def test_a_sweeps_report_of_the_first_release_is_not_replaced_by_a_tables(home):
    (folder := home.report_folder("small")).mkdir(parents=True)
    (folder / MANIFEST).write_text(
        json.dumps({"format_version": 1, "digest": "", "files": {"figures/loss-curves-eyes.pdf": ""}})
    )
    assert ordsweep.report(write_table("small.csv")).folder != folder


def test_a_full_disk_leaves_the_earlier_report_and_predictions_whole(lanes, monkeypatch):
    folder = ordsweep.run(graded_well(register=True)).report.folder
    Path("out").mkdir()
    ordsweep.predict(CHAMPION, write_image("a.png"), out="out/grades.csv")
    before = contents_of("out"), contents_of(folder)

    def write_half(table, path):
        path.write_text("file,lab")
        fill_the_disk()

    monkeypatch.setattr("orchestrator.commands.predict.write_csv", write_half)
    monkeypatch.setattr("analysis.report.folder.write_predictions", fill_the_disk)
    with pytest.raises(ordsweep.InputError, match="No space left"):
        ordsweep.predict(CHAMPION, "a.png", out="out/grades.csv")
    with pytest.raises(ordsweep.InputError, match="No space left"):
        ordsweep.report("small", metrics=["mae"], out=folder)
    assert (contents_of("out"), contents_of(folder)) == before


@pytest.mark.parametrize("release", [None, "0.1.0"])
def test_a_model_outlives_its_run_and_its_experiment(lanes, home, release):
    if release:
        with tarfile.open(FOLDER / release / "stored.tar.xz") as archive:
            archive.extractall("old", filter="data")
        home = Home("old/ordsweep-runs")
    else:
        ordsweep.run(graded_well(register=True))
    before, client = ordsweep.predict(CHAMPION, write_image("a.png"), home=home.folder), home.client()
    client.delete_run(client.get_model_version_by_alias("small-eyes", "champion").run_id)
    collect_garbage(home)
    client.delete_experiment(client.get_experiment_by_name("small").experiment_id)
    collect_garbage(home)
    pd.testing.assert_frame_equal(ordsweep.predict(CHAMPION, "a.png", home=home.folder), before)


def test_the_champion_leaves_a_version_whose_files_are_gone(lanes, home):
    ordsweep.run(graded_well(register=True))
    shutil.rmtree(home.artifacts / "small/models")
    with pytest.raises(ordsweep.InputError, match="files of models:/small-eyes/1 have been deleted"):
        ordsweep.predict(CHAMPION, write_image("a.png"))
    (model,) = ordsweep.register("small")
    assert (model.version, model.aliases) == (2, ["champion"])


def test_a_copied_store_never_writes_into_the_original_home(lanes, home, monkeypatch):
    ordsweep.run(graded_well())
    before = contents_of(home.artifacts)
    copy = Path(shutil.copytree(home.folder, "copy")).absolute()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{shutil.copy(home.database, Path('alone.db').absolute())}")
    for write in (ordsweep.register, ordsweep.delete, lambda _: ordsweep.run(graded_well(keep_models="none"))):
        with pytest.raises(ordsweep.InputError, match=r"is a copy of .* Copy the whole home"):
            write("small")
    assert len(ordsweep.report("small").tables["runs"]) == 2

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{copy}/mlflow.db")
    ordsweep.register("small")
    ordsweep.run(graded_well(name="another", methods=["obd"]))
    assert len(list(copy.rglob("MLmodel"))) == 1
    assert (contents_of(home.artifacts), len(runs_of(home))) == (before, 2)

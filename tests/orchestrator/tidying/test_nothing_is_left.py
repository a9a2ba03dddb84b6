"""`delete` and `clean` leave no picture or name behind, even after a kill or on a full disk."""

import errno
import shutil
from pathlib import Path

import pandas as pd
import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

import ordsweep
from orchestrator.store.storage import size_on_disk
from orchestrator.tidying.sweep_files import SweepFiles
from tests.orchestrator.store.sweeps import quick_sweep
from tests.support import contents_of, runs_of, write_image

SECRET = "doe-jane"


def study_with_names():
    rows = [
        {"image": write_image(f"scans/{SECRET}-{number}.png"), "label": number % 2, "who": f"{SECRET}-{number // 2}"}
        for number in range(40)
    ]
    rows[0]["image"].write_bytes(b"unreadable")
    pd.DataFrame(rows).to_csv("labels.csv", index=False)
    table = {"format": "table", "path": "labels.csv", "group_column": "who", "size": 8, "skip_unreadable": True}
    return quick_sweep(datasets={"eyes": table}, splits={"count": 1})


def files_in(home):
    return sorted(path.name for path, content in contents_of(home.folder).items() if content)


@pytest.mark.parametrize("stride", [5, pytest.param(1, marks=pytest.mark.long)])
def test_nothing_is_left_wherever_delete_is_killed(lanes, home, monkeypatch, stride):
    sweep = study_with_names()
    fingerprint = ordsweep.data(sweep)["eyes"].fingerprint
    report = ordsweep.run(sweep).report.folder
    shutil.copytree(report, report.with_name("draft")).rename(report / ".draft-killed")
    (pulled := home.folder / "pulled/datasets" / fingerprint).mkdir(parents=True)
    shutil.copy(home.datasets / fingerprint / "dataset.json", pulled)
    home.client().set_tag(runs_of(home)[0].info.run_id, "error", SECRET * 100)
    everything = SweepFiles.everything
    n_steps = len(everything(SweepFiles(home, home.client().get_experiment_by_name("small"))))

    def kill():
        raise KeyboardInterrupt

    for step in range(1, n_steps, stride):
        copy = type(home)(shutil.copytree(home.folder, f"killed at {step}"))

        def killed(files, step=step):
            return [item._replace(delete=kill) if n == step else item for n, item in enumerate(everything(files))]

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(SweepFiles, "everything", killed)
            ordsweep.delete("small", home=copy.folder)
        if step % 2:
            ordsweep.delete("small", home=copy.folder)
        ordsweep.clean(home=copy.folder)
        assert (files_in(copy), SECRET.encode() in copy.database.read_bytes()) == (["mlflow.db"], False)


def test_clean_removes_what_data_left_in_a_home_without_runs():
    ordsweep.data(study_with_names())
    ordsweep.clean()
    assert [path for path, content in contents_of("ordsweep-runs").items() if content] == []


def test_clean_keeps_the_index_and_the_downloads_that_a_sweep_uses(lanes, home):
    ordsweep.run(quick_sweep())
    (home.datasets / "downloads").mkdir()
    for name in ("eyes.npz", "knees.zip"):
        Path(home.datasets, "downloads", f"{'ab' * 8}-{name}").write_bytes(b"images")
    assert [(each.what, each.count) for each in ordsweep.clean()] == [("downloaded datasets that no sweep names", 1)]
    assert [path.name[17:] for path in home.datasets.glob("downloads/*")] == ["eyes.npz"]


def test_delete_makes_room_if_the_store_cannot_even_mark_the_sweep(lanes, home, monkeypatch):
    ordsweep.run(quick_sweep())
    delete_experiment = MlflowClient.delete_experiment

    def needing_room(client, experiment_id):
        if size_on_disk(home.artifacts):
            raise MlflowException("it failed") from OSError(errno.ENOSPC, "no room")
        delete_experiment(client, experiment_id)

    monkeypatch.setattr(MlflowClient, "delete_experiment", needing_room)
    ordsweep.delete("small")
    assert (ordsweep.sweeps(), list(home.artifacts.iterdir())) == ([], [])

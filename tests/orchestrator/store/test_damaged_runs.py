"""A run whose saved outputs are damaged or gone counts for nothing, and `run` does its work again."""

import errno
import os
import shutil
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest

import ordsweep
from analysis.stored import outputs
from analysis.stored.run_store import RunStore
from orchestrator.store.home import Home
from tests.orchestrator.store.sweeps import quick_sweep
from tests.support import record_without_ray, runs_of, write_npz


def flip_a_byte(path):
    """Damage the file as a failing disk would, which changes neither its size nor its time."""
    content, stat = bytearray(path.read_bytes()), path.stat()
    content[content.index(b"outputs.npy") + 60] ^= 0xFF
    path.write_bytes(content)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def results_of(summary):
    return summary.report.tables["estimates"]


def test_each_kind_of_damage_is_mended_and_changes_no_result(lanes, home):
    sweep = quick_sweep(keep_models="all")
    sweep["datasets"]["eyes"]["external"] = {"clinic": {"format": "npz", "path": str(write_npz("b.npz", seed=1))}}
    expected = results_of(ordsweep.run(sweep))
    for pattern, damage, finished, trained in [
        ("test_outputs.npz", lambda path: os.truncate(path, 100), 1, 1),
        ("validation_outputs.npz", flip_a_byte, 1, 1),
        ("external_*_outputs.npz", os.unlink, 2, 0),
    ]:
        run = runs_of(home)[0]
        damage(next((home.artifacts / "small" / run.info.run_id).rglob(pattern)))
        status = ordsweep.status("small")
        assert (status.finished, status.unscored, ordsweep.sweeps()[0].state) == (finished, 1 - trained, "unfinished")
        again = ordsweep.run(sweep)
        assert (again.trained, again.status.finished, again.status.unscored) == (trained, 2, 0)
        pd.testing.assert_frame_equal(results_of(again), expected)
    assert len(list(home.artifacts.rglob("weights.safetensors"))) == 4
    assert [each.count for each in ordsweep.clean() if "damaged" in each.what] == [2]
    assert (len(list(home.artifacts.rglob("weights.safetensors"))), ordsweep.run(sweep).trained) == (2, 0)


def test_a_damaged_tuning_run_is_trained_again_and_gives_the_same_choice(lanes, home):
    sweep = quick_sweep(splits={"count": 1}, tune={"training": {"lr": [1e-5, 0.01]}})
    chosen = ordsweep.run(sweep).report.tables["tuned"]
    run = home.client().search_runs([runs_of(home)[0].info.experiment_id], "tags.tuning_trial_id LIKE '%'")[0]
    shutil.rmtree(home.artifacts / "small" / run.info.run_id)
    pd.testing.assert_frame_equal(ordsweep.run(sweep).report.tables["tuned"], chosen)
    assert (len(lanes.tuned), len(lanes.trained)) == (3, 1)


def test_any_damaged_byte_is_noticed_or_harmless(home):
    record_without_ray(quick_sweep(splits={"count": 1}), home)
    (run,), (path,) = runs_of(home), home.artifacts.rglob("test_outputs.npz")
    whole, expected, noticed = path.read_bytes(), outputs.load_outputs(home.client(), run, path.name), 0
    for position in np.random.default_rng(0).integers(len(whole), size=300):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 0xFF]) + whole[position + 1 :])
        try:
            found = outputs.load_outputs(home.client(), run, path.name)
        except outputs.DamagedOutputs:
            noticed += 1
        else:
            for name in ("outputs", "labels", "ids"):
                np.testing.assert_array_equal(getattr(found, name), getattr(expected, name))
    assert noticed > 150


def test_a_sweep_whose_files_are_all_elsewhere_is_refused_and_left_as_it_is(lanes, home):
    ordsweep.run(quick_sweep())
    moved = (home.artifacts / "small").rename("elsewhere")
    with pytest.raises(ordsweep.InputError, match="none of the files of the sweep 'small'"):
        ordsweep.run(quick_sweep())
    moved.rename(home.artifacts / "small")
    assert ordsweep.run(quick_sweep()).trained == 0


def test_on_s3_a_missing_file_is_damage_and_an_outage_is_not(lanes, home, aws, monkeypatch):
    aws.client("s3").create_bucket(Bucket="bucket")
    monkeypatch.setenv("ORDSWEEP_STORAGE", "s3://bucket/study")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    ordsweep.run(quick_sweep())
    aws.refuses = lambda *_: True
    with pytest.raises(ordsweep.RunError, match="reduce your request rate"):
        outputs.load_outputs(Home().client(), runs_of(home)[0], outputs.TEST_FILE)
    aws.refuses = lambda *_: False
    key = next(key for key in aws.keys("bucket") if key.endswith(outputs.TEST_FILE))
    aws.client("s3").delete_object(Bucket="bucket", Key=key)
    assert ordsweep.run(quick_sweep()).trained == 1


def test_a_disk_that_fails_for_a_moment_costs_no_run(lanes, home, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.ESTALE, "Stale file handle")

    ordsweep.run(quick_sweep())
    with monkeypatch.context() as patch, pytest.raises(ordsweep.InputError, match="Stale file handle"):
        patch.setattr("numpy.load", fail)
        ordsweep.run(quick_sweep(splits={"count": 3}))
    assert ordsweep.run(quick_sweep()).trained == 0


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (type("Unavailable", (Exception,), {"__module__": "google.api_core.exceptions"})(), ordsweep.RunError),
        (type("HttpResponseError", (Exception,), {"__module__": "azure.core.exceptions"})(), ordsweep.RunError),
        (ImportError("no client for this cloud"), ImportError),
        (ValueError("unknown"), ValueError),
        (FileNotFoundError(errno.ENOENT, "the temporary folder has gone"), ordsweep.InputError),
    ],
)
def test_a_download_that_fails_is_no_damage(home, monkeypatch, error, raised):
    repository = Mock(**{"download_artifacts.side_effect": error, "list_artifacts.side_effect": error})
    monkeypatch.setattr(RunStore, "_artifacts", lambda *_: repository)
    with pytest.raises(raised) as caught:
        outputs.load_outputs(home.client(), Mock(**{"info.artifact_uri": "gs://bucket/run"}), outputs.TEST_FILE)
    assert not isinstance(caught.value, outputs.DamagedOutputs)


def test_another_sweeps_file_that_cannot_be_downloaded_is_trained_again(lanes, home, aws, monkeypatch):
    aws.client("s3").create_bucket(Bucket="bucket")
    monkeypatch.setenv("ORDSWEEP_STORAGE", "s3://bucket/study")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr("analysis.stored.run_store.PAUSES_BEFORE_DOWNLOADS", (0, 0))
    monkeypatch.setattr("analysis.outages.MAX_RETRY_SECONDS", 0)
    ordsweep.run(sweep := quick_sweep(splits={"count": 1}))
    aws.refuses = lambda _, path: "/artifacts/small@" in path and path.endswith("curves.csv")
    assert ordsweep.run(sweep | {"name": "other"}).trained == 1

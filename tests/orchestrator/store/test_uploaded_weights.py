"""A worker puts its weights in the storage, and the driver makes them an artifact without carrying them."""

import errno
from pathlib import Path

import pytest
from mlflow.artifacts import download_artifacts

import ordsweep
from orchestrator.store.home import Home
from orchestrator.store.storage import LocalStorage, S3Storage, new_weights_key
from tests.support import record_without_ray, runs_of, small_sweep
from trainables.training.network import read_trial

SWEEP = small_sweep(methods=["nominal"], splits={"count": 2}, keep_models="all")


def assert_each_run_has_its_own_weights(home):
    runs = runs_of(home)
    assert len(runs) == 2
    for run in runs:
        weights = download_artifacts(f"{run.info.artifact_uri}/weights.safetensors", dst_path=run.info.run_id)
        assert read_trial(Path(weights).read_bytes()).id == run.data.tags["trial_id"]
    assert home.storage.states("checkpoints/") == {}


@pytest.mark.parametrize("is_on_s3", [False, True])
def test_weights_are_neither_sent_to_the_driver_nor_read_by_it(lanes, request, monkeypatch, is_on_s3):
    if is_on_s3:
        request.getfixturevalue("aws").client("s3").create_bucket(Bucket="bucket")
        monkeypatch.setenv("ORDSWEEP_STORAGE", "s3://bucket/my study")
    storage, read = S3Storage if is_on_s3 else LocalStorage, []
    get = storage.get
    monkeypatch.setattr(storage, "get", lambda self, key, file: read.append(key) or get(self, key, file))
    ordsweep.run(SWEEP)
    assert [result.outcome.weights for result in lanes.trained] == [None, None]
    assert read and not {result.weights_key for result in lanes.trained} & set(read)
    assert_each_run_has_its_own_weights(Home())


@pytest.mark.parametrize(
    ("broken", "code"),
    [("pathlib.Path.hardlink_to", errno.EXDEV), ("orchestrator.store.storage.LocalStorage.put", errno.ENOSPC)],
)
def test_the_driver_carries_weights_that_cannot_be_linked_or_uploaded(lanes, home, monkeypatch, broken, code):
    def refuse(*_):
        raise OSError(code, "refused")

    monkeypatch.setattr(broken, refuse)
    ordsweep.run(SWEEP)
    assert_each_run_has_its_own_weights(home)


def test_weights_that_were_deleted_on_their_way_fail_only_their_trial(lanes, home):
    def delete_the_first(result):
        if len(lanes.trained) == 1:
            home.storage.delete(result.weights_key)
        return result

    lanes.change = delete_the_first
    status = ordsweep.run(SWEEP).status
    assert (status.finished, status.failed) == (1, 1)
    assert "have been deleted from the storage" in str(status.failures)


def test_tidying_up_spares_the_weights_of_a_trial_that_a_quick_lane_has_just_finished(home):
    plan, recorder = record_without_ray(SWEEP, home, only=slice(1))
    left_over, on_their_way = (new_weights_key("small", planned.id) for planned in plan.trials)
    for key in (left_over, on_their_way):
        home.storage.put_chunks(key, [b"weights"])
    recorder.tidy_up()
    assert home.storage.keys("checkpoints/small/") == [on_their_way]

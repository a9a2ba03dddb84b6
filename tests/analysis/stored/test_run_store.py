"""A write whose answer is lost takes effect once, and MLflow's public interfaces are enough to open a store."""

import errno
import itertools
import math
from pathlib import Path

import pytest
from mlflow import MlflowClient
from mlflow.entities import ViewType
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.s3_artifact_repo import S3ArtifactRepository

import ordsweep
from analysis.outages import Refused, waiting_out_outages
from analysis.stored.run_store import local_path
from orchestrator.store import database
from orchestrator.store.home import Home
from tests.support import small_sweep

WRITES = (
    "create_experiment create_run create_registered_model create_model_version create_logged_model log_batch "
    "delete_tag delete_run delete_experiment restore_experiment"
)


@pytest.mark.parametrize("arrives", [True, False])
def test_each_write_takes_effect_once_if_its_first_attempt_seems_to_fail(home, monkeypatch, arrives):
    def failing_first(write, attempts):
        def attempt(*arguments, **options):
            if next(attempts) % 2:
                return write(*arguments, **options)
            if arrives:
                write(*arguments, **options)
            attempts.failed = True
            raise MlflowException("connection reset")

        return attempt

    class Attempts(itertools.count):
        failed = False

    store, counts = home.client(), {name: Attempts() for name in WRITES.split()}
    for name, attempts in counts.items():
        monkeypatch.setattr(MlflowClient, name, failing_first(getattr(MlflowClient, name), attempts))
    monkeypatch.setattr("time.sleep", lambda _: None)
    with waiting_out_outages(print):
        experiment = store.create_experiment("a", Path("files").absolute().as_uri())
        run = store.create_run(experiment, {"trial": "1"}).info.run_id
        store.log_values(run, {"qwk": 0.5, "auc": math.nan}, {"error": "no"})
        store.delete_tag(run, "error")
        store.create_registered_model("model")
        version = store.create_model_version("model", Path("files/model").absolute().as_uri(), run)
        logged = store.create_logged_model(experiment, "grader", run)
        store.delete_run(run)
        store.delete_experiment(experiment)
        store.restore_experiment(experiment)
    assert all(attempts.failed for attempts in counts.values())
    (only,) = store.search_runs([experiment], "", ViewType.ALL)
    assert (only.info.run_id, "error" in only.data.tags) == (run, False)
    assert [len(store.get_metric_history(run, key)) for key in ("qwk", "auc")] == [1, 1]
    assert [int(each.version) for each in (version, *store.search_model_versions())] == [1, 1]
    assert [each.model_id for each in store.search_logged_models([experiment])] == [logged.model_id]


def test_only_a_repeated_attempt_may_find_its_work_done(home):
    with pytest.raises(Refused):
        home.client().create_experiment("Default")


def test_a_way_to_create_that_was_not_made_safe_is_not_offered(home):
    assert hasattr(MlflowClient, "create_prompt") and not hasattr(home.client(), "create_prompt")


def test_a_search_returns_every_page(home, monkeypatch):
    monkeypatch.setattr("analysis.stored.run_store.PAGE_SIZE", 2)
    for name in "abcd":
        home.client().create_experiment(name)
    assert sorted(each.name for each in home.client().search_experiments()) == ["Default", *"abcd"]
    assert len(home.client().search_experiments(max_results=3)) == 3


@pytest.mark.parametrize("is_on_s3", [False, True])
def test_a_missing_artifact_is_no_outage(home, request, is_on_s3):
    store, address = home.client(), "s3://bucket/my study" if is_on_s3 else Path("100%25 é?#").absolute().as_uri()
    if is_on_s3:
        request.getfixturevalue("aws").client("s3").create_bucket(Bucket="bucket")
    with store.writing(address, "in") as folder:
        (folder / "here").write_text("text")
    assert local_path(address) == (None if is_on_s3 else Path("100%25 é?#").absolute())
    with waiting_out_outages(pytest.fail):
        with store.reading(address, "in/here") as file:
            assert file.read_text() == "text"
        with pytest.raises(FileNotFoundError):
            store.download(address, "in/gone", ".")


def test_erasing_spares_what_others_have_deleted(home):
    store = home.client()
    ours, theirs = (store.create_experiment(name) for name in ("ours", "theirs"))
    runs = [store.create_run(experiment).info.run_id for experiment in (ours, theirs)]
    for experiment in (ours, theirs):
        store.delete_experiment(experiment)
    assert store.erase("run", runs[0]) and store.erase("experiment", ours)
    assert [run.info.run_id for run in store.search_runs([ours, theirs], "", ViewType.ALL)] == runs[1:]
    assert store.get_experiment_by_name("ours") is None


@pytest.mark.parametrize(
    ("uri", "is_served"),
    [
        ("arn:aws:sagemaker:eu-west-1:123456789012:mlflow-tracking-server/lab", True),
        ("azureml://workspace.invalid/mlflow", True),
        ("https://mlflow.invalid", True),
        ("postgresql+psycopg://me@database.invalid/runs", False),
        ("sqlite:///other.db", False),
        ("file:///runs", False),
        ("runs", False),
    ],
)
def test_whatever_is_neither_a_file_nor_a_database_is_a_server_and_keeps_the_artifacts(uri, is_served):
    assert Home(tracking_uri=uri).is_served == is_served
    assert not is_served or Home(tracking_uri=uri).artifact_location("small") is None


@pytest.mark.parametrize("uri", ["databricks", "databricks://profile", "databricks-uc"])
def test_databricks_is_refused_before_any_connection(uri, monkeypatch):
    monkeypatch.setattr(MlflowClient, "__init__", lambda *_, **__: pytest.fail("it connects"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    with pytest.raises(ordsweep.InputError, match="Databricks"):
        ordsweep.plan(small_sweep())


@pytest.mark.parametrize(
    ("is_own", "revision", "message"),
    [
        (True, "of_the_future", "later MLflow"),
        (False, "of_the_future", "later MLflow"),
        (False, "97727af70f4d", "older"),
    ],
)
def test_a_store_of_another_mlflow_is_refused_untouched(home, is_own, revision, message):
    with database.transaction(home.database) as connection:
        connection.execute("UPDATE alembic_version SET version_num = ?", (revision,))
        connection.execute("DROP TABLE latest_metrics")  # For want of a table, MLflow itself would start to migrate.
    before = home.database.read_bytes()
    with pytest.raises(ordsweep.InputError, match=message):
        Home(home.folder if is_own else "other", home.tracking_uri).client()
    assert home.database.read_bytes() == before


def test_another_programs_database_is_not_replaced():
    Path("home").mkdir()
    with database.transaction(Path("home/mlflow.db")) as connection:
        connection.execute("CREATE TABLE mine (a)")
    with pytest.raises(ordsweep.InputError, match="not an MLflow store"):
        Home("home").client(create=True)


@pytest.mark.parametrize("name", ["", "file"])
def test_what_can_be_listed_but_not_downloaded_is_refused_promptly(home, aws, monkeypatch, name):
    def no_room(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    aws.client("s3").create_bucket(Bucket="bucket")
    aws.client("s3").put_object(Bucket="bucket", Key="a/file", Body=b"text")
    monkeypatch.setattr("analysis.stored.run_store.PAUSES_BEFORE_DOWNLOADS", (0, 0, 0))
    monkeypatch.setattr(S3ArtifactRepository, "_download_file", no_room)
    with waiting_out_outages(pytest.fail), pytest.raises(Refused, match="No space left"):
        home.client().download("s3://bucket/a", name, ".")


def test_a_full_disk_while_opening_the_store_is_no_bad_input(monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(database, "create_or_migrate", no_room)
    with pytest.raises(ordsweep.RunError, match="a disk is full"):
        Home("home").client(create=True)

"""Errors are told apart by their types and codes, and only a thread that asks for it waits out an outage."""

import errno
import io
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from boto3.exceptions import S3UploadFailedError
from botocore.exceptions import ClientError, EndpointConnectionError, NoCredentialsError
from mlflow.exceptions import MlflowException, RestException

from analysis import outages
from analysis.errors import RunError
from analysis.outages import DiskFull, Missing, Refused, StoreError, as_store_error, call_store, waiting_out_outages
from orchestrator.store.storage import S3Storage


@pytest.fixture
def pauses(monkeypatch):
    """Replace the clock with one that only `sleep` moves."""

    class Clock:
        sleep = staticmethod((slept := []).append)
        monotonic = staticmethod(lambda slept=slept: 1 + sum(slept))

    monkeypatch.setattr(outages, "time", Clock)
    return Clock.slept


def failing(times, result="done"):
    errors = [MlflowException("no answer") for _ in range(times)]

    def action():
        if errors:
            raise errors.pop()
        return result

    return action


def from_aws(code):
    return ClientError({"Error": {"Code": code, "Message": "no"}}, "PutObject")


def wrapped(inner, outer, link="__cause__"):
    setattr(outer, link, inner)
    return outer


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (OSError(errno.EDQUOT, "no"), DiskFull),
        (wrapped(OSError(errno.ENOSPC, "no"), MlflowException("no")), DiskFull),
        (wrapped(from_aws("AccessDenied"), S3UploadFailedError("no"), "__context__"), Refused),
        (NoCredentialsError(), Refused),
        (from_aws("404"), Missing),
        (from_aws("SlowDown"), StoreError),
        (EndpointConnectionError(endpoint_url="http://127.0.0.1:1"), StoreError),
        (RestException({"error_code": "RESOURCE_DOES_NOT_EXIST"}), Missing),
        (RestException({"error_code": "PERMISSION_DENIED"}), Refused),
        (MlflowException("the run 'AccessDenied (403): disk is full, no such table' timed out"), StoreError),
        (wrapped(wrapped(from_aws("404"), Missing("handled")), MlflowException("no"), "__context__"), StoreError),
        (ValueError("No space left on device"), type(None)),
        (FileNotFoundError(errno.ENOENT, "no"), type(None)),
    ],
)
def test_the_code_decides_and_the_wording_does_not(error, kind):
    assert type(as_store_error(error)) is kind


@pytest.mark.parametrize(
    ("script", "kind"),
    [
        ("PRAGMA max_page_count = 2; INSERT INTO t VALUES (zeroblob(99999))", DiskFull),
        ("PRAGMA query_only = 1; INSERT INTO t VALUES (1)", Refused),
        ("SELECT * FROM gone", Refused),
        ("ATTACH 'a.db' AS same; BEGIN EXCLUSIVE", StoreError),
    ],
)
def test_errors_that_sqlite_really_raises(script, kind):
    with closing(sqlite3.connect("a.db", timeout=0)) as connection, pytest.raises(sqlite3.Error) as raised:
        connection.executescript(f"CREATE TABLE t (a); {script}")
    assert type(as_store_error(wrapped(raised.value, MlflowException("no")))) is kind


def test_a_reader_does_not_wait(pauses):
    with pytest.raises(RunError, match="no answer"):
        call_store(failing(1))
    assert pauses == []


def test_a_driver_waits_for_a_quarter_of_an_hour_and_says_so_once(pauses):
    with waiting_out_outages((told := []).append):
        assert call_store(failing(4)) == "done"
        assert (len(told), pauses) == (2, [0.5, 1, 2, 4])
        pauses.clear()
        with pytest.raises(RunError, match="Run the command again"):
            call_store(failing(1000))
    assert 900 <= sum(pauses) <= 910


def test_a_lease_that_is_lost_during_an_outage_stops_the_write(pauses):
    def check_lease():
        if pauses:
            raise RunError("taken over")

    with waiting_out_outages(print, check_lease), waiting_out_outages(print):
        with pytest.raises(RunError, match="taken over"):
            call_store(failing(1), writes=True)
        assert call_store(failing(0)) == "done"
        outages.best_effort(lambda: call_store(Path("written").touch, writes=True))
    assert not Path("written").exists()


def test_reads_in_threads_wait_in_the_callers_thread(pauses):
    actions = [failing(times, times) for times in (0, 3, 1, 0)]
    with waiting_out_outages(print):
        assert list(outages.read_in_threads(call_store, actions, 3)) == [0, 3, 1, 0]
    assert pauses == [0.5, 1]


def test_files_reach_s3_and_come_back_whole_although_requests_fail(aws, pauses, monkeypatch):
    aws.client("s3").create_bucket(Bucket="bucket")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    storage, content = S3Storage("s3://bucket/a", "us-east-1"), bytes(range(256)) * 99
    aws.requests.clear()
    aws.refuses = lambda method, _: [each for each, _ in aws.requests].count(method) % 3 == 1
    with waiting_out_outages(print):
        storage.put("b/file", io.BytesIO(content))
        storage.copy("b/file", "b/copy")
        storage.delete("b/file")
        assert storage.get("b/copy", copy := io.BytesIO()) and copy.getvalue() == content
        assert storage.get_range("b/copy", 3, 2) == content[3:5]
        assert (storage.keys("b/"), storage.exists("b/file")) == (["b/copy"], False)
    assert len(pauses) >= 5


def test_a_worker_needs_no_mlflow():
    code = "import sys, orchestrator.store.storage; print('mlflow' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"

"""Both storages give the same answers, and an outage passes neither for a missing file nor for a private bucket."""

import io
from pathlib import Path

import pytest
from botocore.stub import Stubber

from analysis.outages import StoreError
from orchestrator.store.home import Home
from orchestrator.store.packed_datasets import PULLED_FOLDER, find_samples
from orchestrator.store.storage import LocalStorage, S3Storage, dataset_key
from trainables.data.dataset import DESCRIPTION_FILE


@pytest.fixture
def bucket(aws, monkeypatch):
    aws.client("s3").create_bucket(Bucket="bucket")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    return S3Storage("s3://bucket/study", "us-east-1")


def test_both_storages_list_and_read_alike(bucket):
    for storage in (bucket, LocalStorage(Path("files"))):
        for key, content in {"a/empty": b"", "a/b/deep": b"text", "ab/other": b"x"}.items():
            storage.put(key, io.BytesIO(content))
        assert storage.sizes("a/") == {"a/empty": 0, "a/b/deep": 4}
        assert set(storage.keys("a/")) == set(storage.states("a/")) == {"a/empty", "a/b/deep"}
        assert [storage.read(key) for key in ("a/empty", "a/b/deep", "a/gone")] == [b"", b"text", None]
        assert [storage.get_range(key, 1, 2) for key in ("a/b/deep", "a/gone")] == [b"ex", b""]


def test_a_file_that_is_deleted_between_two_requests_is_missing_and_one_in_an_outage_is_not(bucket, aws):
    bucket.put("file", io.BytesIO(b"text"))
    aws.refuses = lambda *_: True
    with pytest.raises(StoreError):
        bucket.read("file")
    aws.refuses = lambda *_: False
    bucket.client.meta.events.register("before-call.s3.GetObject", lambda **_: bucket.delete("file"))
    assert bucket.read("file") is None


@pytest.mark.parametrize("question", ["get_bucket_acl", "get_bucket_policy_status"])
@pytest.mark.parametrize(("code", "status"), [("SlowDown", 503), ("InternalError", 500), ("TooManyRequests", 429)])
def test_a_bucket_that_does_not_answer_does_not_pass_as_private(bucket, question, code, status):
    with Stubber(bucket.client) as stubber, pytest.raises(StoreError, match=code):
        if question != "get_bucket_acl":
            stubber.add_response("get_bucket_acl", {"Grants": []})
        stubber.add_client_error(question, code, http_status_code=status)
        bucket.require_private()


def test_a_store_that_cannot_say_whether_it_is_public_is_accepted(bucket):
    with Stubber(bucket.client) as stubber:
        stubber.add_client_error("get_bucket_acl", "AccessDenied", http_status_code=403)
        stubber.add_client_error("get_bucket_policy_status", "NotImplemented", http_status_code=501)
        bucket.require_private()
        stubber.assert_no_pending_responses()


def test_a_pulled_home_finds_its_samples_without_s3(bucket, aws, monkeypatch):
    home = Home("home", bucket=bucket)
    LocalStorage(home.folder / PULLED_FOLDER).put(dataset_key("f", DESCRIPTION_FILE), io.BytesIO(b'{"samples": 7}'))
    monkeypatch.setattr("trainables.data.samples.Samples.from_json", lambda samples: samples)
    aws.requests.clear()
    assert (find_samples(home, "f"), aws.requests) == (7, [])

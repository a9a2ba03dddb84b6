"""A stand-in for AWS, which moto serves on 127.0.0.1."""

import json
import os
import threading
import urllib.request
from contextlib import contextmanager
from functools import cache
from importlib import metadata
from pathlib import Path

from botocore.loaders import create_loader
from mlflow.store.artifact.s3_artifact_repo import _cached_get_s3_client
from werkzeug.serving import WSGIRequestHandler, make_server

MACHINE_IMAGES = [
    {
        "ami_id": image,
        "name": f"Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04) {date}",
        "creation_date": f"{date}T00:00:00.000Z",
        "owner_id": "898082745236",
        "owner_alias": "amazon",
        "architecture": "x86_64",
        "public": True,
        "state": "available",
    }
    for image, date in [("ami-0000000b", "2026-11-01"), ("ami-0000000a", "2025-01-01")]
]
# Each session of boto3 would parse AWS's large descriptions again, and each `cluster init` every library's metadata.
READ_ONCE = {
    "botocore.session.create_loader": cache(create_loader),
    "importlib.metadata.requires": cache(metadata.requires),
    "importlib.metadata.version": cache(metadata.version),
}


class _QuietHandler(WSGIRequestHandler):
    def log(self, *_):
        pass


class Aws:
    """Passes requests to moto and records them. Set `refuses` to a function that picks the ones to fail with a 503."""

    def __init__(self):
        from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app

        self._moto = DomainDispatcherApplication(create_backend_app)
        self.refuses = lambda method, path: False
        self.requests = []
        self.signed = []  # the same requests, each with the access key that signed it

    def __call__(self, request, respond):
        method, path = request["REQUEST_METHOD"], request["PATH_INFO"]
        self.requests.append((method, path))
        key = request.get("HTTP_AUTHORIZATION", "").partition("Credential=")[2].partition("/")[0]
        self.signed.append((key, method, path))
        if not self.refuses(method, path):
            return self._moto(request, respond)
        respond("503 Slow Down", [("Content-Type", "application/xml"), ("Connection", "close")])
        return [b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"]

    def client(self, service, region="us-east-1"):
        import boto3

        return boto3.Session(region_name=region).client(service)

    def keys(self, bucket, prefix=""):
        pages = self.client("s3").get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        return [item["Key"] for page in pages for item in page.get("Contents", [])]


def _get_ebs_default_kms_key_id(response):
    """moto can change the default key for disks, but lacks the request that reads it."""
    from moto.core.responses import ActionResult

    return ActionResult({"KmsKeyId": response.ec2_backend.default_kms_key_id or "alias/aws/ebs"})


@contextmanager
def running_aws(monkeypatch, folder):
    """Start the stand-in, and point boto3 at it with dummy credentials, so that no test can reach the real AWS."""
    Path(folder, "images.json").write_text(json.dumps(MACHINE_IMAGES))
    monkeypatch.setenv("MOTO_AMIS_PATH", str(Path(folder, "images.json")))
    for name in [name for name in os.environ if name.startswith("AWS_") and "METADATA" not in name]:
        monkeypatch.delenv(name)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "testing")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, os.devnull)
    for name, cached in READ_ONCE.items():
        monkeypatch.setattr(name, cached)
    server = make_server("127.0.0.1", 0, aws := Aws(), threaded=True, request_handler=_QuietHandler)
    missing_request = "moto.ec2.responses.elastic_block_store.ElasticBlockStore.get_ebs_default_kms_key_id"
    monkeypatch.setattr(missing_request, _get_ebs_default_kms_key_id, raising=False)
    monkeypatch.setenv("AWS_ENDPOINT_URL", address := f"http://127.0.0.1:{server.port}")
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
    try:
        yield aws
    finally:
        aws.refuses = lambda *_: False
        _cached_get_s3_client.cache_clear()  # MLflow's cached client holds this server's address.
        urllib.request.urlopen(f"{address}/moto-api/reset", b"").close()
        server.shutdown()

"""The commands that a laptop runs must work without what only Linux has. No test runs on macOS itself."""

import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import yaml

from orchestrator.store.home import Home
from orchestrator.targets.aws.cluster import AwsCluster
from orchestrator.targets.aws.cluster_file import ClusterFile
from tests.support import graded_well, record_without_ray, write_image

LINUX_ONLY = [
    *("sched_getaffinity", "sched_setaffinity", "posix_fadvise", "posix_fallocate", "fdatasync", "pipe2", "splice"),
    *("memfd_create", "pidfd_open", "eventfd", "copy_file_range", "getrandom", "O_TMPFILE", "O_DIRECT", "O_PATH"),
]


@pytest.fixture
def like_macos(monkeypatch):
    """Hide Linux's functions and its /proc and /sys, and show ordsweep's own code another platform.

    Libraries still see Linux, because on macOS they would load system libraries that this machine lacks.
    """

    def without_proc(method):
        def call(path, *arguments, **keywords):
            if path.parts[:2] in (("/", "proc"), ("/", "sys")):
                raise FileNotFoundError(path)
            return method(path, *arguments, **keywords)

        return call

    for name in LINUX_ONLY:
        monkeypatch.delattr(os, name, raising=False)
    monkeypatch.delattr(psutil.Process, "cpu_affinity", raising=False)
    for name in ("open", "readlink", "stat"):
        monkeypatch.setattr(Path, name, without_proc(getattr(Path, name)))
    on_macos = SimpleNamespace(**vars(sys) | {"platform": "darwin"})
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("orchestrator", "trainables", "analysis") and hasattr(module, "sys"):
            monkeypatch.setattr(module, "sys", on_macos)


def test_init_submit_report_and_predict(aws, cli, home, empty_store, monkeypatch, request):
    sweep = graded_well(splits={"count": 1})
    record_without_ray(sweep, home)
    assert cli("register", "small", "--alias", "champion")[0] == 0
    request.getfixturevalue("like_macos")

    assert cli("report", "small")[0] == 0
    assert cli("predict", "models:/small-eyes@champion", write_image("a.png"))[0] == 0
    assert cli("cluster", "init", "--ssh-from", "203.0.113.7", "--bucket", "b" * 63)[0] == 0

    # These stand in for the tunnel and for Ray Jobs on the head node.
    cluster = ClusterFile.read("cluster.yaml")
    head = Home(shutil.copytree(empty_store, "head"), bucket=cluster.storage)
    jobs = SimpleNamespace(list_jobs=list, submit_job=lambda **_: "job")
    monkeypatch.setattr(AwsCluster, "_connection", SimpleNamespace(home=head))
    monkeypatch.setattr(AwsCluster, "_job_client", jobs)
    monkeypatch.setattr(AwsCluster, "_wait_for_job", lambda *_: None)
    Path("sweep.yaml").write_text(yaml.safe_dump(sweep))
    assert cli("submit", "sweep.yaml")[0] == 0
    assert len(aws.keys("b" * 63, f"{cluster.name}/jobs/")) == 1

    for resources in ({"workers": 9}, {"cpus": 6}):  # The shipped file allows eight GPUs, each with four CPUs.
        Path("large.yaml").write_text(yaml.safe_dump(sweep | {"resources": resources}))
        status, _, error = cli("submit", "large.yaml")
        assert (status, f"`resources.{next(iter(resources))}`" in error) == (2, True)
    assert len(aws.keys("b" * 63, f"{cluster.name}/jobs/")) == 1

    cluster.path.write_text(cluster.with_values(store="postgresql://host/runs").text)
    Path("sweep.yaml").write_text(yaml.safe_dump(sweep | {"name": "s" * 80}))
    status, _, error = cli("submit", "sweep.yaml")
    assert (status, "Shorten the sweep's name" in error) == (2, True)

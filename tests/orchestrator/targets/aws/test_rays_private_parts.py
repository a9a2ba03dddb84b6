"""Another version of Ray may lack or change its private parts. That must cost no command."""

import json
import shutil
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from orchestrator.store.home import Home
from orchestrator.targets.aws import fall_back, ray_internals
from orchestrator.targets.aws.autoscaler import describe_autoscaler
from orchestrator.targets.aws.cluster import AwsCluster
from orchestrator.targets.aws.cluster_file import ClusterFile
from tests.support import CHECKOUT, small_sweep

PRIVATE_PARTS = {
    "ray.autoscaler._private.util": ["prepare_config", "validate_config"],
    "ray.autoscaler.v2.sdk": ["get_cluster_status"],
    "ray._private.utils": ["read_ray_address"],
    "ray._raylet": ["GcsClient"],
}


@pytest.fixture(params=["gone", pytest.param("with another signature", marks=pytest.mark.long)])
def another_ray(request, monkeypatch):
    def changed(*, new_argument):
        pass

    for module, names in PRIVATE_PARTS.items():
        stand_in = None if request.param == "gone" else SimpleNamespace(**dict.fromkeys(names, changed))
        monkeypatch.setitem(sys.modules, module, stand_in)


def test_this_ray_accepts_the_shipped_cluster_file_and_refuses_a_misspelt_key():
    config = yaml.safe_load((CHECKOUT / "cluster.yaml").read_text())
    assert (ray_internals.describe_change(), ray_internals.describe_refusal(config)) == (None, None)
    assert "max_wrokers" in ray_internals.describe_refusal(config | {"max_wrokers": 1})


def test_init_check_submit_and_status_work_with_another_ray(aws, cli, empty_store, monkeypatch, another_ray):
    monkeypatch.setattr("orchestrator.targets.aws.checks._missing_programs", lambda _: [])
    assert cli("cluster", "init", "--ssh-from", "203.0.113.7")[0] == 0
    status, _, said = cli("cluster", "check")
    assert (status, "with this version of Ray" in said) == (0, True)

    # These stand in for the tunnel and for Ray Jobs on the head node.
    head, jobs = Home(shutil.copytree(empty_store, "head"), bucket=ClusterFile.read("cluster.yaml").storage), []

    def submit_job(submission_id, metadata, **_):
        running = SimpleNamespace(is_terminal=lambda: False, value="RUNNING")
        jobs.append(SimpleNamespace(submission_id=submission_id, metadata=metadata, status=running, start_time=1))

    client = SimpleNamespace(list_jobs=lambda: jobs, submit_job=submit_job, get_job_logs=lambda _: "log")
    monkeypatch.setattr(AwsCluster, "_connection", SimpleNamespace(home=head))
    monkeypatch.setattr(AwsCluster, "_job_client", client)
    monkeypatch.setattr(AwsCluster, "_wait_for_job", lambda *_: None)
    Path("sweep.yaml").write_text(yaml.safe_dump(small_sweep()))
    assert (cli("submit", "sweep.yaml")[0], len(jobs)) == (0, 1)
    assert "Now: Starting" in cli("status", "small", "--cluster", "cluster.yaml")[1]

    Path("cluster.yaml").write_text(Path("cluster.yaml").read_text().replace("auth_mode: token", "auth_mode: disabled"))
    assert "`auth_mode` is not `token`" in cli("cluster", "check")[2]


def test_the_head_node_loses_only_the_fall_back_and_the_description(another_ray, monkeypatch, capsys):
    def sleep(_):
        looks.append(None)
        if len(looks) == 3:
            raise KeyboardInterrupt

    content, looks = json.dumps(yaml.safe_load((CHECKOUT / "cluster.yaml").read_text())), []
    (file := Path("on_head.yaml")).write_text(content)
    with socket.create_server(("127.0.0.1", 0)) as gcs:
        address = f"127.0.0.1:{gcs.getsockname()[1]}"
        assert describe_autoscaler(address) is None
        fall_back.steer(file, address)
    monkeypatch.setattr(fall_back, "time", SimpleNamespace(sleep=sleep))
    with pytest.raises(KeyboardInterrupt):
        fall_back.keep_steering(file)
    assert (file.read_text(), capsys.readouterr().err.count("Warning")) == (content, 1)

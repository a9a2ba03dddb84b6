"""Run the shipped cluster.yaml with moto in place of AWS, local processes as nodes, pretend GPUs and no Docker."""

import contextlib
import json
import re
import shutil
import sqlite3
import subprocess
import time
import urllib.error
import urllib.request
from importlib import metadata
from pathlib import Path

import pandas as pd
import psutil
import pytest
import torch
import torchvision
import yaml

import ordsweep
from orchestrator.store.home import Home
from orchestrator.targets.aws.fall_back import REST_SECONDS
from tests.cluster_rig import Rig
from tests.faults import GatedSweep
from tests.lanes import lanes_in_this_process
from tests.support import ORDSWEEP, is_listening, small_sweep, wait_until, write_image, write_npz

pytestmark = [pytest.mark.slow, pytest.mark.isolated]


@pytest.fixture
def rig(aws, scratch, monkeypatch):
    return Rig(aws, scratch, monkeypatch)


def finished_in_s3(rig):
    rig.aws.client("s3").download_file("bucket", "ordsweep/store/mlflow.db", "copy.db")
    with contextlib.closing(sqlite3.connect("copy.db")) as store:
        return store.execute("SELECT count(*) FROM runs WHERE status = 'FINISHED' AND name != 'report'").fetchone()[0]


def test_up_submit_stop_lose_the_head_node_resume_down_and_pull(rig, aws, empty_store, monkeypatch):
    sweep = GatedSweep(empty_store, gpus=1)
    ssh_log = rig.ray("up")
    (head,) = rig.instances("head")
    assert rig.instances("worker") == []
    assert (head["InstanceType"], head["ImageId"], "InstanceLifecycle" in head) == (
        "m6i.2xlarge",
        "ami-0000000b",
        False,
    )
    assert head["IamInstanceProfile"]["Arn"].endswith("/ordsweep-ordsweep-us-east-1-head")
    (group,) = aws.client("ec2").describe_security_groups(GroupIds=[g["GroupId"] for g in head["SecurityGroups"]])[
        "SecurityGroups"
    ]
    assert {
        (rule.get("ToPort"), source.get("CidrIp") or source["GroupId"])
        for rule in group["IpPermissions"]
        for source in rule["IpRanges"] + rule["UserIdGroupPairs"]
    } == {(22, "203.0.113.0/24"), (None, group["GroupId"])}
    roles = {role["RoleName"] for role in aws.client("iam").list_roles()["Roles"] if role["Path"] == "/"}
    assert roles == {"ordsweep-ordsweep-us-east-1-head", "ordsweep-ordsweep-us-east-1-worker"}
    assert f"docker pull rayproject/ray:{metadata.version('ray')}-py3" in ssh_log
    assert "RAY_AUTH_MODE=token" in ssh_log
    assert "logs/monitor" in rig.ray("monitor").removeprefix(ssh_log)

    def start_worker():
        resources = json.dumps({"CPU": 1, "GPU": 1})
        rig.run_on_node(
            rig.config["worker_start_ray_commands"], RAY_HEAD_IP="192.0.2.2", RAY_OVERRIDE_RESOURCES=resources
        )

    rig.set_up_head()
    rig.start_head()
    listening = {connection.laddr for connection in psutil.net_connections() if connection.status == "LISTEN"}
    assert {address for address in listening if address.port in (5000, 8265)} == {
        ("127.0.0.1", 5000),
        ("127.0.0.1", 8265),
    }
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen("http://127.0.0.1:8265/api/jobs/")
    rig.start_sshd()

    rig.ordsweep("submit", "sweep.yaml")
    # The head node's own autoscaler launches this instance. It exists only in moto, so it never boots.
    worker = wait_until(lambda: rig.instances("worker"))[0]
    assert (worker["InstanceType"], worker["InstanceLifecycle"]) == ("g6.xlarge", "spot")
    assert worker["IamInstanceProfile"]["Arn"].endswith("-worker")
    assert worker["SecurityGroups"] == head["SecurityGroups"]
    start_worker()
    sweep.held_workers()
    assert "already running on the cluster" in rig.ordsweep("submit", "sweep.yaml", status=2).stderr
    with subprocess.Popen(
        [ORDSWEEP, "ui", "--cluster", "cluster.yaml", "--port", "5055"], stdout=subprocess.PIPE
    ) as ui:
        assert b"http://127.0.0.1:5055" in ui.stdout.readline()
        assert b"MLflow" in urllib.request.urlopen("http://127.0.0.1:5055").read()
        ui.kill()
    wait_until(lambda: not is_listening(5055), seconds=20)
    assert "Stopped" in rig.ordsweep("stop", "small").stdout
    status = json.loads(rig.ordsweep("status", "small", "--json").stdout)
    assert (status["finished"], status["running"]) == (1, 0)

    sweep.open_gate()
    sweep.close_gate()
    rig.ordsweep("submit", "sweep.yaml")
    sweep.held_workers()
    wait_until(lambda: finished_in_s3(rig) >= 2, seconds=60)
    rig.lose_the_cluster()
    sweep.open_gate()
    rig.set_up_head()
    rig.start_head()
    start_worker()
    assert json.loads(rig.ordsweep("status", "small", "--json").stdout)["finished"] >= 2
    rig.ordsweep("submit", "sweep.yaml")
    rig.wait_for_the_job()
    assert finished_in_s3(rig) == 6
    assert sum(method == "PUT" and path.endswith("images.uint8") for method, path in aws.requests) == 1
    assert aws.keys("bucket", "ordsweep/checkpoints/") == []
    assert "Report:" in rig.ordsweep("report", "small").stdout
    assert "small-eyes@champion" in rig.ordsweep("register", "small", "--alias", "champion").stdout

    rig.lose_the_cluster()
    rig.ray("down")
    assert rig.instances("head") == rig.instances("worker") == []
    rig.ordsweep("pull", "--into", "pulled")
    aws.refuses = lambda *_: True
    assert sweep.assert_as_if_undisturbed(Home("pulled")) >= 1
    grades = ordsweep.predict("models:/small-eyes@champion", write_image("a.png"), home="pulled")
    assert grades.error.isna().all()
    monkeypatch.setenv("ORDSWEEP_HOME", "pulled")
    rig.ordsweep("export", "models:/small-eyes@champion", "--out", "model")
    assert ordsweep.predict("model", "a.png").equals(grades)


def test_the_autoscaler_goes_from_zero_past_a_killed_node_back_to_zero(rig, aws, empty_store):
    sweep = GatedSweep(empty_store, splits=4, gpus=1, max_concurrent=None)
    rig.start_autoscaling_cluster()
    assert rig.local_workers() == []
    # Only the head node knows that its workers are smaller than the laptop's file says.
    too_large = yaml.safe_load(sweep.file.read_text()) | {"resources": {"cpus": 2}}
    Path("large.yaml").write_text(yaml.safe_dump(too_large))
    assert "largest node has 1" in rig.ordsweep("submit", "large.yaml", status=2).stderr

    rig.ordsweep("submit", "sweep.yaml")
    held = sweep.held_workers(2)[0]
    assert len(rig.local_workers()) == 2
    rig.kill_node_of(held)
    sweep.open_gate()
    rig.wait_for_the_job()
    wait_until(lambda: not rig.local_workers())

    assert sum(key.endswith("test_outputs.npz") for key in aws.keys("bucket", "ordsweep/artifacts/")) == 8
    assert sum(method == "GET" and path.endswith("images.uint8") for method, path in aws.requests) == 1
    assert sweep.assert_as_if_undisturbed(Home(ordsweep.pull("pulled"))) == 1

    # Jobs that Ray Tune has yet to release must make the autoscaler start workers too.
    tune = {"training": {"lr": [1e-7, 0.01]}, "metric": "log_loss"}
    tuned = small_sweep(name="tuned", splits={"count": 1}, tune=tune, resources={"gpus": 1})
    Path("tuned.yaml").write_text(yaml.safe_dump(tuned))
    rig.ordsweep("submit", "tuned.yaml")
    rig.wait_for_the_job("tuned")
    assert ordsweep.report("tuned").tables["tuned"].value.tolist() == [0.01, 0.01]


HELD_ONCE = """
import os, pathlib, time, psutil, ordsweep

def held(outputs, labels, weights):
    # This holds the first tuning run.
    if "RayTrainWorker" in str(psutil.Process().cmdline()) and not (mark := pathlib.Path({mark!r})).exists():
        mark.write_text(str(os.getpid()))
        time.sleep(3600)
    outputs.sum().item()  # This rules out a stack, whose rounding would differ from that of the retries.
    return weights @ -outputs.gather(1, labels[:, None])[:, 0]

METHODS = {{"held": ordsweep.Method(loss=held)}}
"""


def test_tuning_features_an_external_set_and_a_plugin_under_the_roles_policies(rig, aws, empty_store, monkeypatch):
    # Only the laptop has these weights in its cache, and the test's network has no model hub.
    name, mark = "shufflenet_v2_x2_0", Path("held").absolute()
    monkeypatch.setenv("TORCH_HOME", "torch")
    Path("torch/hub/checkpoints").mkdir(parents=True)
    cached = Path(torchvision.models.get_model_weights(name).DEFAULT.url).name
    torch.save(torchvision.models.get_model(name).state_dict(), f"torch/hub/checkpoints/{cached}")
    Path("held.py").write_text(HELD_ONCE.format(mark=str(mark)))
    external = {"clinic": {"format": "npz", "path": str(write_npz("b.npz", side=32, seed=1))}}
    sweep = small_sweep(
        datasets={"eyes": {"format": "npz", "path": str(write_npz("a.npz", (20, 20, 20), 32)), "external": external}},
        plugins=["held.py"],
        architectures=[{"name": name, "frozen": True}, "tiny"],
        methods=["held"],
        splits={"count": 2},
        training={"max_epochs": 3, "batch_size": 8},
        tune={"training": {"lr": [1e-4, 0.01]}, "metric": "log_loss"},
    )
    with lanes_in_this_process():
        expected = ordsweep.run(sweep, home=shutil.copytree(empty_store, "reference")).report.tables

    rig.start_autoscaling_cluster(enforce_policies=True)
    Path("sweep.yaml").write_text(yaml.safe_dump(sweep | {"resources": {"max_gpu_hours": 1e-4}}))
    rig.ordsweep("submit", "sweep.yaml")
    assert "has used its 0.0001 GPU-hours" in rig.wait_for_the_job(ending="FAILED")
    assert "has used its" in rig.ordsweep("submit", "sweep.yaml", status=1).stderr
    Path("sweep.yaml").write_text(yaml.safe_dump(sweep | {"resources": {"max_gpu_hours": 10}}))
    rig.ordsweep("submit", "sweep.yaml")
    rig.kill_node_of(int(wait_until(lambda: mark.exists() and mark.read_text(), seconds=900)))
    rig.wait_for_the_job()

    (log,) = rig.head.glob("ordsweep-runs/logs/small@*.log")
    assert "will be tried again: its worker died" in log.read_text()
    found = ordsweep.report("small").tables
    for table in ("estimates", "tuned"):
        pd.testing.assert_frame_equal(found[table], expected[table], check_exact=True)
    assert set(found["estimates"].part) == {"test", "clinic"}
    planned = ordsweep.plan("sweep.yaml", cluster="cluster.yaml")
    assert (planned.finished, planned.gpu_hours, planned.gpu_hours_used > 1e-4) == (4, (0, 0), True)
    on_weights = {(who, method) for who, method, path in aws.signed if ".weights-" in path and method != "HEAD"}
    assert on_weights == {(rig.keys["worker"], "PUT"), (rig.keys["head"], "DELETE")}
    assert aws.keys("bucket", "ordsweep/checkpoints/") == []
    with pytest.raises(Exception, match="AccessDenied"):
        rig.s3_as("worker").put_object(Bucket="bucket", Key="ordsweep/artifacts/a", Body=b"")


def test_refused_spot_capacity_ends_in_on_demand_workers_and_a_failing_set_up_ends_the_sweep(rig, monkeypatch):
    from moto.ec2.exceptions import EC2ClientError
    from moto.ec2.responses.instances import InstanceResponse

    rig.ray("up")
    rig.set_up_head()
    launch, launches = InstanceResponse.run_instances, []

    def launch_unless_spot(request):
        launches.append(
            (request._get_param("InstanceType"), is_spot := bool(request._get_param("InstanceMarketOptions")))
        )
        if is_spot:
            raise EC2ClientError("InsufficientInstanceCapacity", "There is no Spot capacity available.")
        return launch(request)

    monkeypatch.setattr(InstanceResponse, "run_instances", launch_unless_spot)
    ssh, failure = rig.recorders / "ssh", '*"pip install"*) echo "ERROR: No matching distribution found"; exit 1;;'
    ssh.write_text(ssh.read_text().replace('case "$*" in', f'case "$*" in\n{failure}'))
    rig.start_head()
    rig.start_sshd()

    Path("sweep.yaml").write_text(
        yaml.safe_dump(small_sweep(resources={"worker_wait_seconds": 150, "max_concurrent": 1}))
    )
    rig.ordsweep("submit", "sweep.yaml")
    wait_until(lambda: re.search(r"^Now: .*was refused \(.*Capacity", rig.ordsweep("status", "small").stdout, re.M))
    ending = rig.wait_for_the_job(ending="FAILED")
    assert "no worker has arrived" in ending and "No matching distribution found" in ending, ending
    spot = [("g6.xlarge", True), ("g5.xlarge", True), ("g4dn.xlarge", True)]
    assert list(dict.fromkeys(launches)) == [*spot, ("g6.xlarge", False)]

    wait_until(lambda: not rig.instances("worker"))
    # With demand left, Ray would ask for spot workers again once the head node has let them rest.
    launches.clear()
    time.sleep(REST_SECONDS - 150 + 30)
    assert launches == []

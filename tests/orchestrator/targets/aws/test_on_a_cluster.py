"""Run the shipped cluster.yaml with moto in place of AWS, local processes as nodes, pretend GPUs and no Docker."""

import contextlib
import json
import os
import signal
import sqlite3
import subprocess
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import pytest
import yaml

import ordsweep
from orchestrator.store.home import Home
from tests.cluster_rig import Rig
from tests.faults import GatedSweep
from tests.support import ORDSWEEP, is_listening, processes_marked, small_sweep, wait_until, write_image

pytestmark = [pytest.mark.slow, pytest.mark.isolated]


@pytest.fixture
def rig(aws, scratch, monkeypatch):
    return Rig(aws, scratch, monkeypatch)


def wait_for_the_job(rig, name="small"):
    def has_ended():
        output = rig.ordsweep("status", name, "--json").stderr
        return "is RUNNING" not in output and output

    assert "is SUCCEEDED" in (output := wait_until(has_ended, seconds=500)), output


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
    assert "docker pull rayproject/ray:2.61.0-py3" in ssh_log
    assert "RAY_AUTH_MODE=token" in ssh_log

    def start_worker():
        resources = json.dumps({"CPU": 1, "GPU": 1})
        rig.run_on_node(
            rig.config["worker_start_ray_commands"], RAY_HEAD_IP="192.0.2.2", RAY_OVERRIDE_RESOURCES=resources
        )

    rig.set_up_head()
    rig.run_on_node(rig.config["head_start_ray_commands"])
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
    with subprocess.Popen([ORDSWEEP, "ui", "--port", "5055"], stdout=subprocess.PIPE) as ui:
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
    rig.run_on_node(rig.config["head_start_ray_commands"])
    start_worker()
    assert json.loads(rig.ordsweep("status", "small", "--json").stdout)["finished"] >= 2
    rig.ordsweep("submit", "sweep.yaml")
    wait_for_the_job(rig)
    assert finished_in_s3(rig) == 6
    assert sum(method == "PUT" and path.endswith("images.uint8") for method, path in aws.requests) == 1
    assert aws.keys("bucket", "ordsweep/checkpoints/") == []
    assert "Report:" in rig.ordsweep("report", "small").stdout
    assert "small-eyes@champion" in rig.ordsweep("register", "small").stdout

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


HEAD_ID = "f" * 51 + "00000"
LOCAL_NODES = {
    "type": "external",
    "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
    "head_node_id": HEAD_ID,
} | dict.fromkeys(
    ["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check", "launch_multiple"], True
)


def test_the_autoscaler_goes_from_zero_past_a_killed_node_back_to_zero(rig, aws, empty_store):
    sweep = GatedSweep(empty_store, splits=4, gpus=1, max_concurrent=None)
    rig.ray("up")
    rig.set_up_head()
    on_head = rig.head / "ray_bootstrap_config.yaml"
    config = yaml.safe_load(on_head.read_text())
    config |= {
        "docker": {},
        "file_mounts": {},
        "max_workers": 2,
        "idle_timeout_minutes": 0.5,
        "provider": config["provider"] | LOCAL_NODES,
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "gpu": {"resources": {"CPU": 1, "GPU": 1}, "node_config": {}, "min_workers": 0, "max_workers": 2},
        },
    }
    on_head.write_text(yaml.safe_dump(config))
    rig.run_on_node(
        rig.config["head_start_ray_commands"],
        RAY_FAKE_CLUSTER="1",
        RAY_enable_autoscaler_v2="1",
        AUTOSCALER_UPDATE_INTERVAL_S="1",
        RAY_CLOUD_INSTANCE_ID=HEAD_ID,
        RAY_OVERRIDE_NODE_ID_FOR_TESTING=HEAD_ID,
    )
    rig.start_sshd()

    def workers():
        nodes = [process for process in processes_marked(str(rig.head)) if process.name() == "raylet"]
        return [node for node in nodes if "--head" not in node.cmdline()]

    assert workers() == []
    too_large = yaml.safe_load(sweep.file.read_text()) | {"resources": {"cpus": 64}}
    Path("large.yaml").write_text(yaml.safe_dump(too_large))
    assert "largest node has 1" in rig.ordsweep("submit", "large.yaml", status=2).stderr

    rig.ordsweep("submit", "sweep.yaml")
    held = psutil.Process(sweep.held_workers(2)[0])
    assert len(workers()) == 2
    node = next(parent for parent in held.parents() if parent.name() == "raylet")
    for process in [node, *node.children(recursive=True)]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGKILL)
    sweep.open_gate()
    wait_for_the_job(rig)
    wait_until(lambda: not workers())

    assert sum(key.endswith("test_outputs.npz") for key in aws.keys("bucket", "ordsweep/artifacts/")) == 8
    assert sum(method == "GET" and path.endswith("images.uint8") for method, path in aws.requests) == 1
    assert sweep.assert_as_if_undisturbed(Home(ordsweep.pull("pulled"))) == 1

    # Ray Tune's actors must make the autoscaler start workers too, and each round of tuning joins the cluster anew.
    tune = {"training": {"lr": [1e-7, 0.01]}, "metric": "log_loss"}
    tuned = small_sweep(name="tuned", splits={"count": 1}, tune=tune, resources={"gpus": 1})
    Path("tuned.yaml").write_text(yaml.safe_dump(tuned))
    rig.ordsweep("submit", "tuned.yaml")
    wait_for_the_job(rig, "tuned")
    assert ordsweep.report("tuned").tables["tuned"].value.tolist() == [0.01, 0.01]

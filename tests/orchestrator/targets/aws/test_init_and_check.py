import json
import os
import re
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from mlflow.store.artifact.s3_artifact_repo import _get_s3_client

import ordsweep
from analysis.errors import InputError
from orchestrator.lanes.messages import Node
from orchestrator.store.home import Home
from orchestrator.store.ui import server_command
from orchestrator.targets.aws.cluster import AwsCluster
from orchestrator.targets.aws.cluster_file import (
    MAX_ARTIFACT_ADDRESS_LENGTH,
    ClusterFile,
    require_room_for_artifact_addresses,
)
from orchestrator.targets.aws.head_node import HeadNode
from orchestrator.targets.aws.machine_checks import largest_cluster, machine_problems, warn_of_own_disk_key
from tests.support import CHECKOUT, graded_well

FIRST_RELEASES_FILE = Path(__file__).with_name("cluster-0.1.0.yaml")
INIT = ("cluster", "init", "--ssh-from", "203.0.113.7/24")


@pytest.fixture(autouse=True)
def programs_of_ray_up(monkeypatch, tmp_path_factory):
    """`cluster check` looks for these, and runs neither."""
    folder = tmp_path_factory.mktemp("programs")
    for name in ("ssh", "rsync"):
        (folder / name).touch(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)


@pytest.fixture
def initialised(aws, cli):
    assert cli(*INIT)[0] == 0
    return Path("cluster.yaml")


def open_to(aws, file="cluster.yaml"):
    """Return the (port, address range) of each rule by which the security group admits outside addresses."""
    (group,) = aws.client("ec2").describe_security_groups(GroupIds=[ClusterFile.read(file).values.security_group])[
        "SecurityGroups"
    ]
    return [(rule.get("FromPort"), source["CidrIp"]) for rule in group["IpPermissions"] for source in rule["IpRanges"]]


def test_init_fills_in_the_shipped_file_and_can_be_run_twice(initialised, aws, cli):
    text, shipped = initialised.read_text(), (CHECKOUT / "cluster.yaml").read_text()
    assert [line.partition("#")[2] for line in text.splitlines()] == [
        line.partition("#")[2] for line in shipped.splitlines()
    ]
    assert yaml.safe_load(text)["available_node_types"]["spot"]["node_config"]["ImageId"] == "ami-0000000b"
    assert cli("cluster", "init")[::2] == (0, "")
    assert initialised.read_text() == text
    assert cli("cluster", "check")[0] == 0

    blocks = aws.client("s3").get_public_access_block(Bucket=ClusterFile.read(initialised).values.bucket)
    assert all(blocks["PublicAccessBlockConfiguration"].values())
    assert open_to(aws) == [(22, "203.0.113.0/24")]
    assert cli("cluster", "init", "--ssh-from", "198.51.100.9")[0] == 0
    assert open_to(aws) == [(22, "198.51.100.9/32")]


def test_the_head_nodes_autoscaler_can_read_what_it_needs_to_set_up_a_worker(initialised):
    from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig

    config = AutoscalingConfig(yaml.safe_load(initialised.read_text()), skip_content_hash=True)
    for kind in ("spot", "second_spot", "third_spot", "on_demand"):
        assert config.get_docker_config(kind)["image"].endswith("-cu130")
        assert "ordsweep-wheel" in config.get_worker_setup_commands(kind)[-1]
        assert "--ulimit memlock=-1" in config.get_docker_config(kind)["worker_run_options"]
    assert config.get_docker_config("cpu")["image"].endswith("-cpu")


def test_the_roles_reach_one_bucket_and_workers_can_write_only_checkpoints(aws, cli):
    assert cli(*INIT, "--bucket", "s3://my-bucket/", "--region", "eu-central-1")[0] == 0
    iam, allowed, name = aws.client("iam"), {}, ClusterFile.read("cluster.yaml").name
    for kind in ("head", "worker"):
        role = f"ordsweep-{name}-eu-central-1-{kind}"
        assert iam.list_attached_role_policies(RoleName=role)["AttachedPolicies"] == []
        allowed[kind] = iam.get_role_policy(RoleName=role, PolicyName="ordsweep")["PolicyDocument"]["Statement"]
        on_s3 = [statement["Resource"] for statement in allowed[kind] if "s3:" in json.dumps(statement["Action"])]
        assert {resource.partition("/")[0] for resource in on_s3} == {"arn:aws:s3:::my-bucket"}
    assert [statement["Resource"] for statement in allowed["worker"] if "s3:PutObject" in statement["Action"]] == [
        f"arn:aws:s3:::my-bucket/{name}/checkpoints/*"
    ]
    assert "ec2:" not in json.dumps(allowed["worker"])
    assert cli("cluster", "check")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "set `ssh_from` in cluster.yaml"),
        (["--ssh-from", "0.0.0.0/0"], "opens SSH to much of the internet"),
        (["--ssh-from", "my laptop"], "should be an IPv4 address"),
        (["--ssh-from", "203.0.113.7", "--bucket", 'a"; b'], "a bucket's name is"),
    ],
)
def test_init_refuses_before_it_asks_aws_anything(aws, cli, arguments, message):
    status, _, error = cli("cluster", "init", *arguments)
    assert (status, message in error, aws.requests) == (2, True, [])


def test_a_file_saved_on_windows_is_filled_in_like_a_clean_one(initialised, cli):
    shipped = (CHECKOUT / "cluster.yaml").read_text().replace('ssh_from: ""  ', "ssh_from: 203.0.113.7/24")
    Path("other.yaml").write_text(shipped.replace('bucket: ""', "bucket:"), encoding="utf-8-sig", newline="\r\n")
    assert cli(*INIT, "--cluster", "other.yaml")[0] == 0
    assert yaml.safe_load(Path("other.yaml").read_text()) == yaml.safe_load(initialised.read_text())


def test_colleagues_in_one_account_get_a_private_file_and_a_cluster_and_bucket_each(aws, cli, monkeypatch):
    for user, address in (("ada", "203.0.113.7"), ("ben", "198.51.100.9")):
        monkeypatch.setenv("LOGNAME", user)
        assert cli("cluster", "init", "--ssh-from", address, "--cluster", f"{user}.yaml")[0] == 0
    ada, ben = ClusterFile.read("ada.yaml"), ClusterFile.read("ben.yaml")
    assert (ada.name != ben.name, ada.values.bucket != ben.values.bucket) == (True, True)
    assert (open_to(aws, "ada.yaml"), ada.path.stat().st_mode & 0o777) == ([(22, "203.0.113.7/32")], 0o600)


def test_init_and_submit_refuse_what_is_unsafe_before_anything_is_uploaded(initialised, aws, cli):
    text, values = initialised.read_text(), ClusterFile.read(initialised).values

    def assert_refused(message, by_init=True):
        target = AwsCluster(ClusterFile.read(initialised), Home(), ExitStack())
        with pytest.raises(InputError, match=message) as refusal:
            target.submit(SimpleNamespace(sweep=SimpleNamespace(name="small")), None)
        assert "secret" not in str(refusal.value)
        for command in ("check", "init") if by_init else ("check",):
            status, _, error = cli("cluster", command)
            assert (status, message in error) == (2, True)

    for old, new, message in [
        ("auth_mode: token", "auth_mode: disabled", "`auth_mode` is not `token`"),
        ('store: ""', "store: postgresql://me:secret@host/runs", "`store` holds a password"),
    ]:
        initialised.write_text(text.replace(old, new))
        assert_refused(message)
    initialised.write_text(text)
    rule = {"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22, "CidrIp": "0.0.0.0/0"}
    aws.client("ec2").authorize_security_group_ingress(GroupId=values.security_group, **rule)
    assert_refused("also open to 0.0.0.0/0", by_init=False)
    aws.client("s3").delete_public_access_block(Bucket=values.bucket)
    assert_refused("does not block public access")
    assert aws.keys(values.bucket) == []
    assert (cli("cluster", "init", "--bucket", "a-new-name")[0], cli("cluster", "check")[0]) == (0, 0)


def test_a_public_bucket_is_refused_as_the_storage_of_a_local_sweep(aws, lanes, monkeypatch):
    aws.client("s3").create_bucket(Bucket="bucket", ACL="public-read")
    monkeypatch.setenv("ORDSWEEP_STORAGE", "s3://bucket/study")
    with pytest.raises(InputError, match="the bucket bucket is public"):
        ordsweep.run(graded_well())
    assert aws.keys("bucket") == []


def test_check_lists_every_mistake_in_the_file(initialised, cli):
    mistakes = {
        ("cache_stopped_nodes", "cache_stoped_nodes"): "Did you mean 'cache_stopped_nodes'?",
        ("InstanceMarketOptions", "InstanceMarketOption"): "Did you mean 'InstanceMarketOptions'?",
        ("VolumeSize", "VolumSize"): '"VolumSize"',
        ("g6.xlarge", "g6.xlarg"): "offers no instance type g6.xlarg",
        ("g5.xlarge", "p3dn.24xlarge"): "the V100 GPU of p3dn.24xlarge is too old",
        ("ami-0000000b", "ami-0000000c"): "has no image ami-0000000c",
        ("{CPU: 0}", "{}"): "the head node needs",
        ("auth_mode: token", "auth_mode: disabled"): "`auth_mode` is not `token`",
        ("host=127.0.0.1", "host=0.0.0.0"): "needs --dashboard-host=127.0.0.1",
        ("SecurityGroupIds: [*security_group]", ""): "or Ray opens SSH",
        (f"ray:{metadata.version('ray')}", "ray:2.9.0"): "your versions of Ray and Python need",
        (ClusterFile.read(initialised).values.bucket, "another"): "there is no bucket another",
        ("203.0.113.7/24", "198.51.100.0/24"): "also open to 203.0.113.0/24",
    }
    text = initialised.read_text()
    for old, new in mistakes:
        assert old in text
        text = text.replace(old, new)
    initialised.write_text(text)
    next(Path(".ordsweep-wheel").glob("*.whl")).write_bytes(b"an earlier one")
    status, _, error = cli("cluster", "check")
    expected = [*mistakes.values(), "is not this installation", "is not for this bucket"]
    assert (status, [message for message in expected if message not in error]) == (2, [])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("idle_timeout_minutes", "idle_timeout", "'idle_timeout' was unexpected"),
        ("max_workers: 10", "max_workers: 0", "allows no workers"),
        ("    ssh_from:", "    ssh_form:", "line 11, provider.ordsweep.ssh_form: unknown key"),
        ("\nprovider:", "\nmax_workers: 80\nprovider:", "already set on line 7"),
    ],
)
def test_check_names_what_cannot_be_read(aws, cli, old, new, message):
    Path("cluster.yaml").write_text((CHECKOUT / "cluster.yaml").read_text().replace(old, new))
    status, _, error = cli("cluster", "check")
    assert (status, message in error) == (2, True), error


def test_check_refuses_quotas_only_if_the_head_or_every_kind_of_worker_cannot_start(initialised, capsys, monkeypatch):
    head, spot, on_demand = "L-1216C47A", "L-3819A6DF", "L-DB2E81BA"
    quotas = {head: 5.0, spot: 0.0, on_demand: 0.0}  # A new account has these.
    monkeypatch.setattr(
        "moto.servicequotas.responses.ServiceQuotasResponse.get_service_quota",
        lambda response: json.dumps({"Quota": {"Value": quotas[json.loads(response.body)["QuotaCode"]]}}),
    )

    cluster = ClusterFile.read(initialised)
    problems = "\n".join(machine_problems(cluster))
    assert f"{head} of 5 vCPUs is too small for the head node" in problems
    assert "0 of 8 spot g6.xlarge workers. Ask for more" in problems
    quotas |= {head: 8.0, spot: 8.0}
    (problem,) = machine_problems(cluster)
    assert "0 of 2 on-demand m6i.2xlarge workers beside the head node" in problem
    assert list(machine_problems(cluster.with_values(cpu_workers=0))) == []
    quotas |= {head: 16.0}
    assert list(machine_problems(cluster)) == []
    warnings = capsys.readouterr().err
    assert ("2 of 8 spot g5.xlarge" in warnings, "0 of 8 on-demand g6.xlarge" in warnings) == (True, True)
    quotas |= {spot: 0.0, on_demand: 32.0}
    assert list(machine_problems(cluster)) == []
    quotas |= {on_demand: 0.0}  # Workers without a GPU are no substitute.
    assert "0 of 8 on-demand g6.xlarge" in "".join(machine_problems(cluster))
    capsys.readouterr()
    quotas |= {head: 24.0, spot: 32.0, on_demand: 32.0}
    assert (list(machine_problems(cluster)), capsys.readouterr().err) == ([], "")


def test_check_warns_of_settings_that_may_be_meant(initialised, aws, cli, capsys):
    warn_of_own_disk_key(ClusterFile.read(initialised))
    assert capsys.readouterr().err == ""
    aws.client("ec2").modify_ebs_default_kms_key_id(KmsKeyId=aws.client("kms").create_key()["KeyMetadata"]["Arn"])
    text = initialised.read_text().replace("&on_demand_workers 8", "&on_demand_workers 0")
    text = text.replace("g5.xlarge", "g5.2xlarge")
    initialised.write_text(text)
    status, _, error = cli("cluster", "check")
    warnings = ["with its own key", "`on_demand_workers` is 0", "Choose types of one size"]
    assert (status, [warning for warning in warnings if warning not in error]) == (0, [])
    initialised.write_text(text.replace("Encrypted: true", "Encrypted: true, KmsKeyId: alias/aws/ebs"))
    warn_of_own_disk_key(ClusterFile.read(initialised))
    assert capsys.readouterr().err == ""


def test_the_price_is_optional_and_must_be_a_positive_number():
    cluster = ClusterFile.read(CHECKOUT / "cluster.yaml")
    assert (cluster.values.price_per_hour, cluster.with_values(price_per_hour="0.8").values.price_per_hour) == (
        None,
        0.8,
    )
    for price in ("$5", "-1"):
        with pytest.raises(InputError, match=r"provider\.ordsweep\.price_per_hour"):
            cluster.with_values(price_per_hour=price)


def test_init_upgrades_the_first_releases_file(aws, cli):
    Path("cluster.yaml").write_text(FIRST_RELEASES_FILE.read_text())
    old = ClusterFile.read("cluster.yaml").with_values(head_image="rayproject/ray:2.9.0-py311-cpu", wheel_folder="old")
    assert (old.gpus_per_worker, old.values.price_per_hour) == (1, None)
    old.path.write_text(old.text)
    assert "run `ray down cluster.yaml` first" in cli(*INIT)[2]
    assert cli("cluster", "check")[0] == 0
    larger = ClusterFile.read("cluster.yaml").with_values(gpu_instance="g5.12xlarge")
    assert "`gpus_per_worker: 4`" in "".join(machine_problems(larger))
    with pytest.raises(InputError, match=r'`cpu_workers: ""` under `provider.ordsweep`'):
        larger.with_values(cpu_workers=1)


def test_init_looks_up_the_gpus_of_a_worker(initialised, cli):
    initialised.write_text(ClusterFile.read(initialised).with_values(gpu_instance="g5.12xlarge").text)
    assert cli("cluster", "init")[0] == 0
    cluster = ClusterFile.read(initialised)
    assert cluster.gpus_per_worker == 4
    assert largest_cluster(cluster) == [Node(0, 0)] + [Node(48, 4)] * 8 + [Node(8, 0)] * 2


def test_the_images_and_the_nodes_libraries_follow_whichever_ray_is_installed(initialised, cli, monkeypatch):
    installed = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "2.99.1" if name == "ray" else installed(name))
    status, _, error = cli("cluster", "check")
    assert (status, "is not this installation" in error, error.count("need rayproject/ray:2.99.1-py3")) == (2, True, 2)
    assert "run `ray down cluster.yaml` first" in cli("cluster", "init")[2]
    assert re.findall(r"rayproject/ray:([^-]*)", initialised.read_text()) == ["2.99.1"] * 2
    assert re.search(r"^ray\[.*\]==2\.99\.1$", Path(".ordsweep-wheel/requirements.txt").read_text(), re.MULTILINE)
    assert cli("cluster", "check")[0] == 0


def test_mlflow_on_the_head_node_signs_for_the_clusters_region(aws, monkeypatch):
    cluster = ClusterFile.read(CHECKOUT / "cluster.yaml").with_values(region="eu-central-1", bucket="bucket")
    Path("ray_bootstrap_config.yaml").write_text(cluster.text)
    monkeypatch.setenv("HOME", str(Path.cwd()))
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setattr("boto3.DEFAULT_SESSION", None)
    _, servers_environment = server_command(HeadNode().direct_home, 5000)
    assert _get_s3_client().meta.region_name == servers_environment["AWS_DEFAULT_REGION"] == "eu-central-1"


def test_a_sweeps_name_must_leave_room_for_its_runs_addresses_in_postgresql():
    from mlflow.store.tracking.dbmodels.models import SqlRun

    assert SqlRun.artifact_uri.type.length == MAX_ARTIFACT_ADDRESS_LENGTH
    cluster = ClusterFile.read(CHECKOUT / "cluster.yaml").with_values(bucket="b" * 63)
    require_room_for_artifact_addresses(cluster, "s" * 80)
    cluster = cluster.with_values(store="postgresql://host/runs")
    require_room_for_artifact_addresses(cluster, "s" * 57)
    with pytest.raises(InputError, match="Shorten the sweep's name to 57 characters"):
        require_room_for_artifact_addresses(cluster, "s" * 80)


def test_commands_say_that_the_cluster_is_not_up(initialised, cli):
    for command in (["submit", "demo"], ["status", "demo", "--cluster", initialised], ["ui", "--cluster", initialised]):
        status, _, error = cli(*command)
        assert (status, "is not up in us-east-1" in error) == (2, True)
    assert "nothing to pull" in cli("pull", "--into", "pulled")[2]

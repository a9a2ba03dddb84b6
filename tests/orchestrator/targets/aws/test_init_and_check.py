import json
from pathlib import Path

import pytest
import yaml

from tests.support import CHECKOUT

INIT = ("cluster", "init", "--ssh-from", "203.0.113.7/24")


@pytest.fixture
def initialised(aws, cli):
    assert cli(*INIT)[0] == 0
    return Path("cluster.yaml")


def open_to(aws):
    """Return the (port, address range) of each rule by which the security group admits outside addresses."""
    (group,) = aws.client("ec2").describe_security_groups(GroupNames=["ordsweep-ordsweep"])["SecurityGroups"]
    return [(rule.get("FromPort"), source["CidrIp"]) for rule in group["IpPermissions"] for source in rule["IpRanges"]]


def test_init_fills_in_the_shipped_file_and_can_be_run_twice(initialised, aws, cli):
    text, shipped = initialised.read_text(), (CHECKOUT / "cluster.yaml").read_text()
    assert [line.partition("#")[2] for line in text.splitlines()] == [
        line.partition("#")[2] for line in shipped.splitlines()
    ]
    assert yaml.safe_load(text)["available_node_types"]["spot"]["node_config"]["ImageId"] == "ami-0000000b"
    assert cli("cluster", "init")[0] == 0
    assert initialised.read_text() == text
    assert cli("cluster", "check")[0] == 0

    blocks = aws.client("s3").get_public_access_block(Bucket="ordsweep-123456789012-us-east-1")
    assert all(blocks["PublicAccessBlockConfiguration"].values())
    assert open_to(aws) == [(22, "203.0.113.0/24")]
    assert cli("cluster", "init", "--ssh-from", "198.51.100.9")[0] == 0
    assert open_to(aws) == [(22, "198.51.100.9/32")]


def test_the_head_nodes_autoscaler_can_read_what_it_needs_to_set_up_a_worker(initialised):
    from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig

    config = AutoscalingConfig(yaml.safe_load(initialised.read_text()), skip_content_hash=True)
    for kind in ("spot", "on_demand"):
        assert config.get_docker_config(kind)["image"].endswith("-cu130")
        assert "ordsweep-wheel" in config.get_worker_setup_commands(kind)[-1]


def test_the_roles_reach_one_bucket_and_workers_can_write_only_checkpoints(aws, cli):
    assert cli(*INIT, "--bucket", "s3://my-bucket/", "--region", "eu-central-1")[0] == 0
    iam, allowed = aws.client("iam"), {}
    for kind in ("head", "worker"):
        role = f"ordsweep-ordsweep-eu-central-1-{kind}"
        assert iam.list_attached_role_policies(RoleName=role)["AttachedPolicies"] == []
        allowed[kind] = iam.get_role_policy(RoleName=role, PolicyName="ordsweep")["PolicyDocument"]["Statement"]
        on_s3 = [statement["Resource"] for statement in allowed[kind] if "s3:" in json.dumps(statement["Action"])]
        assert {resource.partition("/")[0] for resource in on_s3} == {"arn:aws:s3:::my-bucket"}
    assert [statement["Resource"] for statement in allowed["worker"] if "s3:PutObject" in statement["Action"]] == [
        "arn:aws:s3:::my-bucket/ordsweep/checkpoints/*"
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


def test_check_lists_every_mistake_in_the_file(initialised, cli):
    mistakes = {
        ("cache_stopped_nodes", "cache_stoped_nodes"): "Did you mean 'cache_stopped_nodes'?",
        ("InstanceMarketOptions", "InstanceMarketOption"): "Did you mean 'InstanceMarketOptions'?",
        ("VolumeSize", "VolumSize"): '"VolumSize"',
        ("g6.xlarge", "g6.xlarg"): "offers no instance type g6.xlarg",
        ("ami-0000000b", "ami-0000000c"): "has no image ami-0000000c",
        ("{CPU: 0}", "{}"): "the head node needs",
        ("auth_mode: token", "auth_mode: disabled"): "`auth_mode` is not `token`",
        ("host=127.0.0.1", "host=0.0.0.0"): "needs --dashboard-host=127.0.0.1",
        ("SecurityGroupIds: [*security_group]", ""): "or Ray opens SSH",
        ("&spot_workers 8", "&spot_workers 0"): "allows no workers",
        ("ray:2.61.0", "ray:2.9.0"): "your versions of Ray and Python need",
        ("ordsweep-123456789012-us-east-1", "another"): "there is no bucket another",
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
        ("    ssh_from:", "    ssh_form:", "line 11, provider.ordsweep.ssh_form: unknown key"),
        ("max_workers: 8\n", "max_workers: 8\nmax_workers: 80\n", "already set on line 7"),
    ],
)
def test_check_names_what_cannot_be_read(initialised, cli, old, new, message):
    initialised.write_text(initialised.read_text().replace(old, new))
    status, _, error = cli("cluster", "check")
    assert (status, message in error) == (2, True), error


def test_check_finds_a_new_accounts_quota_of_no_gpus(initialised, cli, monkeypatch):
    answer = {"Quota": {"Value": 0.0}}
    monkeypatch.setattr(
        "moto.servicequotas.responses.ServiceQuotasResponse.get_service_quota", lambda _: json.dumps(answer)
    )
    status, _, error = cli("cluster", "check")
    assert (status, "allows 0 of 8 spot g6.xlarge workers" in error) == (2, True)
    answer["Quota"]["Value"] = 8.0
    status, _, error = cli("cluster", "check")
    assert (status, "allows 2 of 8" in error) == (0, True)


def test_commands_say_that_the_cluster_is_not_up(initialised, cli):
    for command in (["submit", "demo"], ["status", "demo", "--cluster", initialised], ["ui", "--cluster", initialised]):
        status, _, error = cli(*command)
        assert (status, "is not up in us-east-1" in error) == (2, True)
    assert "nothing to pull" in cli("pull", "--into", "pulled")[2]

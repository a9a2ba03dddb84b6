"""`ordsweep cluster check` finds mistakes in the cluster file and the AWS account before any money is spent."""

import shutil
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import botocore.session
from botocore.exceptions import BotoCoreError, ClientError
from botocore.validate import ParamValidator

from analysis.errors import describe_unknown, raise_if_problems
from orchestrator.console import warn
from orchestrator.targets.aws import RUN_INIT, permissions, ray_internals, safety
from orchestrator.targets.aws.cluster_file import ClusterFile
from orchestrator.targets.aws.machine_checks import machine_problems, warn_of_own_disk_key
from orchestrator.targets.aws.provisioning import ignoring_aws_errors, is_default_image
from orchestrator.targets.aws.wheel import node_images, shipped_files

FILLED_BY_INIT = ["ssh_from", "bucket", "machine_image", "head_role", "worker_role", "security_group", "wheel_folder"]
# Ray's schema accepts any key under `provider`, so typos there are found by comparing with this list.
PROVIDER_KEYS = [
    *("type", "region", "availability_zone", "cache_stopped_nodes", "use_internal_ips", "key_pair"),
    *("aws_credentials", "cloudwatch", "ordsweep"),
]


def check(cluster: ClusterFile) -> None:
    """Raise one InputError that lists every problem found. Nothing is changed, here or on AWS."""
    raise_if_problems(list(safety.schema_problems(cluster)), cluster.path.name)
    problems = [*_typos(cluster), *safety.unsafe_settings(cluster), *_missing_programs(cluster)]
    _warn_of_costs_and_waits(cluster)
    if unset := [key for key in FILLED_BY_INIT if not getattr(cluster.values, key)]:
        problems.append(f"these values are not set: {', '.join(unset)}. {RUN_INIT}")
    else:
        for find_problems in (
            _stale_files,
            _bucket_problems,
            _role_problems,
            _security_group_problems,
            machine_problems,
        ):
            try:
                problems += find_problems(cluster)
            except (BotoCoreError, ClientError) as error:
                problems.append(f"a request to AWS failed: {error}")
        warn_of_own_disk_key(cluster)
    raise_if_problems(list(dict.fromkeys(problems)), cluster.path.name)


def _typos(cluster: ClusterFile) -> Iterator[str]:
    """Yield the unknown keys and invalid values that Ray's own validation lets pass."""
    for key in cluster.config["provider"]:
        if key not in PROVIDER_KEYS:
            yield f"provider: {describe_unknown('key', str(key), PROVIDER_KEYS)}"
    request = botocore.session.get_session().get_service_model("ec2").operation_model("RunInstances").input_shape
    for name, node_type in cluster.config["available_node_types"].items():
        # Ray passes `node_config` to EC2's RunInstances, apart from SubnetIds, which is a key of Ray's own.
        node_config = {key: value for key, value in node_type["node_config"].items() if key != "SubnetIds"}
        for key in node_config.keys() - request.members.keys():
            yield f"node type {name}: {describe_unknown('key', str(key), request.members).partition(' Known:')[0]}"
            del node_config[key]
        report = ParamValidator().validate(node_config | {"MinCount": 1, "MaxCount": 1}, request).generate_report()
        yield from (f"node type {name}: {line}" for line in report.splitlines())


def _warn_of_costs_and_waits(cluster: ClusterFile) -> None:
    for name, node_type in cluster.config["available_node_types"].items():
        if node_type.get("min_workers"):
            warn(f"node type {name} sets `min_workers`, and those workers are billed even while they are idle")
    if not cluster.values.on_demand_workers:
        warn("`on_demand_workers` is 0, so no worker will start while AWS has no spot capacity")
    if change := ray_internals.describe_change():
        warn(
            f"with this version of Ray, a sweep may wait for a refused kind of worker and not try another, and may not "
            f"say why it waits ({change})"
        )


def _missing_programs(cluster: ClusterFile) -> Iterator[str]:
    yield from (f"`ray up` needs the program {name}" for name in ("ssh", "rsync") if not shutil.which(name))
    if cluster.values.store and not find_spec("psycopg"):
        yield f"a PostgreSQL store needs ordsweep's extra `postgres` on this machine too. Install it. {RUN_INIT}"


def _stale_files(cluster: ClusterFile) -> Iterator[str]:
    """Yield a problem if the wheel or a Docker image does not match this installation of ordsweep."""
    folder = Path(cluster.values.wheel_folder)
    if any(
        not (folder / name).exists() or (folder / name).read_bytes() != content
        for name, content in shipped_files().items()
    ):
        yield f"the wheel in {folder} is missing, or is not this installation of ordsweep. {RUN_INIT}"
    for key, image in node_images().items():
        if is_default_image(configured := getattr(cluster.values, key)) and configured != image:
            yield f"`{key}` is {configured}, but your versions of Ray and Python need {image}. {RUN_INIT}"


def _bucket_problems(cluster: ClusterFile) -> Iterator[str]:
    name, region = cluster.values.bucket, None
    with ignoring_aws_errors("NoSuchBucket"):
        region = cluster.aws("s3").get_bucket_location(Bucket=name)["LocationConstraint"] or "us-east-1"
    if region is None:
        yield f"there is no bucket {name}. {RUN_INIT}"
        return
    yield from safety.public_bucket(cluster)
    if region != cluster.region:
        warn(f"the bucket {name} is in {region}, so every transfer to or from {cluster.region} is billed")


def _role_problems(cluster: ClusterFile) -> Iterator[str]:
    iam = cluster.aws("iam")
    for role, policy in permissions.policies_by_role(cluster, cluster.aws("sts").get_caller_identity()["Arn"]).items():
        actual_policy = None
        with ignoring_aws_errors("NoSuchEntity"):
            if iam.get_instance_profile(InstanceProfileName=role)["InstanceProfile"]["Roles"]:
                actual_policy = iam.get_role_policy(RoleName=role, PolicyName=permissions.POLICY_NAME)["PolicyDocument"]
        if actual_policy != policy:
            yield f"the role {role} is missing, or is not for this bucket and cluster. {RUN_INIT}"


def _security_group_problems(cluster: ClusterFile) -> Iterator[str]:
    if (rules := permissions.actual_rules(cluster)) is None:
        yield f"{cluster.region} has no security group {cluster.values.security_group}. {RUN_INIT}"
        return
    yield from safety.open_security_group(cluster)
    for rule in permissions.required_rules(cluster) - rules:
        yield f"the security group is closed to {rule[-1]}. {RUN_INIT}"

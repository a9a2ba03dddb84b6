"""`ordsweep cluster check` finds mistakes in the cluster file and the AWS account before any money is spent."""

import re
import shutil
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import botocore.session
import jsonschema
from botocore.exceptions import BotoCoreError, ClientError
from botocore.validate import ParamValidator

from analysis.errors import describe_unknown, raise_if_problems
from orchestrator.console import warn
from orchestrator.lanes.ray_internals import validate_cluster_config
from orchestrator.targets.aws import permissions
from orchestrator.targets.aws.cluster_file import ClusterFile
from orchestrator.targets.aws.machine_checks import machine_problems, warn_of_own_disk_key
from orchestrator.targets.aws.provisioning import RUN_INIT, ignoring_aws_errors, is_default_image
from orchestrator.targets.aws.wheel import node_images, shipped_files

FILLED_BY_INIT = ["ssh_from", "bucket", "machine_image", "head_role", "worker_role", "security_group", "wheel_folder"]
# Ray's schema accepts any key under `provider`, so typos there are found by comparing with this list.
PROVIDER_KEYS = [
    *("type", "region", "availability_zone", "cache_stopped_nodes", "use_internal_ips", "key_pair"),
    *("aws_credentials", "cloudwatch", "ordsweep"),
]


def check(cluster: ClusterFile) -> None:
    """Raise one InputError that lists every problem found. Nothing is changed, here or on AWS."""
    raise_if_problems(list(_schema_problems(cluster)), cluster.path.name)
    problems = [*_typos(cluster), *_unsafe_settings(cluster), *_missing_programs(cluster)]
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


def _schema_problems(cluster: ClusterFile) -> Iterator[str]:
    """Yield the problems with the file's structure, which have to be fixed before anything else can be checked."""
    needed = ("available_node_types", "head_node_type", "max_workers")
    if missing := [key for key in needed if key not in cluster.config]:
        yield f"these keys are missing: {', '.join(missing)}"
        return
    try:
        validate_cluster_config(cluster.config)
        if cluster.config.get("docker") and "image" not in cluster.config["docker"]:
            yield "`docker` needs `image`: without it, the autoscaler starts workers and fails to set them up"
    except jsonschema.ValidationError as error:
        yield f"Ray refuses {'.'.join(map(str, error.absolute_path)) or 'the file'}: {error.message}"
    except (ValueError, AssertionError, KeyError, TypeError, AttributeError, NotImplementedError) as error:
        yield f"Ray refuses the file: {error}"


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


def _unsafe_settings(cluster: ClusterFile) -> Iterator[str]:
    config, values = cluster.config, cluster.values
    if config.get("auth_mode") != "token":
        yield "`auth_mode` is not `token`, so whoever reaches the head node can run code on it"
    if "--dashboard-host=127.0.0.1" not in " ".join(config.get("head_start_ray_commands", [])):
        yield "the head node's `ray start` needs --dashboard-host=127.0.0.1"
    workers = 0
    for name, node_type in cluster.config["available_node_types"].items():
        is_head_node, node_config = name == config["head_node_type"], node_type["node_config"]
        if is_head_node and node_type.get("resources", {}).get("CPU") != 0:
            yield "the head node needs `resources: {CPU: 0}`, or trials will take its memory"
        if is_head_node and "InstanceMarketOptions" in node_config:
            yield "the head node must not be a spot instance, because the sweep's driver runs on it"
        if values.security_group not in node_config.get("SecurityGroupIds", []):
            yield f"node type {name} needs `SecurityGroupIds: [*security_group]`, or Ray opens SSH to every address"
        if node_config.get("IamInstanceProfile") != {"Name": values.head_role if is_head_node else values.worker_role}:
            yield (
                f"node type {name} needs `IamInstanceProfile: {{Name: *{'head' if is_head_node else 'worker'}_role}}`"
            )
        if node_type.get("min_workers"):
            warn(f"node type {name} sets `min_workers`, and those workers are billed even while they are idle")
        workers += 0 if is_head_node else node_type.get("max_workers", config["max_workers"])
    if not min(workers, config["max_workers"]):
        yield "the file allows no workers, and the head node trains nothing. Raise the limits on workers."
    elif not values.on_demand_workers:
        warn("`on_demand_workers` is 0, so no worker will start while AWS has no spot capacity")
    if re.match(r"[^/]*//[^/@:]*:[^@]+@|.*[?&]password=", values.store):
        warn(
            "`store` holds a password. Ray's commands leave a copy of it in the temporary folder, where this machine's "
            "other users can read it. On a shared machine, set TMPDIR to a private folder for `ray up` and `ray down`."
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
    elif region != cluster.region:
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
    group_id = cluster.values.security_group
    response = cluster.aws("ec2").describe_security_groups(Filters=[{"Name": "group-id", "Values": [group_id]}])
    if not response["SecurityGroups"]:
        yield f"{cluster.region} has no security group {group_id}. {RUN_INIT}"
        return
    rules, required = permissions.rules_of(response["SecurityGroups"][0]), permissions.required_rules(cluster)
    yield from (f"the security group is also open to {rule[-1]}. {RUN_INIT}" for rule in rules - required)
    yield from (f"the security group is closed to {rule[-1]}. {RUN_INIT}" for rule in required - rules)

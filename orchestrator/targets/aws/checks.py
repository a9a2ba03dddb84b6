"""`ordsweep cluster check`: find what is wrong before money is spent. It changes nothing."""

import shutil
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import botocore.session
import jsonschema
from botocore.exceptions import BotoCoreError, ClientError
from botocore.validate import ParamValidator

from analysis.errors import describe_unknown, raise_if_problems
from orchestrator.console import warn
from orchestrator.lanes.ray_internals import validate_cluster_config
from orchestrator.targets.aws import permissions
from orchestrator.targets.aws.cluster_file import ClusterFile
from orchestrator.targets.aws.provisioning import ignoring_aws_errors, is_rays_image
from orchestrator.targets.aws.wheel import node_images, shipped_files

RUN_INIT = "Run `ordsweep cluster init`."
FILLED_BY_INIT = ["ssh_from", "bucket", "machine_image", "head_role", "worker_role", "security_group", "wheel_folder"]
# Ray's schema lets anything pass under `provider`.
PROVIDER_KEYS = [
    *("type", "region", "availability_zone", "cache_stopped_nodes", "use_internal_ips", "key_pair"),
    *("aws_credentials", "cloudwatch", "ordsweep"),
]
# AWS's limits on running vCPUs, by the first letter of a GPU instance type and by whether it is a spot instance.
QUOTA_CODES = {
    ("g", True): "L-3819A6DF",
    ("g", False): "L-DB2E81BA",
    ("p", True): "L-7212CCBC",
    ("p", False): "L-417A185B",
}


def check(cluster: ClusterFile) -> None:
    """Raises one error that lists every problem."""
    raise_if_problems(list(_schema_problems(cluster)), cluster.path.name)
    problems = [*_typos(cluster), *_unsafe_settings(cluster), *_missing_programs(cluster)]
    if empty := [key for key in FILLED_BY_INIT if not getattr(cluster.values, key)]:
        problems.append(f"these are not set: {', '.join(empty)}. {RUN_INIT}")
    else:
        for find in (_stale_files, _bucket_problems, _role_problems, _group_problems, _machine_problems):
            try:
                problems += find(cluster)
            except (BotoCoreError, ClientError) as error:
                problems.append(f"cannot ask AWS: {error}")
    raise_if_problems(list(dict.fromkeys(problems)), cluster.path.name)


def _node_types(cluster: ClusterFile) -> dict[str, dict[str, Any]]:
    return cluster.config["available_node_types"]


def _schema_problems(cluster: ClusterFile) -> Iterator[str]:
    needed = ("available_node_types", "head_node_type", "max_workers")
    if missing := [key for key in needed if key not in cluster.config]:
        yield f"it needs {', '.join(missing)}"
        return
    try:
        validate_cluster_config(cluster.config)
        if cluster.config.get("docker") and "image" not in cluster.config["docker"]:
            yield "`docker` needs `image`: without it, the autoscaler starts workers and fails to set them up"
    except jsonschema.ValidationError as error:
        yield f"Ray refuses {'.'.join(map(str, error.absolute_path)) or 'it'}: {error.message}"
    except (ValueError, AssertionError, KeyError, TypeError, AttributeError, NotImplementedError) as error:
        yield f"Ray refuses it: {error}"


def _typos(cluster: ClusterFile) -> Iterator[str]:
    for key in cluster.config["provider"]:
        if key not in PROVIDER_KEYS:
            yield f"provider: {describe_unknown('key', str(key), PROVIDER_KEYS)}"
    request = botocore.session.get_session().get_service_model("ec2").operation_model("RunInstances").input_shape
    for name, kind in _node_types(cluster).items():
        launch = {key: value for key, value in kind["node_config"].items() if key != "SubnetIds"}  # Ray's own key
        for key in launch.keys() - request.members.keys():
            yield f"node type {name}: {describe_unknown('key', str(key), request.members).partition(' Known:')[0]}"
            del launch[key]
        report = ParamValidator().validate(launch | {"MinCount": 1, "MaxCount": 1}, request).generate_report()
        yield from (f"node type {name}: {line}" for line in report.splitlines())


def _unsafe_settings(cluster: ClusterFile) -> Iterator[str]:
    config, values = cluster.config, cluster.values
    if config.get("auth_mode") != "token":
        yield "`auth_mode` is not `token`, so whoever reaches the head can run code on it"
    if "--dashboard-host=127.0.0.1" not in " ".join(config.get("head_start_ray_commands", [])):
        yield "the head's `ray start` needs --dashboard-host=127.0.0.1"
    workers = 0
    for name, kind in _node_types(cluster).items():
        is_head, launch = name == config["head_node_type"], kind["node_config"]
        if is_head and kind.get("resources", {}).get("CPU") != 0:
            yield "the head needs `resources: {CPU: 0}`, or trials will take its memory"
        if is_head and "InstanceMarketOptions" in launch:
            yield "the head must not be a spot instance: the sweep's driver runs on it"
        if values.security_group not in launch.get("SecurityGroupIds", []):
            yield f"node type {name} needs `SecurityGroupIds: [*security_group]`, or Ray opens SSH to every address"
        if launch.get("IamInstanceProfile") != {"Name": values.head_role if is_head else values.worker_role}:
            yield f"node type {name} needs `IamInstanceProfile: {{Name: *{'head' if is_head else 'worker'}_role}}`"
        if kind.get("min_workers"):
            warn(f"node type {name} has `min_workers`, which are billed while idle")
        workers += 0 if is_head else kind.get("max_workers", config["max_workers"])
    if not min(workers, config["max_workers"]):
        yield "it allows no workers, and the head takes no trials"
    elif workers > config["max_workers"]:
        warn(f"the node types allow {workers} workers, and `max_workers` only {config['max_workers']}")


def _missing_programs(cluster: ClusterFile) -> Iterator[str]:
    yield from (f"`ray up` needs the program {name}" for name in ("ssh", "rsync") if not shutil.which(name))
    if cluster.values.store and not find_spec("psycopg"):
        yield f"a PostgreSQL store needs ordsweep's extra `postgres` here too. Install it. {RUN_INIT}"


def _stale_files(cluster: ClusterFile) -> Iterator[str]:
    folder = Path(cluster.values.wheel_folder)
    if any(
        not (folder / name).exists() or (folder / name).read_bytes() != new for name, new in shipped_files().items()
    ):
        yield f"the wheel in {folder} is missing, or is not this installation of ordsweep. {RUN_INIT}"
    for key, image in node_images().items():
        if is_rays_image(given := getattr(cluster.values, key)) and given != image:
            yield f"`{key}` is {given}, and this Ray and Python need {image}. {RUN_INIT}"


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
    for role, policy in permissions.policies(cluster, cluster.aws("sts").get_caller_identity()["Arn"]).items():
        found = None
        with ignoring_aws_errors("NoSuchEntity"):
            if iam.get_instance_profile(InstanceProfileName=role)["InstanceProfile"]["Roles"]:
                found = iam.get_role_policy(RoleName=role, PolicyName=permissions.POLICY_NAME)["PolicyDocument"]
        if found != policy:
            yield f"the role {role} is missing, or is not for this bucket and cluster. {RUN_INIT}"


def _group_problems(cluster: ClusterFile) -> Iterator[str]:
    group = cluster.values.security_group
    found = cluster.aws("ec2").describe_security_groups(Filters=[{"Name": "group-id", "Values": [group]}])
    if not found["SecurityGroups"]:
        yield f"{cluster.region} has no security group {group}. {RUN_INIT}"
        return
    rules, wanted = permissions.rules_of(found["SecurityGroups"][0]), permissions.wanted_rules(cluster)
    yield from (f"the security group is also open to {rule[-1]}. {RUN_INIT}" for rule in rules - wanted)
    yield from (f"the security group is closed to {rule[-1]}. {RUN_INIT}" for rule in wanted - rules)


def _machine_problems(cluster: ClusterFile) -> Iterator[str]:
    ec2 = cluster.aws("ec2")
    for name, kind in _node_types(cluster).items():
        launch, is_head = kind["node_config"], name == cluster.config["head_node_type"]
        count = 1 if is_head else min(kind.get("max_workers", 10**6), cluster.config["max_workers"])
        image, instance = str(launch.get("ImageId")), str(launch.get("InstanceType"))
        if not ec2.describe_images(Filters=[{"Name": "image-id", "Values": [image]}])["Images"]:
            yield f"{cluster.region} has no image {image}. Empty `machine_image`. {RUN_INIT}"
        offers = ec2.describe_instance_type_offerings(Filters=[{"Name": "instance-type", "Values": [instance]}])
        if not offers["InstanceTypeOfferings"]:
            yield f"{cluster.region} offers no instance type {instance}"
            continue
        (machine,) = ec2.describe_instance_types(InstanceTypes=[instance])["InstanceTypes"]
        if "x86_64" not in machine["ProcessorInfo"]["SupportedArchitectures"]:
            yield f"{instance} is not an x86-64 machine, which the images are for"
        if count and not is_head:
            if not any(gpu["Manufacturer"] == "NVIDIA" for gpu in machine.get("GpuInfo", {}).get("Gpus", [])):
                warn(f"{instance} has no NVIDIA GPU, so trials will run on its CPUs")
            is_spot = "InstanceMarketOptions" in launch
            yield from _quota_problems(cluster, instance, machine["VCpuInfo"]["DefaultVCpus"], count, is_spot)


def _quota_problems(cluster: ClusterFile, instance: str, vcpus: int, count: int, is_spot: bool) -> Iterator[str]:
    """A new account's limit for GPU instances is zero, and the autoscaler would wait on it for ever."""
    if (code := QUOTA_CODES.get((instance[0], is_spot))) is None:
        return
    what = f"{'spot' if is_spot else 'on-demand'} {instance}"
    try:
        quota = cluster.aws("service-quotas").get_service_quota(ServiceCode="ec2", QuotaCode=code)["Quota"]["Value"]
    except ClientError as error:
        warn(f"cannot read your quota for {what} ({error.response['Error']['Code']})")
        return
    limit = f"your quota {code} of {quota:g} vCPUs allows {int(quota // vcpus)} of {count} {what} workers"
    if quota < vcpus:
        yield f"{limit}. Ask for more in AWS's Service Quotas."
    elif quota < vcpus * count:
        warn(f"{limit}")

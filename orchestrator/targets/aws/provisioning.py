"""`ordsweep cluster init` creates what the cluster needs on AWS, and fills in its file. Every step can be repeated."""

import getpass
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from botocore.exceptions import ClientError

from analysis.errors import InputError, explain_os_error, raise_if_problems
from orchestrator.console import say, warn
from orchestrator.source_files import ROOT
from orchestrator.targets.aws import permissions, safety
from orchestrator.targets.aws.cluster_file import ClusterFile
from orchestrator.targets.aws.wheel import node_images, write_shipped_files
from trainables.data.files.atomic import atomic_write
from trainables.settings import content_hash

# This machine image has Docker, NVIDIA's container toolkit and a current driver.
MACHINE_IMAGE = "Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04)*"
WHEEL_FOLDER = ".ordsweep-wheel"
USER_PLACEHOLDER = "USER"  # `cluster init` replaces this at the end of `cluster_name`.


def initialise(path: Path, **overrides: str | None) -> ClusterFile:
    """Create the bucket, roles, security group and wheel. Write the filled-in cluster file at `path`, and return it.

    `overrides` holds the values from the command line. Those that are not None replace the values in the file.
    """
    path = path.expanduser().absolute()
    cluster = ClusterFile.read(path) if path.exists() else ClusterFile.parse(path, _read_template())
    if overrides.get("region") not in (None, cluster.region):
        # These ids are valid only in the old region.
        cluster = cluster.with_values(machine_image="", security_group="")
    cluster = cluster.with_values(**{key: value for key, value in overrides.items() if value is not None})
    _write_cluster_file(cluster)
    if not cluster.values.ssh_from:
        raise InputError(
            f"set `ssh_from` in {path.name} to the addresses that you connect from, or give --ssh-from. "
            "Then run this again."
        )

    safety.require_safe_file(cluster)

    caller = cluster.aws("sts").get_caller_identity()
    # Colleagues may share an account, or even a key. With one name, each would close the other's security group.
    user = content_hash([caller["Arn"], getpass.getuser()])[:6]
    if cluster.name.endswith(f"-{USER_PLACEHOLDER}"):
        cluster = cluster.with_values(cluster_name=cluster.name.removesuffix(USER_PLACEHOLDER) + user)
    cluster = cluster.with_values(
        bucket=cluster.values.bucket or f"ordsweep-{caller['Account']}-{cluster.region}-{user}"
    )
    _ensure_bucket(cluster)
    role_prefix = f"ordsweep-{cluster.name}-{cluster.region}"
    earlier_values = cluster.values
    if "gpus_per_worker" in cluster.config["provider"]["ordsweep"]:  # The line is optional.
        machine = describe_instance_type(cluster, cluster.values.gpu_instance)
        cluster = cluster.with_values(gpus_per_worker=count_gpus(machine) if machine else "")
    cluster = cluster.with_values(
        machine_image=cluster.values.machine_image or _newest_machine_image(cluster),
        head_role=f"{role_prefix}-head",
        worker_role=f"{role_prefix}-worker",
        security_group=_ensure_security_group(cluster),
        wheel_folder=str(path.with_name(WHEEL_FOLDER)),
        **{key: image for key, image in node_images().items() if is_default_image(getattr(cluster.values, key))},
    )
    _ensure_roles(cluster, caller["Arn"])
    _set_security_group_rules(cluster)
    write_shipped_files(Path(cluster.values.wheel_folder))
    _write_cluster_file(cluster)
    if earlier_values.wheel_folder and earlier_values.head_image != cluster.values.head_image:
        warn(
            f"the head node's Docker image is now {cluster.values.head_image}, but `ray up` does not change the image "
            f"of a running head node. If the cluster is up, run `ray down {path.name}` first."
        )
    return cluster


def describe_instance_type(cluster: ClusterFile, instance: str) -> dict[str, Any] | None:
    """Return EC2's description of an instance type, or None if the cluster's region does not offer it."""
    ec2 = cluster.aws("ec2")
    offers = ec2.describe_instance_type_offerings(Filters=[{"Name": "instance-type", "Values": [instance]}])
    if not offers["InstanceTypeOfferings"]:
        return None
    return ec2.describe_instance_types(InstanceTypes=[instance])["InstanceTypes"][0]


def nvidia_gpus(machine: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the entries for NVIDIA's GPUs in EC2's description of an instance type."""
    return [gpu for gpu in machine.get("GpuInfo", {}).get("Gpus", []) if gpu["Manufacturer"] == "NVIDIA"]


def count_gpus(machine: dict[str, Any]) -> int:
    return sum(gpu["Count"] for gpu in nvidia_gpus(machine))


def is_default_image(image: str) -> bool:
    """Return whether this Docker image is unset or one of Ray's. Any other is the user's own, and is left alone."""
    return not image or image.startswith("rayproject/ray:")


@contextmanager
def ignoring_aws_errors(*codes: str) -> Iterator[None]:
    """Suppress an error from AWS if it has one of these codes."""
    try:
        yield
    except ClientError as error:
        if error.response["Error"]["Code"] not in codes:
            raise


def _read_template() -> str:
    """Return the cluster.yaml that ordsweep ships. It is beside this file in a wheel, and at the root of a checkout."""
    in_wheel = Path(__file__).with_name("cluster.yaml")
    return (in_wheel if in_wheel.exists() else ROOT / "cluster.yaml").read_text(encoding="utf-8")


def _write_cluster_file(cluster: ClusterFile) -> None:
    target = cluster.path.resolve()
    with explain_os_error(f"cannot write {cluster.path}"), atomic_write(target) as draft:
        draft.touch(target.stat().st_mode if target.exists() else 0o600)
        draft.write_text(cluster.text, encoding="utf-8")


def _newest_machine_image(cluster: ClusterFile) -> str:
    filters = [{"Name": "name", "Values": [MACHINE_IMAGE]}, {"Name": "architecture", "Values": ["x86_64"]}]
    if not (images := cluster.aws("ec2").describe_images(Owners=["amazon"], Filters=filters)["Images"]):
        raise InputError(
            f"{cluster.region} has no image named {MACHINE_IMAGE!r}. Set `machine_image` in {cluster.path.name} to "
            "an Ubuntu image with Docker and an NVIDIA driver."
        )
    return max(images, key=lambda image: image["CreationDate"])["ImageId"]


def _ensure_security_group(cluster: ClusterFile) -> str:
    """Return the id of the cluster's security group, and create the group if it does not exist.

    This is not left to Ray, because a security group that Ray creates opens SSH to every address.
    """
    ec2, name = cluster.aws("ec2"), f"ordsweep-{cluster.name}"
    if existing := ec2.describe_security_groups(Filters=[{"Name": "group-name", "Values": [name]}])["SecurityGroups"]:
        return existing[0]["GroupId"]
    if not (networks := ec2.describe_vpcs(Filters=[{"Name": "is-default", "Values": ["true"]}])["Vpcs"]):
        raise InputError(
            f"{cluster.region} has no default VPC. Create an empty security group named {name} in a VPC with a "
            "public subnet, and run this again."
        )
    say(f"Creating the security group {name}")
    group = ec2.create_security_group(GroupName=name, Description="An ordsweep cluster", VpcId=networks[0]["VpcId"])
    ec2.get_waiter("security_group_exists").wait(GroupIds=[group["GroupId"]])
    return group["GroupId"]


def _set_security_group_rules(cluster: ClusterFile) -> None:
    """Add the required rules to the security group, and remove all of its other inbound rules."""
    ec2, group_id = cluster.aws("ec2"), cluster.values.security_group
    actual = permissions.actual_rules(cluster) or set()
    required = permissions.required_rules(cluster)
    for rule in required - actual:
        ec2.authorize_security_group_ingress(GroupId=group_id, IpPermissions=[permissions.as_permission(rule)])
    for rule in actual - required:
        say(f"Closing the security group to {rule[-1]}")
        ec2.revoke_security_group_ingress(GroupId=group_id, IpPermissions=[permissions.as_permission(rule)])


def _ensure_bucket(cluster: ClusterFile) -> None:
    """Create the bucket, closed to the public. One that already exists is left as it is, or refused."""
    s3, name = cluster.aws("s3"), cluster.values.bucket
    try:
        s3.head_bucket(Bucket=name)
    except ClientError as error:
        if error.response["Error"]["Code"] == "403":
            raise InputError(
                f"the bucket {name} belongs to somebody else, or you may not use it. Set `bucket` to another name."
            ) from None
        if error.response["Error"]["Code"] != "404":
            raise
    else:
        raise_if_problems(list(safety.public_bucket(cluster)))
        return
    say(f"Creating the bucket {name}")
    location = {"CreateBucketConfiguration": {"LocationConstraint": cluster.region}}
    # S3 refuses a request that names us-east-1, which is its default region.
    s3.create_bucket(Bucket=name, **({} if cluster.region == "us-east-1" else location))
    blocks = dict.fromkeys(safety.PUBLIC_ACCESS_BLOCKS, True)
    s3.put_public_access_block(Bucket=name, PublicAccessBlockConfiguration=blocks)
    # A node that is lost during an upload leaves pieces that no listing shows, but that are billed. This deletes them.
    rule = {"Status": "Enabled", "Filter": {"Prefix": ""}, "AbortIncompleteMultipartUpload": {"DaysAfterInitiation": 2}}
    s3.put_bucket_lifecycle_configuration(Bucket=name, LifecycleConfiguration={"Rules": [{"ID": "ordsweep", **rule}]})


def _ensure_roles(cluster: ClusterFile, callers_arn: str) -> None:
    """Create the nodes' roles and instance profiles where they are missing, and bring their policies up to date."""
    iam = cluster.aws("iam")
    for role, policy in permissions.policies_by_role(cluster, callers_arn).items():
        with ignoring_aws_errors("EntityAlreadyExists"):
            iam.create_role(RoleName=role, AssumeRolePolicyDocument=json.dumps(permissions.EC2_TRUST_POLICY))
            say(f"Created the role {role}")
        iam.put_role_policy(RoleName=role, PolicyName=permissions.POLICY_NAME, PolicyDocument=json.dumps(policy))
        with ignoring_aws_errors("EntityAlreadyExists"):
            iam.create_instance_profile(InstanceProfileName=role)
        if not iam.get_instance_profile(InstanceProfileName=role)["InstanceProfile"]["Roles"]:
            iam.add_role_to_instance_profile(InstanceProfileName=role, RoleName=role)
    # An account's first request for a spot instance needs this role, which the head node is not allowed to create.
    # AWS answers InvalidInput if the role already exists.
    with ignoring_aws_errors("InvalidInput", "EntityAlreadyExists"):
        iam.create_service_linked_role(AWSServiceName="spot.amazonaws.com")

"""`ordsweep cluster init`: make what the cluster needs on AWS, and fill in its file. Every step can be repeated."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from botocore.exceptions import ClientError

from analysis.errors import InputError
from orchestrator.console import say
from orchestrator.source_files import ROOT
from orchestrator.targets.aws import permissions
from orchestrator.targets.aws.cluster_file import ClusterFile
from orchestrator.targets.aws.wheel import node_images, write_shipped_files
from trainables.data.files.atomic import atomic_write

# It has Docker, NVIDIA's container toolkit and a current driver.
MACHINE_IMAGE = "Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04)*"
WHEEL_FOLDER = ".ordsweep-wheel"


def initialise(path: Path, **given: str | None) -> ClusterFile:
    """`given` holds the values from the command line, which win over the file's."""
    path = path.expanduser().absolute()
    cluster = ClusterFile.read(path) if path.exists() else ClusterFile.parse(path, _template())
    if given.get("region") not in (None, cluster.region):
        cluster = cluster.filled(machine_image="", security_group="")  # each belongs to one region
    cluster = cluster.filled(**{key: value for key, value in given.items() if value is not None})
    _write(cluster)
    if not cluster.values.ssh_from:
        raise InputError(
            f"set `ssh_from` in {path.name} to the addresses that you connect from, or give --ssh-from. "
            "Then run this again."
        )

    caller = cluster.aws("sts").get_caller_identity()
    roles = f"ordsweep-{cluster.name}-{cluster.region}"
    cluster = cluster.filled(
        bucket=cluster.values.bucket or f"ordsweep-{caller['Account']}-{cluster.region}",
        machine_image=cluster.values.machine_image or _newest_machine_image(cluster),
        head_role=f"{roles}-head",
        worker_role=f"{roles}-worker",
        security_group=_security_group(cluster),
        wheel_folder=str(path.with_name(WHEEL_FOLDER)),
        **{key: image for key, image in node_images().items() if is_rays_image(getattr(cluster.values, key))},
    )
    _make_bucket(cluster)
    _make_roles(cluster, caller["Arn"])
    _set_rules(cluster)
    write_shipped_files(Path(cluster.values.wheel_folder))
    _write(cluster)
    return cluster


def is_rays_image(image: str) -> bool:
    """As opposed to one of the user's own, which is left alone."""
    return not image or image.startswith("rayproject/ray:")


@contextmanager
def ignoring_aws_errors(*codes: str) -> Iterator[None]:
    """Pass over these answers of AWS."""
    try:
        yield
    except ClientError as error:
        if error.response["Error"]["Code"] not in codes:
            raise


def _template() -> str:
    in_wheel = Path(__file__).with_name("cluster.yaml")
    return (in_wheel if in_wheel.exists() else ROOT / "cluster.yaml").read_text(encoding="utf-8")


def _write(cluster: ClusterFile) -> None:
    target = cluster.path.resolve()
    try:
        with atomic_write(target) as draft:
            draft.touch(target.stat().st_mode if target.exists() else 0o666)  # it may hold a database's password
            draft.write_text(cluster.text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {cluster.path}: {error.strerror}") from None


def _newest_machine_image(cluster: ClusterFile) -> str:
    filters = [{"Name": "name", "Values": [MACHINE_IMAGE]}, {"Name": "architecture", "Values": ["x86_64"]}]
    if not (images := cluster.aws("ec2").describe_images(Owners=["amazon"], Filters=filters)["Images"]):
        raise InputError(
            f"{cluster.region} has no image named {MACHINE_IMAGE!r}. Set `machine_image` in {cluster.path.name} to "
            "an Ubuntu image with Docker and an NVIDIA driver."
        )
    return max(images, key=lambda image: image["CreationDate"])["ImageId"]


def _security_group(cluster: ClusterFile) -> str:
    """Ours and not Ray's, since Ray opens SSH to every address in a group that it makes."""
    ec2, name = cluster.aws("ec2"), f"ordsweep-{cluster.name}"
    if found := ec2.describe_security_groups(Filters=[{"Name": "group-name", "Values": [name]}])["SecurityGroups"]:
        return found[0]["GroupId"]
    if not (networks := ec2.describe_vpcs(Filters=[{"Name": "is-default", "Values": ["true"]}])["Vpcs"]):
        raise InputError(
            f"{cluster.region} has no default VPC. Create an empty security group named {name} in a VPC with a "
            "public subnet, and run this again."
        )
    say(f"Creating the security group {name}")
    group = ec2.create_security_group(GroupName=name, Description="An ordsweep cluster", VpcId=networks[0]["VpcId"])
    ec2.get_waiter("security_group_exists").wait(GroupIds=[group["GroupId"]])
    return group["GroupId"]


def _set_rules(cluster: ClusterFile) -> None:
    ec2, group = cluster.aws("ec2"), cluster.values.security_group
    found = permissions.rules_of(ec2.describe_security_groups(GroupIds=[group])["SecurityGroups"][0])
    wanted = permissions.wanted_rules(cluster)
    for rule in wanted - found:
        ec2.authorize_security_group_ingress(GroupId=group, IpPermissions=[permissions.as_permission(rule)])
    for rule in found - wanted:
        say(f"Closing the security group to {rule[-1]}")
        ec2.revoke_security_group_ingress(GroupId=group, IpPermissions=[permissions.as_permission(rule)])


def _make_bucket(cluster: ClusterFile) -> None:
    """A bucket that is already there is left as it is."""
    s3, name = cluster.aws("s3"), cluster.values.bucket
    try:
        s3.head_bucket(Bucket=name)
        return
    except ClientError as error:
        if error.response["Error"]["Code"] == "403":
            raise InputError(f"the bucket {name} is somebody else's, or closed to you. Set another `bucket`.") from None
        if error.response["Error"]["Code"] != "404":
            raise
    say(f"Creating the bucket {name}")
    place = {"CreateBucketConfiguration": {"LocationConstraint": cluster.region}}
    s3.create_bucket(Bucket=name, **({} if cluster.region == "us-east-1" else place))  # S3 refuses to be told that one
    blocks = ["BlockPublicAcls", "IgnorePublicAcls", "BlockPublicPolicy", "RestrictPublicBuckets"]
    s3.put_public_access_block(Bucket=name, PublicAccessBlockConfiguration=dict.fromkeys(blocks, True))
    # A node that is lost in an upload leaves parts that no listing shows, and that are billed.
    rule = {"Status": "Enabled", "Filter": {"Prefix": ""}, "AbortIncompleteMultipartUpload": {"DaysAfterInitiation": 2}}
    s3.put_bucket_lifecycle_configuration(Bucket=name, LifecycleConfiguration={"Rules": [{"ID": "ordsweep", **rule}]})


def _make_roles(cluster: ClusterFile, callers_arn: str) -> None:
    iam = cluster.aws("iam")
    for role, policy in permissions.policies(cluster, callers_arn).items():
        with ignoring_aws_errors("EntityAlreadyExists"):
            iam.create_role(RoleName=role, AssumeRolePolicyDocument=json.dumps(permissions.EC2_MAY_ASSUME))
            say(f"Created the role {role}")
        iam.put_role_policy(RoleName=role, PolicyName=permissions.POLICY_NAME, PolicyDocument=json.dumps(policy))
        with ignoring_aws_errors("EntityAlreadyExists"):
            iam.create_instance_profile(InstanceProfileName=role)
        if not iam.get_instance_profile(InstanceProfileName=role)["InstanceProfile"]["Roles"]:
            iam.add_role_to_instance_profile(InstanceProfileName=role, RoleName=role)
    # An account's first spot request needs this, and the head may not create it. InvalidInput says that it exists.
    with ignoring_aws_errors("InvalidInput", "EntityAlreadyExists"):
        iam.create_service_linked_role(AWSServiceName="spot.amazonaws.com")

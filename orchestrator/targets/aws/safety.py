"""Find what would lay a cluster or its data open. `cluster init`, `cluster check` and `submit` all refuse it."""

import re
from collections.abc import Iterator
from importlib.metadata import version

from botocore.exceptions import ClientError
from packaging.version import Version

from analysis.errors import raise_if_problems
from orchestrator.targets.aws import RUN_INIT, permissions
from orchestrator.targets.aws.cluster_file import ClusterFile
from orchestrator.targets.aws.ray_internals import describe_refusal

OLDEST_RAY = Version("2.61")  # An earlier `ray up` does not know `auth_mode`.
PUBLIC_ACCESS_BLOCKS = ["BlockPublicAcls", "IgnorePublicAcls", "BlockPublicPolicy", "RestrictPublicBuckets"]


def require_safe_file(cluster: ClusterFile) -> None:
    raise_if_problems(list(schema_problems(cluster)) or list(unsafe_settings(cluster)), cluster.path.name)


def require_safe_cluster(cluster: ClusterFile) -> None:
    """Check the file, and then the bucket and the security group as they are on AWS now."""
    require_safe_file(cluster)
    raise_if_problems([*public_bucket(cluster), *open_security_group(cluster)], cluster.path.name)


def schema_problems(cluster: ClusterFile) -> Iterator[str]:
    """Yield the problems with the file's structure, which have to be fixed before anything else can be checked."""
    needed = ("available_node_types", "head_node_type", "max_workers")
    if missing := [key for key in needed if key not in cluster.config]:
        yield f"these keys are missing: {', '.join(missing)}"
        return
    if Version(version("ray")) < OLDEST_RAY:
        yield f"a cluster on AWS needs Ray {OLDEST_RAY} or later for its token. Run `pip install --upgrade ray`."
    elif refusal := describe_refusal(cluster.config):
        yield refusal
    elif cluster.config.get("docker") and "image" not in cluster.config["docker"]:
        yield "`docker` needs `image`: without it, the autoscaler starts workers and fails to set them up"


def unsafe_settings(cluster: ClusterFile) -> Iterator[str]:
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
        workers += 0 if is_head_node else node_type.get("max_workers", config["max_workers"])
    if not min(workers, config["max_workers"]):
        yield "the file allows no workers, and the head node trains nothing. Raise the limits on workers."
    if re.match(r"[^/]*//[^/@:]*:[^@]+@|.*[?&]password=", values.store):
        yield (
            "`store` holds a password, which Ray would copy into a log and a temporary file that others can read. "
            "Move it to ~/.pgpass, and add the line `~/.pgpass: ~/.pgpass` under `file_mounts`."
        )


def public_bucket(cluster: ClusterFile) -> Iterator[str]:
    """Yield a problem unless the bucket itself blocks every kind of public access."""
    bucket, blocks = cluster.storage.bucket, {}
    try:
        blocks = cluster.aws("s3").get_public_access_block(Bucket=bucket)["PublicAccessBlockConfiguration"]
    except ClientError as error:
        if (code := error.response["Error"]["Code"]) == "AccessDenied":
            yield f"cannot tell whether the bucket {bucket} is public without the right s3:GetBucketPublicAccessBlock."
            return
        if code != "NoSuchPublicAccessBlockConfiguration":
            raise
    if not all(map(blocks.get, PUBLIC_ACCESS_BLOCKS)):
        yield (
            f"the bucket {bucket} does not block public access, and would hold your images. Set `bucket` to a new "
            f"name, or close it: aws s3api put-public-access-block --bucket {bucket} "
            "--public-access-block-configuration " + ",".join(f"{block}=true" for block in PUBLIC_ACCESS_BLOCKS)
        )


def open_security_group(cluster: ClusterFile) -> Iterator[str]:
    rules = permissions.actual_rules(cluster) or set()
    for rule in rules - permissions.required_rules(cluster):
        yield f"the security group is also open to {rule[-1]}. {RUN_INIT}"

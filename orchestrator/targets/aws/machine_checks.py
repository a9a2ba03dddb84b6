"""The part of `ordsweep cluster check` that asks whether AWS can start the machines, and torch can use them."""

import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from orchestrator.console import warn
from orchestrator.lanes.layout import launchable_nodes
from orchestrator.lanes.messages import Node
from orchestrator.targets.aws import RUN_INIT
from orchestrator.targets.aws.cluster_file import ClusterFile
from orchestrator.targets.aws.provisioning import (
    count_gpus,
    describe_instance_type,
    is_default_image,
    nvidia_gpus,
)

# These are the codes of AWS's quotas on running vCPUs, for on-demand and for spot instances. Each key is a pattern for
# the start of an instance type's name.
QUOTA_CODES = {
    r"(g|gr|vt)\d": ("L-DB2E81BA", "L-3819A6DF"),
    r"p[234]": ("L-417A185B", "L-7212CCBC"),
    r"p5": ("L-417A185B", "L-C4BD4855"),
    r"p\d": ("L-417A185B", None),
    r"[acdhimrtz]\d": ("L-1216C47A", "L-34B43A08"),
}
# These are EC2's GPUs from before compute capability 7.5, which is the oldest that torch's build for CUDA 13 supports.
GPUS_TOO_OLD = {"K520", "K80", "M60", "V100"}
AWS_DISK_KEY = "alias/aws/ebs"
ASK_FOR_MORE = "Ask for more in AWS's Service Quotas."


@dataclass(frozen=True)
class Machines:
    """The machines of one node type."""

    description: dict[str, Any]  # EC2's description of their instance type
    is_spot: bool
    count: int

    @property
    def instance(self) -> str:
        return self.description["InstanceType"]

    @property
    def vcpus(self) -> int:
        return self.description["VCpuInfo"]["DefaultVCpus"]

    @property
    def gpus(self) -> int:
        return count_gpus(self.description)

    @property
    def quota_code(self) -> str | None:
        codes = next((codes for pattern, codes in QUOTA_CODES.items() if re.match(pattern, self.instance)), None)
        return codes[self.is_spot] if codes else None

    def __str__(self) -> str:
        return f"{'spot' if self.is_spot else 'on-demand'} {self.instance}"


def machine_problems(cluster: ClusterFile) -> Iterator[str]:
    """Yield the problems with each node type's machine image, instance type, GPU and quota."""
    ec2, head, workers = cluster.aws("ec2"), None, []
    for name, node_type in cluster.config["available_node_types"].items():
        node_config = node_type["node_config"]
        image, instance = str(node_config.get("ImageId")), str(node_config.get("InstanceType"))
        if not ec2.describe_images(Filters=[{"Name": "image-id", "Values": [image]}])["Images"]:
            yield f"{cluster.region} has no image {image}. Clear the value of `machine_image`. {RUN_INIT}"
        if (description := describe_instance_type(cluster, instance)) is None:
            yield f"{cluster.region} offers no instance type {instance}. Name another in its place."
            continue
        if "x86_64" not in description["ProcessorInfo"]["SupportedArchitectures"]:
            yield f"{instance} is not an x86-64 machine, and the images run only on x86-64"
        is_spot = "InstanceMarketOptions" in node_config
        if name == cluster.config["head_node_type"]:
            yield from _head_quota_problems(cluster, head := Machines(description, is_spot, 1))
        elif count := min(node_type.get("max_workers", 10**6), cluster.config["max_workers"]):
            workers.append(Machines(description, is_spot, count))
    yield from _gpu_problems(cluster, workers)
    # Workers with a GPU and workers without one never take each other's place, so each group must work by itself.
    for group in ([each for each in workers if each.gpus], [each for each in workers if not each.gpus]):
        yield from _worker_quota_problems(cluster, group, head)
        if len({(machines.vcpus, machines.gpus) for machines in group}) > 1:
            warn(
                "the workers' instance types differ in their numbers of CPUs or GPUs. Ray starts the type that the "
                "trials fill best, whatever its priority, and that may be an on-demand one. Choose types of one size."
            )


def largest_cluster(cluster: ClusterFile) -> list[Node]:
    """List the nodes that the autoscaler can have at once. As in `ray up`, EC2 says what the file leaves open."""
    config = copy.deepcopy(cluster.config)
    for node_type in config["available_node_types"].values():
        if machine := describe_instance_type(cluster, str(node_type["node_config"].get("InstanceType"))):
            size = {"CPU": machine["VCpuInfo"]["DefaultVCpus"], "GPU": count_gpus(machine)}
            node_type["resources"] = size | node_type.get("resources", {})
    return launchable_nodes(config)


def warn_of_own_disk_key(cluster: ClusterFile) -> None:
    """Warn if the workers' disks would be encrypted with a key that the head node's role has no right to use.

    This is no error, because the key's own policy may grant that right.
    """
    disks = [
        device.get("Ebs", {})
        for name, node_type in cluster.config["available_node_types"].items()
        for device in node_type["node_config"].get("BlockDeviceMappings", [])
        if name != cluster.config["head_node_type"]
    ]
    if all("KmsKeyId" in disk for disk in disks):
        return
    try:
        key = cluster.aws("ec2").get_ebs_default_kms_key_id()["KmsKeyId"]
        if (
            key.endswith(AWS_DISK_KEY)
            or cluster.aws("kms").describe_key(KeyId=key)["KeyMetadata"]["KeyManager"] == "AWS"
        ):
            return
    except (BotoCoreError, ClientError) as error:
        warn(f"cannot tell which key encrypts this account's disks: {error}")
        return
    warn(
        f"this account encrypts disks with its own key, {key}. Workers cannot start unless that key's policy lets the "
        f"role {cluster.values.head_role} use it. To use AWS's key instead, add `KmsKeyId: {AWS_DISK_KEY}` under `Ebs`."
    )


def _gpu_problems(cluster: ClusterFile, workers: list[Machines]) -> Iterator[str]:
    values = cluster.values
    for description in {machines.instance: machines.description for machines in workers}.values():
        instance, gpus = description["InstanceType"], nvidia_gpus(description)
        if not gpus:
            if instance in (values.gpu_instance, values.second_gpu_instance, values.third_gpu_instance):
                warn(f"{instance} has no NVIDIA GPU, so it runs only trials that need none")
        elif gpus[0]["Name"] in GPUS_TOO_OLD:
            problem = f"the {gpus[0]['Name']} GPU of {instance} is too old for the torch that the workers install"
            if is_default_image(values.worker_image):
                yield f"{problem}. Choose a type with a T4 or a later GPU."
            else:
                warn(f"{problem}, unless `worker_image` holds a build of torch that supports it")
        if instance == values.gpu_instance and count_gpus(description) != cluster.gpus_per_worker:
            yield f"{instance} needs the line `gpus_per_worker: {count_gpus(description)}` under `provider.ordsweep`"


def _head_quota_problems(cluster: ClusterFile, head: Machines) -> Iterator[str]:
    quota, allowed = _read_quota(cluster, head)
    if not allowed:
        yield f"{quota} is too small for the head node, an {head} with {head.vcpus} vCPUs. {ASK_FOR_MORE}"


def _worker_quota_problems(cluster: ClusterFile, workers: list[Machines], head: Machines | None) -> Iterator[str]:
    """Yield problems if the quotas allow none of these workers, as in a new account. Warn of any other shortfall."""
    shortfalls, some_can_start = [], False
    for machines in workers:
        taken = head.vcpus if head and head.quota_code == machines.quota_code else 0
        quota, allowed = _read_quota(cluster, machines, taken)
        some_can_start |= allowed > 0
        if allowed < machines.count:
            beside = " beside the head node" if taken else ""
            shortfalls.append(f"{quota} allows {allowed} of {machines.count} {machines} workers{beside}")
    if some_can_start:
        warn(*dict.fromkeys(shortfalls))
    else:
        yield from (f"{shortfall}. {ASK_FOR_MORE}" for shortfall in shortfalls)


def _read_quota(cluster: ClusterFile, machines: Machines, vcpus_taken: int = 0) -> tuple[str, int]:
    """Return words for the quota on these machines, and how many it allows. An unknown quota allows them all."""
    if code := machines.quota_code:
        try:
            answer = cluster.aws("service-quotas").get_service_quota(ServiceCode="ec2", QuotaCode=code)
        except ClientError as error:
            warn(f"cannot read your quota for {machines} ({error.response['Error']['Code']})")
        else:
            vcpus = answer["Quota"]["Value"]
            return f"your quota {code} of {vcpus:g} vCPUs", max(0, int(vcpus - vcpus_taken) // machines.vcpus)
    return "an unknown quota", machines.count

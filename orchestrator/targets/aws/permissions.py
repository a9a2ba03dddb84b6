"""Who may reach what: the nodes' roles, and the rules of their security group."""

from typing import Any

from orchestrator.targets.aws.cluster_file import ClusterFile

CLUSTER_TAG = "ray-cluster-name"
POLICY_NAME = "ordsweep"
Rule = tuple[str, int | None, int | None, str]  # protocol, first and last port, and an address range or a group


def document(*statements: dict[str, Any]) -> dict[str, Any]:
    return {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", **statement} for statement in statements]}


EC2_MAY_ASSUME = document({"Principal": {"Service": "ec2.amazonaws.com"}, "Action": "sts:AssumeRole"})


def policies(cluster: ClusterFile, callers_arn: str) -> dict[str, dict[str, Any]]:
    """By role."""
    _, partition, _, _, account, _ = callers_arn.split(":", 5)
    bucket, ec2 = f"arn:{partition}:s3:::{cluster.values.bucket}", f"arn:{partition}:ec2:{cluster.region}"
    files, instances = f"{bucket}/{cluster.name}", f"{ec2}:{account}:instance/*"
    listing = {"Action": ["s3:ListBucket", "s3:GetBucketLocation"], "Resource": bucket}  # or a missing file is a 403
    writing = ["s3:GetObject", "s3:PutObject", "s3:AbortMultipartUpload"]
    launched_with = ["volume", "network-interface", "subnet", "key-pair", "security-group", "spot-instances-request"]

    def only_if(key: str, value: str) -> dict[str, Any]:
        return {"Condition": {"StringEquals": {key: value}}}

    return {
        cluster.values.worker_role: document(
            listing,
            {"Action": "s3:GetObject", "Resource": f"{files}/datasets/*"},
            {"Action": writing, "Resource": f"{files}/checkpoints/*"},
        ),
        cluster.values.head_role: document(
            listing,
            {"Action": [*writing, "s3:DeleteObject"], "Resource": f"{files}/*"},
            {"Action": "ec2:Describe*", "Resource": "*"},
            {
                "Action": "ec2:RunInstances",
                "Resource": [f"{ec2}::image/*", *(f"{ec2}:{account}:{kind}/*" for kind in launched_with)],
            },
            {"Action": "ec2:RunInstances", "Resource": instances}
            | only_if(f"aws:RequestTag/{CLUSTER_TAG}", cluster.name),
            {"Action": "ec2:CreateTags", "Resource": f"{ec2}:{account}:*/*"}
            | only_if("ec2:CreateAction", "RunInstances"),
            {"Action": ["ec2:CreateTags", "ec2:TerminateInstances"], "Resource": instances}
            | only_if(f"aws:ResourceTag/{CLUSTER_TAG}", cluster.name),
            {"Action": "iam:PassRole", "Resource": f"arn:{partition}:iam::{account}:role/{cluster.values.worker_role}"},
        ),
    }


def wanted_rules(cluster: ClusterFile) -> set[Rule]:
    return {("tcp", 22, 22, cluster.values.ssh_from), ("-1", None, None, cluster.values.security_group)}


def rules_of(group: dict[str, Any]) -> set[Rule]:
    sources = {"IpRanges": "CidrIp", "Ipv6Ranges": "CidrIpv6", "UserIdGroupPairs": "GroupId"}
    return {
        (rule["IpProtocol"], *_ports(rule), source[key])
        for rule in group["IpPermissions"]
        for kind, key in (sources | {"PrefixListIds": "PrefixListId"}).items()
        for source in rule.get(kind, [])
    }


def as_permission(rule: Rule) -> dict[str, Any]:
    protocol, first, last, source = rule
    ports = {} if first is None else {"FromPort": first, "ToPort": last}
    if source.startswith("sg-"):
        return {"IpProtocol": protocol, **ports, "UserIdGroupPairs": [{"GroupId": source}]}
    if source.startswith("pl-"):
        return {"IpProtocol": protocol, **ports, "PrefixListIds": [{"PrefixListId": source}]}
    ranges = {"Ipv6Ranges": [{"CidrIpv6": source}]} if ":" in source else {"IpRanges": [{"CidrIp": source}]}
    return {"IpProtocol": protocol, **ports, **ranges}


def _ports(rule: dict[str, Any]) -> tuple[int | None, int | None]:
    return (None, None) if rule["IpProtocol"] == "-1" else (rule.get("FromPort"), rule.get("ToPort"))

"""Define what the nodes may do on AWS (their IAM roles), and who may connect to them (their security group)."""

from typing import Any

from orchestrator.targets.aws.cluster_file import ClusterFile

CLUSTER_TAG = "ray-cluster-name"
POLICY_NAME = "ordsweep"
# A rule of a security group holds the protocol, the first and last port, and the source that it admits. The source
# is an address range, a security group or a prefix list.
Rule = tuple[str, int | None, int | None, str]


def _policy_allowing(*statements: dict[str, Any]) -> dict[str, Any]:
    """Return an IAM policy document that allows each of these statements."""
    return {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", **statement} for statement in statements]}


EC2_TRUST_POLICY = _policy_allowing({"Principal": {"Service": "ec2.amazonaws.com"}, "Action": "sts:AssumeRole"})


def policies_by_role(cluster: ClusterFile, callers_arn: str) -> dict[str, dict[str, Any]]:
    """Map the names of the worker role and the head node's role to their IAM policies.

    `callers_arn` identifies the user to AWS. Only its partition and its account number are used.
    """
    _, partition, _, _, account, _ = callers_arn.split(":", 5)
    bucket, ec2 = f"arn:{partition}:s3:::{cluster.values.bucket}", f"arn:{partition}:ec2:{cluster.region}"
    files, instances = f"{bucket}/{cluster.name}", f"{ec2}:{account}:instance/*"
    # Without the right to list the bucket, S3 answers a request for a missing file with 403 instead of 404.
    listing = {"Action": ["s3:ListBucket", "s3:GetBucketLocation"], "Resource": bucket}
    writing = ["s3:GetObject", "s3:PutObject", "s3:AbortMultipartUpload"]
    launched_with = ["volume", "network-interface", "subnet", "key-pair", "security-group", "spot-instances-request"]

    def only_if(key: str, value: str) -> dict[str, Any]:
        return {"Condition": {"StringEquals": {key: value}}}

    return {
        cluster.values.worker_role: _policy_allowing(
            listing,
            {"Action": "s3:GetObject", "Resource": f"{files}/datasets/*"},
            {"Action": writing, "Resource": f"{files}/checkpoints/*"},
        ),
        cluster.values.head_role: _policy_allowing(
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


def required_rules(cluster: ClusterFile) -> set[Rule]:
    """Return the rules that admit SSH from `ssh_from`, and every protocol ("-1") from the cluster's own nodes."""
    return {("tcp", 22, 22, cluster.values.ssh_from), ("-1", None, None, cluster.values.security_group)}


def actual_rules(cluster: ClusterFile) -> set[Rule] | None:
    """Return the inbound rules of the cluster's security group, or None if there is no such group."""
    filters = [{"Name": "group-id", "Values": [cluster.values.security_group]}]
    if not (groups := cluster.aws("ec2").describe_security_groups(Filters=filters)["SecurityGroups"]):
        return None
    sources = {
        "IpRanges": "CidrIp",
        "Ipv6Ranges": "CidrIpv6",
        "UserIdGroupPairs": "GroupId",
        "PrefixListIds": "PrefixListId",
    }
    return {
        (rule["IpProtocol"], *_port_range(rule), source[key])
        for rule in groups[0]["IpPermissions"]
        for kind, key in sources.items()
        for source in rule.get(kind, [])
    }


def as_permission(rule: Rule) -> dict[str, Any]:
    """Convert a rule to an entry of `IpPermissions`, the form that EC2's requests take."""
    protocol, first, last, source = rule
    ports = {} if first is None else {"FromPort": first, "ToPort": last}
    if source.startswith("sg-"):
        return {"IpProtocol": protocol, **ports, "UserIdGroupPairs": [{"GroupId": source}]}
    if source.startswith("pl-"):
        return {"IpProtocol": protocol, **ports, "PrefixListIds": [{"PrefixListId": source}]}
    ranges = {"Ipv6Ranges": [{"CidrIpv6": source}]} if ":" in source else {"IpRanges": [{"CidrIp": source}]}
    return {"IpProtocol": protocol, **ports, **ranges}


def _port_range(rule: dict[str, Any]) -> tuple[int | None, int | None]:
    return (None, None) if rule["IpProtocol"] == "-1" else (rule.get("FromPort"), rule.get("ToPort"))

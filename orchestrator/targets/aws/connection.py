"""Reach a running head node from the user's machine.

MLflow and Ray's dashboard accept connections only from the head node itself, so they are reached by an SSH tunnel.
"""

import os
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from analysis.errors import InputError, RunError
from orchestrator.store.home import Home
from orchestrator.store.ui import LOOPBACK
from orchestrator.targets.aws import DASHBOARD_PORT, MLFLOW_PORT
from orchestrator.targets.aws.cluster_file import ClusterFile
from orchestrator.targets.aws.permissions import CLUSTER_TAG

READY_MESSAGE = "tunnel is ready"


class ClusterIsDown(InputError):
    """Raised when the cluster has no running head node."""


@dataclass(frozen=True)
class Connection:
    home: Home  # the user's own folder, combined with the cluster's store and bucket
    dashboard: str  # the local address of Ray's dashboard
    tunnel: subprocess.Popen


@contextmanager
def connect_to_head_node(cluster: ClusterFile, home: Home, mlflow_port: int | None = None) -> Iterator[Connection]:
    """Keep an SSH tunnel open for the block. MLflow appears on the local port `mlflow_port`, or on any free one."""
    ports = _choose_local_ports() | ({MLFLOW_PORT: mlflow_port} if mlflow_port else {})
    command = _tunnel_command(cluster, _find_head_node(cluster), ports)
    with tempfile.TemporaryFile("w+") as errors:
        try:
            tunnel = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, text=True)
        except FileNotFoundError:
            raise InputError("reaching the cluster needs the program ssh") from None
        with tunnel:
            try:
                if not any(READY_MESSAGE in line for line in tunnel.stdout or []):
                    errors.seek(0)
                    raise RunError(
                        f"cannot reach the head node by SSH: {errors.read().strip()}\n"
                        f"It accepts connections only from {cluster.values.ssh_from}. "
                        "If your address has changed, run `ordsweep cluster init --ssh-from ADDRESS`."
                    )
                mlflow, dashboard = (f"http://{LOOPBACK}:{ports[port]}" for port in (MLFLOW_PORT, DASHBOARD_PORT))
                yield Connection(Home(home.folder, mlflow, cluster.storage), dashboard, tunnel)
            finally:
                tunnel.terminate()


def _find_head_node(cluster: ClusterFile) -> dict[str, Any]:
    """Return EC2's description of the instance that is the cluster's head node."""
    conditions = {f"tag:{CLUSTER_TAG}": cluster.name, "tag:ray-node-type": "head", "instance-state-name": "running"}
    filters = [{"Name": name, "Values": [value]} for name, value in conditions.items()]
    if not (reservations := cluster.aws("ec2").describe_instances(Filters=filters)["Reservations"]):
        raise ClusterIsDown(
            f"the cluster {cluster.name} is not up in {cluster.region}. Start it with `ray up {cluster.path}`, or "
            "copy its runs with `ordsweep pull --into DIR` and set ORDSWEEP_HOME to DIR."
        )
    return reservations[0]["Instances"][0]


def _tunnel_command(cluster: ClusterFile, instance: dict[str, Any], ports: dict[int, int]) -> list[str]:
    """Return the ssh command that opens the tunnel. `ports` maps each port on the head node to a local port."""
    auth = cluster.config.get("auth", {})
    key = Path(auth.get("ssh_private_key") or f"~/.ssh/{instance.get('KeyName')}.pem").expanduser()
    if not key.exists():
        raise InputError(
            f"the head node's SSH key {key} is not on this machine. "
            "Copy it, and ~/.ray/auth_token, from the machine on which `ray up` ran."
        )
    options = {
        "BatchMode": "yes",
        "IdentitiesOnly": "yes",
        "ExitOnForwardFailure": "yes",
        "ConnectTimeout": "20",
        "ServerAliveInterval": "15",
        "LogLevel": "ERROR",
        # AWS reuses IP addresses for other instances, so a host key is remembered under the instance's id.
        "HostKeyAlias": instance["InstanceId"],
        "StrictHostKeyChecking": "accept-new",
        "UserKnownHostsFile": f'"{key.with_name("ordsweep_known_hosts")}"',
    } | ({"ProxyCommand": auth["ssh_proxy_command"]} if "ssh_proxy_command" in auth else {})
    address = instance["PrivateIpAddress" if cluster.config["provider"].get("use_internal_ips") else "PublicIpAddress"]
    return [
        *("ssh", "-i", os.fspath(key), "-l", auth.get("ssh_user", "ubuntu")),
        *(f"-o{name}={value}" for name, value in options.items()),
        *(f"-L{LOOPBACK}:{local}:{LOOPBACK}:{remote}" for remote, local in ports.items()),
        address,
        # `cat` exits when its input closes, so the tunnel ends with this process even if this process is killed.
        f"echo {READY_MESSAGE}; cat > /dev/null",
    ]


def _choose_local_ports() -> dict[int, int]:
    """Map each of the head node's two ports to a different free port on this machine."""
    with socket.create_server((LOOPBACK, 0)) as mlflow, socket.create_server((LOOPBACK, 0)) as dashboard:
        return {MLFLOW_PORT: mlflow.getsockname()[1], DASHBOARD_PORT: dashboard.getsockname()[1]}

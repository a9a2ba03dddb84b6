"""Reach a running head from the laptop. MLflow and Ray's dashboard listen on its loopback, so it takes a tunnel."""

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

READY = "tunnel is ready"


class ClusterIsDown(InputError):
    pass


@dataclass(frozen=True)
class Connection:
    home: Home  # the laptop's folder, with the cluster's store and bucket
    dashboard: str
    tunnel: subprocess.Popen


@contextmanager
def connected(cluster: ClusterFile, home: Home, mlflow_port: int | None = None) -> Iterator[Connection]:
    ports = _free_ports(MLFLOW_PORT, DASHBOARD_PORT) | ({MLFLOW_PORT: mlflow_port} if mlflow_port else {})
    command = _ssh(cluster, _head_instance(cluster), ports)
    with tempfile.TemporaryFile("w+") as errors:
        try:
            tunnel = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, text=True)
        except FileNotFoundError:
            raise InputError("reaching the cluster needs the program ssh") from None
        with tunnel:
            try:
                if not any(READY in line for line in tunnel.stdout or []):
                    errors.seek(0)
                    raise RunError(
                        f"cannot reach the head by SSH: {errors.read().strip()}\nIt admits only "
                        f"{cluster.values.ssh_from}. From elsewhere, run `ordsweep cluster init --ssh-from ADDRESS`."
                    )
                mlflow, dashboard = (f"http://{LOOPBACK}:{ports[port]}" for port in (MLFLOW_PORT, DASHBOARD_PORT))
                yield Connection(Home(home.folder, mlflow, cluster.storage), dashboard, tunnel)
            finally:
                tunnel.terminate()


def _head_instance(cluster: ClusterFile) -> dict[str, Any]:
    wanted = {f"tag:{CLUSTER_TAG}": cluster.name, "tag:ray-node-type": "head", "instance-state-name": "running"}
    filters = [{"Name": name, "Values": [value]} for name, value in wanted.items()]
    if not (found := cluster.aws("ec2").describe_instances(Filters=filters)["Reservations"]):
        raise ClusterIsDown(
            f"the cluster {cluster.name} is not up in {cluster.region}. Start it with `ray up {cluster.path}`, or "
            "copy its runs with `ordsweep pull --into DIR` and set ORDSWEEP_HOME to DIR."
        )
    return found[0]["Instances"][0]


def _ssh(cluster: ClusterFile, head: dict[str, Any], ports: dict[int, int]) -> list[str]:
    auth = cluster.config.get("auth", {})
    key = Path(auth.get("ssh_private_key") or f"~/.ssh/{head.get('KeyName')}.pem").expanduser()
    if not key.exists():
        raise InputError(f"the head's key {key} is not here. Copy it, and ~/.ray/auth_token, from where `ray up` ran.")
    options = {
        "BatchMode": "yes",
        "IdentitiesOnly": "yes",
        "ExitOnForwardFailure": "yes",
        "ConnectTimeout": "20",
        "ServerAliveInterval": "15",
        "LogLevel": "ERROR",
        # Addresses pass from one instance to another, so a host key is remembered under the instance's id.
        "HostKeyAlias": head["InstanceId"],
        "StrictHostKeyChecking": "accept-new",
        "UserKnownHostsFile": f'"{key.with_name("ordsweep_known_hosts")}"',
    } | ({"ProxyCommand": auth["ssh_proxy_command"]} if "ssh_proxy_command" in auth else {})
    address = head["PrivateIpAddress" if cluster.config["provider"].get("use_internal_ips") else "PublicIpAddress"]
    return [
        *("ssh", "-i", os.fspath(key), "-l", auth.get("ssh_user", "ubuntu")),
        *(f"-o{name}={value}" for name, value in options.items()),
        *(f"-L{LOOPBACK}:{here}:{LOOPBACK}:{there}" for there, here in ports.items()),
        address,
        f"echo {READY}; cat > /dev/null",  # it ends when our end of the pipe closes, even if we are killed
    ]


def _free_ports(*remote_ports: int) -> dict[int, int]:
    servers = {port: socket.create_server((LOOPBACK, 0)) for port in remote_ports}
    local_ports = {port: server.getsockname()[1] for port, server in servers.items()}
    for server in servers.values():
        server.close()
    return local_ports

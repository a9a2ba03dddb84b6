"""Simulate a user's laptop and a cluster's head node on one machine, for tests marked `isolated`.

The two share neither a home folder nor an installation of ordsweep.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import boto3
import psutil
import pytest
import yaml

from tests.support import CHECKOUT, is_listening, ordsweep_process, processes_marked, wait_until

RAY = str(Path(sys.executable).with_name("ray"))
OFFLINE_RAY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9"}
# This stand-in for ssh logs its arguments, and answers the few questions that `ray up` asks of a node.
SSH = """#!/bin/sh
echo "$@" >> {log}
case "$*" in
    *"command -v docker"*) echo /usr/bin/docker;;
    *.Config.Env*) echo '["HOME=/home/ray"]';;
    *meminfo*) echo "MemAvailable: 30000000 kB";;
esac
"""
# This stand-in for rsync copies whatever `ray up` sends to the head node into the folder `sent`, under the same name.
RSYNC = """#!/bin/bash
echo "$@" >> {log}
target="${{@: -1}}"
case "$target" in ubuntu@*) cp -rT "${{@: -2:1}}" "{sent}/$(basename "$target")";; esac
"""

IDLE_SECONDS = 30
HEAD_ID = "f" * 51 + "00000"
LOCAL_NODES = {"type": "external", "module": "local_nodes.LocalNodes", "head_node_id": HEAD_ID} | dict.fromkeys(
    ["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check", "launch_multiple"], True
)
# Ray's own stand-in for a cloud starts workers as local processes. They inherit the autoscaler's environment.
NODE_PROVIDER = """
import os
from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider

class LocalNodes(FakeMultiNodeProvider):
    def create_node_with_resources_and_labels(self, node_config, tags, *arguments, **keywords):
        with open(os.path.expanduser("~/launches"), "a") as launches:
            print(tags["ray-user-node-type"], file=launches)
        os.environ.update({workers_environment!r})
        return super().create_node_with_resources_and_labels(node_config, tags, *arguments, **keywords)
"""


class Rig:
    def __init__(self, aws, scratch, monkeypatch):
        if os.geteuid() or not Path("/usr/sbin/sshd").exists():
            pytest.skip("it needs sshd, and to be root")
        self.aws, self.scratch, self._monkeypatch = aws, scratch, monkeypatch
        self._credentials = {"head": {}, "worker": {}}
        self.laptop, self.head, self.sent, self.recorders = (
            Path(name).absolute() for name in ("laptop", "head", "sent", "recorders")
        )
        for folder in (self.laptop, self.sent, self.recorders):
            folder.mkdir()
        for name, script in {"ssh": SSH, "rsync": RSYNC}.items():
            (self.recorders / name).write_text(script.format(log=self.recorders / "log", sent=self.sent))
            (self.recorders / name).chmod(0o755)
        monkeypatch.setenv("HOME", str(self.laptop))
        Path("cluster.yaml").write_text((CHECKOUT / "cluster.yaml").read_text().replace("ordsweep-USER", "ordsweep"))
        self.ordsweep("cluster", "init", "--ssh-from", "203.0.113.0/24", "--region", "us-east-1", "--bucket", "bucket")
        self.ordsweep("cluster", "check")
        self.config = yaml.safe_load(Path("cluster.yaml").read_text())

    def ordsweep(self, *arguments, status=0):
        done = ordsweep_process(*arguments)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def ray(self, command):
        """Run a command such as `ray up` with stand-ins for ssh and rsync. Return the log of all calls to those two."""
        environment = os.environ | OFFLINE_RAY | {"PATH": f"{self.recorders}:{os.environ['PATH']}"}
        options = {"up": ["--yes", "--no-config-cache", "--disable-usage-stats"], "down": ["--yes"]}.get(command, [])
        subprocess.run(
            [RAY, command, "cluster.yaml", *options],
            env=environment,
            check=True,
            timeout=300,
            stdout=subprocess.DEVNULL,
        )
        return (self.recorders / "log").read_text()

    def instances(self, kind):
        conditions = {"tag:ray-node-type": kind, "instance-state-name": "running"}
        response = self.aws.client("ec2").describe_instances(
            Filters=[{"Name": name, "Values": [value]} for name, value in conditions.items()]
        )
        return [instance for reservation in response["Reservations"] for instance in reservation["Instances"]]

    def set_up_head(self):
        """Set up the head node from the files that `ray up` sent, by running the cluster file's own setup commands.

        The libraries that the Docker image would provide are borrowed from the environment that runs the tests.
        """
        shutil.copytree(self.sent, self.head)
        (self.head / ".ray").mkdir()
        (self.head / "auth_token").rename(self.head / ".ray/auth_token")
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", self.head / "env"], check=True)
        (next(self.head.glob("env/lib/*/site-packages")) / "image.pth").write_text(sysconfig.get_path("purelib"))
        (self.head / "env/bin/ray").write_text('#!/bin/sh\nexec python -m ray.scripts.scripts "$@"\n')
        (self.head / "env/bin/ray").chmod(0o755)
        self.run_on_node(self.config["setup_commands"] + self.config["head_setup_commands"])

    def run_on_node(self, commands, **variables):
        environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"} | OFFLINE_RAY
        environment |= {
            "HOME": str(self.head),
            "PATH": f"{self.head}/env/bin:{self.recorders}:/usr/bin:/bin",
            "RAY_TMPDIR": self.scratch,
            "RAY_AUTH_MODE": "token",
            "PIP_NO_INDEX": "1",
            "TORCH_HOME": str(self.head / "torch"),
            **self._credentials["head"],
            **variables,
        }
        for command in commands:
            if command != "ray stop":  # `ray stop` kills processes by name, so it would end those of other tests too.
                subprocess.run(["bash", "-c", command], cwd=self.head, env=environment, check=True, timeout=300)

    def start_head(self):
        """Run the head node's commands, with the variables that `ray up` exports for them."""
        (head,) = self.instances("head")
        self.run_on_node(
            self.config["head_start_ray_commands"],
            RAY_enable_autoscaler_v2="1",
            RAY_CLOUD_INSTANCE_ID=head["InstanceId"],
            RAY_NODE_TYPE_NAME="head",
        )

    def start_sshd(self):
        """Start a real sshd at the address that moto gave the head node. The test's own network has nothing else."""
        (head,) = self.instances("head")
        subprocess.run(["ip", "address", "add", head["PublicIpAddress"], "dev", "lo"], check=True)
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "host_key"], check=True)
        key = self.laptop / f".ssh/{head['KeyName']}.pem"
        Path("authorized").write_bytes(subprocess.check_output(["ssh-keygen", "-y", "-f", key]))
        subprocess.run("mount -t tmpfs none /run && mkdir -m 755 /run/sshd", shell=True, check=True)
        options = [f"AuthorizedKeysFile={Path('authorized').absolute()}", "StrictModes=no", "UsePAM=yes"]
        host_key = ["-h", Path("host_key").absolute()]
        subprocess.run(
            ["/usr/sbin/sshd", "-f", os.devnull, *host_key, *(f"-o{option}" for option in options)], check=True
        )
        Path("cluster.yaml").write_text(Path("cluster.yaml").read_text().replace("ssh_user: ubuntu", "ssh_user: root"))
        wait_until(lambda: is_listening(22))

    def start_autoscaling_cluster(self, enforce_policies=False, gpus_per_node=1, cpu_workers=0):
        """Start a head node whose real autoscaler launches local workers: up to two with pretend GPUs, and others."""
        self.ray("up")
        self.set_up_head()
        if enforce_policies:
            self._enforce_policies()
        provider = NODE_PROVIDER.format(workers_environment=self._credentials["worker"])
        (next(self.head.glob("env/lib/*/site-packages")) / "local_nodes.py").write_text(provider)
        on_head = self.head / "ray_bootstrap_config.yaml"
        config = json.loads(on_head.read_text())
        worker = {"node_config": {}, "min_workers": 0}
        config |= {
            "docker": {},
            "file_mounts": {},
            "max_workers": 2 + cpu_workers,
            "idle_timeout_minutes": IDLE_SECONDS / 60,
            "provider": config["provider"] | LOCAL_NODES,
            "head_node_type": "ray.head.default",
            "available_node_types": {
                "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
                "gpu": worker | {"resources": {"CPU": gpus_per_node, "GPU": gpus_per_node}, "max_workers": 2},
                "cpu": worker | {"resources": {"CPU": 2}, "max_workers": cpu_workers},
            },
        }
        on_head.write_text(json.dumps(config))
        self.run_on_node(
            self.config["head_start_ray_commands"],
            RAY_FAKE_CLUSTER="1",
            RAY_enable_autoscaler_v2="1",
            AUTOSCALER_UPDATE_INTERVAL_S="1",
            RAY_CLOUD_INSTANCE_ID=HEAD_ID,
            RAY_OVERRIDE_NODE_ID_FOR_TESTING=HEAD_ID,
        )
        self.start_sshd()

    def _enforce_policies(self):
        """Give the nodes the roles that `cluster init` made, and have moto check every request from now on."""
        iam, sts = self.aws.client("iam"), self.aws.client("sts")
        for kind in ("head", "worker"):
            role = iam.get_role(RoleName=self.config["provider"]["ordsweep"][f"{kind}_role"])["Role"]["Arn"]
            given = sts.assume_role(RoleArn=role, RoleSessionName=kind)["Credentials"]
            self._credentials[kind] = {
                "AWS_ACCESS_KEY_ID": given["AccessKeyId"],
                "AWS_SECRET_ACCESS_KEY": given["SecretAccessKey"],
                "AWS_SESSION_TOKEN": given["SessionToken"],
            }
        self.keys = {kind: each["AWS_ACCESS_KEY_ID"] for kind, each in self._credentials.items()}
        everything = {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Action": "*", "Resource": "*"}]}
        iam.create_user(UserName="owner")
        iam.put_user_policy(UserName="owner", PolicyName="everything", PolicyDocument=json.dumps(everything))
        owner = iam.create_access_key(UserName="owner")["AccessKey"]
        self._monkeypatch.setenv("AWS_ACCESS_KEY_ID", owner["AccessKeyId"])
        self._monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", owner["SecretAccessKey"])
        self._monkeypatch.setattr("moto.settings.INITIAL_NO_AUTH_ACTION_COUNT", 0)

    def s3_as(self, kind):
        return boto3.Session(**{name.lower(): value for name, value in self._credentials[kind].items()}).client("s3")

    def local_workers(self):
        workers = []
        for process in processes_marked(str(self.head)):
            with contextlib.suppress(psutil.NoSuchProcess):
                workers += [process] if process.name() == "raylet" and "--head" not in process.cmdline() else []
        return workers

    def launches(self):
        """List the type of each node that the autoscaler has launched."""
        return (self.head / "launches").read_text().split()

    def wait_for_the_job(self, name="small", ending="SUCCEEDED"):
        def has_ended():
            output = self.ordsweep("status", name, "--json").stderr
            return "is RUNNING" not in output and output

        output = wait_until(has_ended, seconds=900)
        assert f"is {ending}" in output, output
        return output

    def kill_node_of(self, pid):
        node = next(parent for parent in psutil.Process(pid).parents() if parent.name() == "raylet")
        for process in [node, *node.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def lose_the_cluster(self):
        """Kill every process of the simulated nodes, and delete their files."""
        while running := processes_marked(str(self.head)):
            for process in running:
                subprocess.run(["kill", "-9", str(process.pid)], capture_output=True)
        shutil.rmtree(self.head)
        shutil.rmtree(Path(self.scratch, "ray"))

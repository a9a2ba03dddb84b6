"""Run Ray's real autoscaler in this process, round by round, on a scripted cloud and a scripted clock.

The reconciler, the scheduler, the launcher, the installer's retries, the log and the status are Ray's own. EC2, the
commands that set a node up, and the server that holds the cluster's state (the GCS) are stand-ins.
"""

import itertools
import json
import logging
import socket
import time
from collections import Counter
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from ray._private.ray_constants import LOGGER_FORMAT
from ray.autoscaler.node_launch_exception import NodeLaunchException
from ray.autoscaler.node_provider import NodeProvider
from ray.autoscaler.tags import TAG_RAY_NODE_KIND, TAG_RAY_USER_NODE_TYPE
from ray.autoscaler.v2.autoscaler import Autoscaler
from ray.autoscaler.v2.instance_manager.config import FileConfigReader
from ray.core.generated import autoscaler_pb2 as messages

from orchestrator.targets.aws.fall_back import steer

SECONDS_A_ROUND = 5
ROUNDS_TO_BOOT = 6
LANE, CPU_LANE = {"CPU": 1, "GPU": 1}, {"CPU": 1}
PIP_ERROR = "ERROR: No matching distribution found for torch==99"


@dataclass
class Instance:
    node_type: str
    launched_in: int
    has_joined: bool = False


class Cloud(NodeProvider):
    def __init__(self):
        self.round = 0
        self.capacity = {}  # A node type that is not listed can always be had.
        self.broken_types = set()
        self.instances = {"head": Instance("head", -ROUNDS_TO_BOOT, has_joined=True)}
        self.requests, self.launches, self.terminated = [], [], []
        self._ids = (f"i-{number}" for number in itertools.count())

    def create_node(self, node_config, tags, count):
        self.requests.append(node_type := tags[TAG_RAY_USER_NODE_TYPE])
        free = self.capacity.get(node_type, 99) - sum(each.node_type == node_type for each in self.instances.values())
        if free <= 0:
            description = f"There is no {node_config['InstanceType']} capacity. The request was {len(self.requests)}."
            raise NodeLaunchException("InsufficientInstanceCapacity", description, None)
        for _ in range(min(count, free)):  # Ray asks EC2 for at least one, and takes any number for success.
            self.launches.append(node_type)
            self.instances[next(self._ids)] = Instance(node_type, self.round)

    def terminate_node(self, node_id):
        self.terminated.append(self.instances.pop(node_id))

    def non_terminated_nodes(self, tag_filters):
        return list(self.instances)

    def node_tags(self, node_id):
        kind = "head" if node_id == "head" else "worker"
        return {TAG_RAY_NODE_KIND: kind, TAG_RAY_USER_NODE_TYPE: self.instances[node_id].node_type}

    def is_running(self, node_id):
        return self.round >= self.instances[node_id].launched_in + ROUNDS_TO_BOOT


class _Inline:
    """Takes the place of Ray's thread pools, so that every run is the same."""

    def __init__(self, **_):
        pass

    def submit(self, function, *arguments):
        function(*arguments)


class _Reader(FileConfigReader):
    """Skips Ray's slow validation while the file has not changed."""

    content = None

    def refresh_cached_autoscaling_config(self):
        if (content := self._config_file_path.read_bytes()) != self.content:
            self.content = content
            super().refresh_cached_autoscaling_config()


class ScriptedCluster:
    def __init__(self, config, lanes, address, monkeypatch):
        self.config, self.lanes, self.address, self.cloud = config, lanes, address, Cloud()
        self.cpu_lanes = 0
        self.file = Path("ray_bootstrap_config.yaml").absolute()
        self.file.write_text(json.dumps(config))
        self.now, self.drained, self._report = time.time(), [], messages.AutoscalingState()
        manager = "ray.autoscaler.v2.instance_manager"
        for name, stand_in in {
            "time.time": lambda: self.now,
            "time.time_ns": lambda: int(self.now * 1e9),
            f"{manager}.node_provider.ThreadPoolExecutor": _Inline,
            f"{manager}.subscribers.threaded_ray_installer.ThreadPoolExecutor": _Inline,
            f"{manager}.subscribers.threaded_ray_installer.time": SimpleNamespace(sleep=lambda _: None),
            f"{manager}.subscribers.ray_stopper.ThreadPoolExecutor": _Inline,
            f"{manager}.ray_installer.RayInstaller.install_ray": self._set_up,
            "ray.autoscaler.v2.autoscaler._get_node_provider": lambda *_: self.cloud,
            "ray.autoscaler.v2.sdk.GcsClient": lambda _: self,
            "orchestrator.targets.aws.autoscaler.head_log_folder": lambda *_: self.file.parent,
        }.items():
            monkeypatch.setattr(name, stand_in)
        self._autoscaler = Autoscaler("session", _Reader(self.file), self)

    def run(self, rounds, steered=True):
        for _ in range(rounds):
            self.now += SECONDS_A_ROUND
            self.cloud.round += 1
            self._report = self._autoscaler.update_autoscaling_state()
            assert self._report is not None, Path("monitor.log").read_text()[-3000:]
            if steered:
                steer(self.file, self.address)

    @property
    def workers(self):
        return Counter(
            each.node_type for name, each in self.cloud.instances.items() if each.has_joined and name != "head"
        )

    def _set_up(self, instance, head_address):
        if instance.instance_type in self.cloud.broken_types:
            with Path("monitor.out").open("a") as output:
                output.write(f"\x1b[31m{PIP_ERROR}\x1b[0m\r\n")
            raise Exception("Ray installation failed with unexpected status: update-failed")
        self.cloud.instances[instance.cloud_instance_id].has_joined = True

    # The rest stands in for Ray's client of the GCS.

    def get_cluster_resource_state(self):
        return messages.GetClusterResourceStateReply(cluster_resource_state=self._resources()).SerializeToString()

    def get_cluster_status(self, timeout_s):
        reply = messages.GetClusterStatusReply(cluster_resource_state=self._resources(), autoscaling_state=self._report)
        return reply.SerializeToString()

    def drain_nodes(self, node_ids):
        self.drained += node_ids
        return node_ids

    def _resources(self):
        """Each lane runs on the first node that has room, or else waits as a placement group."""
        state, waiting = messages.ClusterResourceState(), [LANE] * self.lanes + [CPU_LANE] * self.cpu_lanes
        for name, instance in self.cloud.instances.items():
            if instance.has_joined:
                total = self.config["available_node_types"][instance.node_type]["resources"]
                total = total | ({"node:__internal_head__": 1} if name == "head" else {})
                free = Counter(total)
                for lane in list(waiting):
                    if free >= Counter(lane):
                        free.subtract(lane)
                        waiting.remove(lane)
                state.node_states.add(
                    node_id=name.encode(),
                    instance_id=name,
                    ray_node_type_name=instance.node_type,
                    status=messages.NodeStatus.RUNNING,
                    total_resources=total,
                    available_resources=free,
                )
        for lane in waiting:
            state.pending_gang_resource_requests.add().requests.add(resources_bundle=lane)
        return state


@contextmanager
def scripted_cluster(config, lanes, monkeypatch):
    """Yield a cluster whose file and log are in the current folder."""
    logger = logging.getLogger("ray.autoscaler")
    with closing(logging.FileHandler("monitor.log")) as log, socket.create_server(("127.0.0.1", 0), backlog=999) as gcs:
        log.setFormatter(logging.Formatter(LOGGER_FORMAT))
        monkeypatch.setattr(logger, "handlers", [log])
        monkeypatch.setattr(logger, "propagate", False)
        yield ScriptedCluster(config, lanes, f"127.0.0.1:{gcs.getsockname()[1]}", monkeypatch)

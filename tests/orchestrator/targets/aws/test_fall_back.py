"""Ray's real autoscaler runs on the shipped cluster file, with a scripted cloud."""

import copy
import json
import socket
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider
from ray.autoscaler._private.util import prepare_config
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
from ray.autoscaler.v2.sdk import get_cluster_status

from orchestrator.lanes.layout import launchable_nodes
from orchestrator.lanes.messages import Node
from orchestrator.targets.aws import autoscaler
from orchestrator.targets.aws.autoscaler import describe_autoscaler
from orchestrator.targets.aws.cluster_file import ClusterFile
from orchestrator.targets.aws.fall_back import REST_SECONDS, steer
from orchestrator.targets.aws.provisioning import describe_instance_type, initialise
from tests.autoscaler_rig import PIP_ERROR, scripted_cluster
from tests.aws import running_aws

SPOT_TYPES = ["spot", "second_spot", "third_spot"]
NO_SPOT = dict.fromkeys(SPOT_TYPES, 0)
ROUNDS = 25


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The shipped file and that of release 0.1.0, as `cluster init` and then `ray up` fill them in."""
    folder, configs = tmp_path_factory.mktemp("files"), {}
    old_text = Path(__file__).with_name("cluster-0.1.0.yaml").read_text()
    (folder / "0.1.0.yaml").write_text(old_text.replace("&on_demand_workers 0", "&on_demand_workers 4"))
    with pytest.MonkeyPatch.context() as monkeypatch, running_aws(monkeypatch, folder):
        for name in ("shipped", "0.1.0"):
            cluster = initialise(folder / f"{name}.yaml", ssh_from="203.0.113.7")
            # Ray would list every instance type, which takes moto many seconds.
            used = {each["node_config"]["InstanceType"] for each in cluster.config["available_node_types"].values()}
            described = [describe_instance_type(cluster, instance) for instance in used]
            monkeypatch.setattr(
                "ray.autoscaler._private.aws.node_provider.list_ec2_instances", lambda *_, known=described: known
            )
            config = AWSNodeProvider.fillout_available_node_types_resources(prepare_config(cluster.config))
            configs[name] = json.loads(json.dumps(config))
    return configs


@pytest.fixture
def start(files, monkeypatch):
    with ExitStack() as stack:

        def start(lanes, capacity=(), file="shipped", max_workers=8, **settings_by_type):
            config = copy.deepcopy(files[file]) | {"max_workers": max_workers}
            for name, settings in settings_by_type.items():
                config["available_node_types"][name] |= settings
            cluster = stack.enter_context(scripted_cluster(config, lanes, monkeypatch))
            cluster.cloud.capacity = dict(capacity)
            return cluster

        yield start


def test_ray_alone_asks_for_the_refused_type_for_ever_and_its_status_gives_no_cause(start):
    cluster = start(12, NO_SPOT)
    cluster.run(2 * ROUNDS, steered=False)
    assert (cluster.cloud.launches, cluster.cloud.requests) == ([], ["spot"] * 2 * ROUNDS)
    assert "Insufficient" not in str(get_cluster_status(cluster.address).failed_launches)


def test_the_shipped_file_tries_each_spot_type_and_ends_in_on_demand_workers(start):
    cluster = start(16, NO_SPOT)
    cluster.run(ROUNDS)
    assert list(dict.fromkeys(cluster.cloud.requests)) == [*SPOT_TYPES, "on_demand"]
    assert cluster.workers == {"on_demand": 8}


@pytest.mark.parametrize(
    ("spot_limit", "lanes", "capacity", "expected"),
    [
        (8, 12, NO_SPOT, {"on_demand": 4}),
        (4, 3, NO_SPOT, {"on_demand": 3}),
        (4, 8, NO_SPOT, {"on_demand": 4}),
        (8, 12, NO_SPOT | {"spot": 2}, {"spot": 2, "on_demand": 4}),
        (8, 3, NO_SPOT | {"spot": 2}, {"spot": 2, "on_demand": 1}),
        (8, 12, {"spot": 2}, {"spot": 2, "second_spot": 6}),
        (8, 12, {}, {"spot": 8}),
    ],
)
def test_the_best_workers_that_can_be_had_start_and_none_is_ended(start, spot_limit, lanes, capacity, expected):
    limits = {name: {"max_workers": spot_limit} for name in SPOT_TYPES} | {"on_demand": {"max_workers": 4}}
    cluster = start(lanes, capacity, **limits)
    cluster.run(ROUNDS)
    assert (cluster.workers, cluster.cloud.terminated, cluster.drained) == (expected, [], [])
    assert len(cluster.cloud.launches) == sum(expected.values())


def test_a_request_that_could_be_granted_only_in_part_falls_back_at_once(start):
    cluster = start(4, {"spot": 5})
    cluster.run(12)
    cluster.lanes = 8
    cluster.run(ROUNDS)
    assert cluster.workers == {"spot": 5, "second_spot": 3}


@pytest.mark.long
@pytest.mark.parametrize(("capacity", "kind", "rounds"), [({}, "spot", 32 + 8), (NO_SPOT, "on_demand", 32 + 16)])
def test_32_nodes_start_in_four_minutes_although_each_is_asked_for_alone(start, capacity, kind, rounds):
    cluster = start(32, capacity, max_workers=32, **{name: {"max_workers": 32} for name in [*SPOT_TYPES, "on_demand"]})
    cluster.run(rounds)
    assert cluster.workers == {kind: 32}


def test_the_shipped_file_has_room_for_all_lanes_of_both_kinds(start, files):
    assert launchable_nodes(files["shipped"]) == [Node(0, 0)] + [Node(4, 1)] * 8 + [Node(8, 0)] * 2
    cluster = start(0, max_workers=files["shipped"]["max_workers"])
    cluster.cpu_lanes = 16
    cluster.run(12)
    assert (cluster.cloud.requests, cluster.workers) == (["cpu"] * 2, {"cpu": 2})
    cluster.lanes = 8
    cluster.run(ROUNDS)
    assert cluster.workers == {"cpu": 2, "spot": 8}


@pytest.mark.parametrize("fault", ["refused", "broken"])
def test_no_gpu_machine_takes_the_place_of_one_without(start, fault):
    cluster = start(0, {"cpu": 0} if fault == "refused" else {})
    cluster.cpu_lanes, cluster.cloud.broken_types = 16, {"cpu"}
    cluster.run(2 * ROUNDS)
    assert set(cluster.cloud.requests) == {"cpu"}
    assert "type cpu" in describe_autoscaler(cluster.address)


def test_no_machine_without_a_gpu_takes_the_place_of_one_with_a_gpu(start):
    cluster = start(4, NO_SPOT | {"on_demand": 0})
    cluster.run(ROUNDS)
    assert set(cluster.cloud.requests) == {*SPOT_TYPES, "on_demand"}


def test_the_first_releases_file_falls_back_too(start):
    cluster = start(12, NO_SPOT, file="0.1.0")
    cluster.run(ROUNDS)
    assert cluster.workers == {"on_demand": 4}


def test_a_refused_type_is_left_even_if_ray_finds_it_a_better_fit(start, files):
    larger = {"resources": files["shipped"]["available_node_types"]["on_demand"]["resources"] | {"CPU": 16}}
    cluster = start(2, NO_SPOT, on_demand=larger)
    cluster.run(ROUNDS)
    assert cluster.workers == {"on_demand": 2}


def test_spot_is_tried_again_after_a_rest_and_the_running_workers_stay(start):
    cluster = start(2, NO_SPOT)
    cluster.run(ROUNDS)
    cluster.cloud.capacity = {}
    cluster.now += REST_SECONDS
    cluster.run(1)
    assert json.loads(cluster.file.read_text()) == cluster.config
    cluster.lanes = 4
    cluster.run(12)
    assert (cluster.workers, cluster.cloud.terminated, cluster.drained) == ({"on_demand": 2, "spot": 2}, [], [])


def test_the_edited_file_keeps_its_hashes_mode_and_nodes_and_outlives_a_restart(start):
    def hashes(config):
        parsed = AutoscalingConfig(copy.deepcopy(config))
        return parsed.runtime_hash, {
            name: each.launch_config_hash for name, each in parsed.get_node_type_configs().items()
        }

    cluster = start(12, NO_SPOT | {"on_demand": 0})
    cluster.file.chmod(0o600)
    cluster.run(ROUNDS)
    edited = json.loads(cluster.file.read_text())
    assert not any(edited["available_node_types"][name]["resources"] for name in cluster.cloud.capacity)
    assert hashes(edited) == hashes(cluster.config)
    assert (
        launchable_nodes(edited)
        == launchable_nodes(cluster.config)
        == [Node(0, 0), *[Node(4, 1)] * 6, *[Node(8, 0)] * 2]
    )
    assert (cluster.file.stat().st_mode & 0o777, ClusterFile.read(cluster.file).values.price_per_hour) == (0o600, None)

    autoscaler._log_in.cache_clear()  # This is all that the process remembers.
    steer(cluster.file, cluster.address)
    assert json.loads(cluster.file.read_text()) == edited
    steer(cluster.file, None)  # Ray has been stopped.
    assert json.loads(cluster.file.read_text()) == cluster.config


@pytest.mark.parametrize("steered", [True, False])
def test_a_set_up_that_always_fails_is_launched_no_more(start, steered):
    cluster = start(8)
    cluster.cloud.broken_types = {*SPOT_TYPES, "on_demand"}
    cluster.run(2 * ROUNDS, steered)
    launches = len(cluster.cloud.launches)
    autoscaler._log_in.cache_clear()
    cluster.now += REST_SECONDS
    cluster.run(10, steered)
    assert (len(cluster.cloud.launches) == launches, list(cluster.cloud.instances) == ["head"]) == (steered, steered)
    assert describe_autoscaler(cluster.address).endswith(f"has failed repeatedly ({PIP_ERROR}).")


def test_a_type_that_cannot_be_set_up_gives_way_and_its_running_workers_stay(start):
    cluster = start(2)
    cluster.run(12)
    cluster.lanes, cluster.cloud.broken_types = 5, {"spot"}
    cluster.run(ROUNDS + 10)
    assert (cluster.workers, cluster.drained) == ({"spot": 2, "second_spot": 3}, [])
    assert not any(instance.has_joined for instance in cluster.cloud.terminated)


def test_the_description_follows_the_launches_and_holds_still_between_them(start):
    cluster = start(0, {"spot": 0})
    cluster.run(2)
    assert describe_autoscaler(cluster.address) is None
    cluster.lanes = 1
    cluster.run(1)
    assert describe_autoscaler(cluster.address) == "Ray is starting 1 spot node."
    refusal = "A launch of the type spot was refused (InsufficientInstanceCapacity: There is no g6.xlarge capacity)."
    cluster.run(3)
    for _ in range(3):
        assert describe_autoscaler(cluster.address) == f"Ray is setting up 1 second_spot node. {refusal}"
        cluster.run(1)
    cluster.now += 600
    cluster.run(6)
    assert (cluster.workers, describe_autoscaler(cluster.address)) == ({"second_spot": 1}, None)


def test_a_cluster_that_is_down_or_silent_has_no_description(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(autoscaler, "SECONDS_TO_ANSWER", 0.1)
    monkeypatch.setattr("ray.autoscaler.v2.sdk.GcsClient", lambda _: released.wait())
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        assert [describe_autoscaler(address), describe_autoscaler(address)] == [None, None]
    released.set()
    assert describe_autoscaler(address) is None


def test_the_overall_limit_keeps_the_largest_nodes_and_one_with_the_most_cpus():
    sizes = {"head": (0, 0), "small": (4, 1), "large": (48, 4), "no_gpu": (64, 0)}
    node_types = {name: {"resources": {"CPU": cpus, "GPU": gpus}} for name, (cpus, gpus) in sizes.items()}
    config = {"head_node_type": "head", "max_workers": 3, "available_node_types": node_types}
    assert launchable_nodes(config) == [Node(0, 0), Node(48, 4), Node(48, 4), Node(64, 0)]


@pytest.mark.parametrize(("limit", "with_gpu", "without"), [(1, 1, 0), (2, 1, 1), (3, 2, 1), (6, 4, 2), (20, 8, 2)])
def test_workers_without_a_gpu_keep_up_to_half_of_a_low_limit(limit, with_gpu, without):
    node_types = {
        "head": {},
        "gpu": {"resources": {"CPU": 4, "GPU": 1}, "max_workers": 8},
        "cpu": {"resources": {"CPU": 8}, "max_workers": 2},
    }
    config = {"head_node_type": "head", "max_workers": limit, "available_node_types": node_types}
    assert launchable_nodes(config) == [Node(0, 0)] + [Node(4, 1)] * with_gpu + [Node(8, 0)] * without

import pytest

from analysis.errors import InputError
from orchestrator.lanes.layout import compute_layout, fit_together, launchable_nodes, layout_for_nodes
from orchestrator.lanes.messages import LaneResources, Node, ResourceRequest
from orchestrator.sweep.sweep_file import load_sweep
from tests.support import small_sweep

GB = 10**9


@pytest.mark.parametrize(
    ("request_", "max_concurrent", "nodes", "memory", "embedded", "expected"),
    [
        (ResourceRequest(), None, [Node(2, 0)], 24 * GB, True, {(1, 0): 2}),
        (ResourceRequest(), None, [Node(16, 0)], 16 * GB, True, {(4, 0): 4}),
        (ResourceRequest(), 1, [Node(8, 0)], 64 * GB, True, {(8, 0): 1}),
        (ResourceRequest(), None, [Node(16, 2)], 64 * GB, True, {(1, 1): 2}),
        (ResourceRequest(gpus=0), None, [Node(4, 2)], 64 * GB, True, {(1, 0): 4}),
        (ResourceRequest(gpus=0.4), None, [Node(16, 2)], 64 * GB, True, {(1, 0.4): 4}),
        (ResourceRequest(), None, [Node(0, 0), Node(8, 1), Node(8, 4)], 64 * GB, False, {(1, 1): 5}),
        (ResourceRequest(), None, [Node(0, 0), Node(96, 0)], 7.3 * GB, False, {(1, 0): 16}),
        (ResourceRequest(), None, [Node(0, 0), *[Node(4, 1)] * 128], 30.1 * GB, False, {(1, 1): 40}),
        (ResourceRequest(workers=2), None, [Node(2, 0)], 24 * GB, True, {(1, 0, 2): 1}),
        (ResourceRequest(workers=2), None, [Node(16, 0)], 16 * GB, True, {(4, 0, 2): 2}),
        (ResourceRequest(workers=4), None, [Node(32, 8)], 256 * GB, True, {(1, 1, 4): 2}),
        (ResourceRequest(workers=3), None, [Node(0, 0), *[Node(4, 1)] * 8], 30 * GB, False, {(1, 1, 3): 2}),
        (ResourceRequest(gpus=0.25), None, [Node(0, 0), *[Node(4, 1)] * 32], 30 * GB, False, {(1, 0.25): 128}),
        (ResourceRequest(), None, [Node(8, 0), Node(8, 0)], 8 * GB, True, {(4, 0): 4}),
    ],
)
def test_lanes_fill_the_hardware(request_, max_concurrent, nodes, memory, embedded, expected):
    assert compute_layout([request_], max_concurrent, nodes, memory, embedded).capacity == {
        LaneResources(*each): count for each, count in expected.items()
    }


def test_a_trial_that_fits_no_node_is_refused():
    with pytest.raises(InputError, match="largest node has 4"):
        compute_layout([ResourceRequest(cpus=6)], None, [Node(4, 0), Node(4, 0)], 64 * GB, embedded=False)


def test_a_share_of_a_gpu_comes_from_one_gpu():
    assert fit_together([LaneResources(1, 0.6), LaneResources(1, 0.6), LaneResources(1, 0.4)], [Node(8, 2)])
    assert not fit_together([LaneResources(1, 0.6)] * 3, [Node(8, 2)])


def test_nodes_that_can_be_launched_count():
    node_types = {"head": {"resources": {"CPU": 0}}, "spot": {"resources": {"CPU": 4, "GPU": 1}, "max_workers": 2}}
    config = {"head_node_type": "head", "max_workers": 8, "available_node_types": node_types}
    assert launchable_nodes(config) == [Node(0, 0), Node(4, 1), Node(4, 1)]


def test_an_architecture_overrides_only_the_resources_that_it_names():
    architectures = ["tiny", {"name": "tiny_wide", "resources": {"gpus": 1}}]
    sweep = load_sweep(small_sweep(architectures=architectures, resources={"cpus": 2, "gpus": 0.25}))
    assert [sweep.resources_of(name) for name in ("tiny", "tiny_wide")] == [
        (2, 0.25),
        (2, 1),
    ]


@pytest.mark.parametrize(
    ("request_", "nodes", "room"),
    [(ResourceRequest(workers=3), [Node(16, 1)] * 2, 2), (ResourceRequest(3, 0, workers=3), [Node(5, 0)] * 2, 2)],
)
def test_more_workers_than_there_can_ever_be_are_refused(request_, nodes, room):
    with pytest.raises(InputError, match=f"needs 3 workers .* room for {room} workers"):
        layout_for_nodes([request_], nodes)
    layout_for_nodes([request_._replace(workers=room)], nodes)


@pytest.mark.parametrize(
    ("is_light", "cpu_nodes", "autoscales", "lanes"),
    [(True, 2, True, 16), (False, 2, True, 16), (True, 0, True, 4), (False, 0, True, 32), (True, 2, False, 48)],
)
def test_gpu_machines_are_not_started_for_their_cpus(is_light, cpu_nodes, autoscales, lanes):
    nodes = [Node(0, 0), *[Node(4, 1)] * 8, *[Node(8, 0)] * cpu_nodes]
    layout = compute_layout([ResourceRequest(gpus=0, is_light=is_light)], None, nodes, 64 * GB, False, autoscales)
    assert list(layout.capacity.values()) == [lanes]

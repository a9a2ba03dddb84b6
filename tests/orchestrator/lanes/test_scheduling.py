from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from analysis.errors import InputError
from analysis.results.stored_plan import StoredTrial
from orchestrator.driver.progress import TimeLeft
from orchestrator.lanes.cluster_nodes import launchable_nodes
from orchestrator.lanes.layout import compute_layout, fit_together
from orchestrator.lanes.messages import (
    EpochsEnded,
    Failed,
    Finished,
    LaneResources,
    Node,
    ResourceRequest,
    Started,
    Task,
)
from orchestrator.lanes.queue import TrialQueue
from orchestrator.sweep.sweep_file import load_sweep
from tests.support import small_sweep, trial_for
from trainables.outcome import Epoch

GB = 10**9
WHOLE_GPU, QUARTER_GPU = ResourceRequest(1, 1), ResourceRequest(1, 0.25)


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
        (ResourceRequest(), None, [Node(0, 0), Node(96, 0)], 7 * GB, False, {(1, 0): 10}),
        (ResourceRequest(gpus=0.25), None, [Node(0, 0), *[Node(4, 1)] * 32], 30 * GB, False, {(1, 0.25): 128}),
        (ResourceRequest(), None, [Node(8, 0), Node(8, 0)], 8 * GB, True, {(4, 0): 4}),
    ],
)
def test_lanes_fill_the_hardware(request_, max_concurrent, nodes, memory, embedded, expected):
    assert compute_layout([request_], max_concurrent, nodes, memory, embedded).capacity == expected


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


def queue_of(requests, splits, nodes, max_concurrent=None, attempts=3):
    """Return a queue and its tasks, with one trial for each request on each split."""
    first = trial_for(None)
    tasks = [
        Task(first.model_copy(update={"split": split, "fingerprint": str(kind)}), request)
        for split in range(splits)
        for kind, request in enumerate(requests)
    ]
    return TrialQueue(tasks, compute_layout(requests, max_concurrent, nodes, 64 * GB, embedded=False), attempts), tasks


def test_a_dead_lanes_trial_is_tried_three_times_and_the_others_go_on():
    queue, ((deadly, _), (other, _)) = queue_of([WHOLE_GPU], 2, [Node(1, 1)])
    for _ in range(3):
        (lane,) = queue.open_lanes()
        assert queue.take(lane) == deadly
        queue.lane_lost(lane, "died", "killed")
    queue.report(lane, Failed(deadly.id, "from a lane that was considered lost", ""))
    events, (new,), ended = queue.poll()
    assert (queue.take(lane), queue.take(new), ended) == (None, other, None)
    assert [(event.trial_id, event.traceback) for event in events if isinstance(event, Failed)] == [
        (deadly.id, "killed")
    ]


def test_an_attempt_that_reaches_a_later_epoch_restarts_the_count_of_attempts():
    queue, ((trial, _),) = queue_of([WHOLE_GPU], 1, [Node(1, 1)])
    for reached in (1, 2, 3, 4, 4, 4):
        (lane,) = queue.open_lanes()
        queue.take(lane)
        queue.report(lane, EpochsEnded(trial.id, [Epoch(reached, 0, 0, 0, 0)]))
        queue.lane_lost(lane, "died", "")
    assert isinstance(queue.poll()[0][-1], Failed)


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_node_that_fails_every_trial_gets_no_more(nodes):
    queue, _ = queue_of([WHOLE_GPU], 50, [Node(1, 1)] * nodes, max_concurrent=1)
    while not queue.bad_nodes():
        (lane,) = queue.open_lanes()
        queue.take(lane, "broken")
        queue.node_failed(lane, "CUDA failed", "")
    events, (lane,), ended = queue.poll()
    assert sum(isinstance(event, Failed) for event in events) == 2
    assert queue.take(lane, "broken") is None
    assert ended is None if nodes == 2 else "keep failing on 1 node: CUDA failed" in ended.error


def test_lanes_that_wait_for_a_node_give_up_when_others_have_taken_the_trials():
    queue, _ = queue_of([WHOLE_GPU], 3, [Node(1, 1)] * 8)
    working, *waiting = queue.open_lanes()
    assert [queue.should_keep_waiting(lane) for lane in waiting] == [True, True]
    queue.report(working, Finished(queue.take(working).id, None))
    queue.take(working)
    assert [queue.should_keep_waiting(lane) for lane in waiting] == [False, True]
    assert queue.open_lanes() == {}


def test_lanes_that_cannot_start_end_the_sweep_with_their_error():
    queue, _ = queue_of([WHOLE_GPU], 5, [Node(1, 1)])
    for _ in range(3):
        (lane,) = queue.poll()[1]
        queue.lane_lost(lane, "died", "ImportError: torch")
    assert "ImportError: torch" in queue.poll()[2].error


@given(
    st.lists(st.sampled_from([WHOLE_GPU, QUARTER_GPU, ResourceRequest(2, 0)]), min_size=1, max_size=4),
    st.randoms(),
    st.booleans(),
)
def test_in_any_order_of_events_each_trial_ends_once_and_the_splits_keep_together(requests, random, one_at_a_time):
    nodes = [Node(4, 1), Node(2, 1)]
    queue, tasks = queue_of(requests, 8, nodes, 1 if one_at_a_time else None, attempts=100)
    request_of = {task.trial.id: task.request for task in tasks}
    lanes, holding, endings, started = {}, {}, Counter(), set()
    for step in range(2000):
        events, new_lanes, ended = queue.poll()
        endings.update(event.trial_id for event in events if isinstance(event, Finished | Failed))
        started |= {event.trial_id for event in events if isinstance(event, Started)}
        if ended:
            break
        lanes |= new_lanes
        assert fit_together(lanes.values(), nodes)
        lane = list(lanes)[random.randrange(len(lanes))]
        if lane in holding and step < 60 and random.random() > 0.9:
            queue.lane_lost(lane, "died", "")
            del lanes[lane], holding[lane]
        elif lane in holding:
            queue.report(lane, Finished(holding.pop(lane).id, None))
        elif trial := queue.take(lane):
            holding[lane] = trial
            assert request_of[trial.id] == lanes[lane]
            left_behind = [
                task for task in tasks if task.trial.split < trial.split - 1 and task.trial.id not in started
            ]
            assert len(left_behind) <= len(lanes) - len(holding)
        else:
            del lanes[lane]
    assert (ended.error, endings) == (None, Counter(list(request_of)))


def test_the_time_left_is_estimated_for_each_architecture_separately():
    trials = [
        StoredTrial(trial_id=f"{name}{n}", dataset="d", architecture=name, method="m", split=n, rule="mode")
        for n in range(3)
        for name in ("quick", "slow")
    ]
    left = TimeLeft(trials, n_lanes=2)
    assert left.seconds(now=0) is None
    left.end(trials[0], 10)
    left.end(trials[1], 100)
    left.end(trials[2], 10)
    left.start(trials[3], now=100)
    assert left.seconds(now=130) == (10 + 100 + 100 - 30) / 2

import pytest

from analysis.errors import InputError
from analysis.stored_plan import StoredTrial
from orchestrator.lanes.layout import Node, lay_out
from orchestrator.lanes.messages import Failed, Layout, Request
from orchestrator.lanes.queue import TrialQueue
from orchestrator.progress import TimeLeft
from tests.support import trial_for

GB = 10**9


@pytest.mark.parametrize(
    ("request_", "nodes", "memory", "embedded", "expected"),
    [
        (Request(), [Node(2, 0)], 24 * GB, True, Layout(2, 1, 0)),
        (Request(), [Node(16, 0)], 16 * GB, True, Layout(4, 4, 0)),
        (Request(max_concurrent=1), [Node(8, 0)], 64 * GB, True, Layout(1, 8, 0)),
        (Request(), [Node(16, 2)], 64 * GB, True, Layout(2, 1, 1)),
        (Request(gpus=0), [Node(4, 2)], 64 * GB, True, Layout(4, 1, 0)),
        (Request(gpus=0.4), [Node(16, 2)], 64 * GB, True, Layout(4, 1, 0.4)),
        (Request(), [Node(0, 0), Node(8, 1), Node(8, 4)], 64 * GB, False, Layout(5, 1, 1)),
        (Request(), [Node(0, 0), Node(96, 0)], 6 * GB, False, Layout(4, 1, 0)),
    ],
)
def test_lanes_fill_the_hardware(request_, nodes, memory, embedded, expected):
    assert lay_out(request_, nodes, memory, embedded) == expected


def test_a_trial_that_fits_no_node_is_refused():
    with pytest.raises(InputError, match="largest node has 4"):
        lay_out(Request(cpus=6), [Node(4, 0), Node(4, 0)], 64 * GB, embedded=False)


def test_a_dead_lanes_trial_is_tried_three_times_and_the_others_go_on():
    deadly, other = trial_for(None, split=0), trial_for(None, split=1)
    queue = TrialQueue([deadly, other])
    for lane in "abc":
        assert queue.take(lane) == deadly
        assert queue.lane_died(lane, "killed")
    queue.report("a", Failed(deadly.id, "from a lane given up for dead", ""))
    assert (queue.take("a"), queue.take("d"), queue.take("e")) == (None, other, None)
    events, done = queue.drain()
    assert [(event.trial_id, event.traceback) for event in events if isinstance(event, Failed)] == [
        (deadly.id, "killed")
    ]
    assert not done


def test_time_left_knows_that_architectures_differ():
    trials = [
        StoredTrial(trial_id=f"{name}{n}", dataset="d", architecture=name, method="m", split=n, rule="mode")
        for n in range(3)
        for name in ("quick", "slow")
    ]
    left = TimeLeft(trials, lanes=2)
    assert left.seconds(now=0) is None
    left.end(trials[0], 10)
    left.end(trials[1], 100)
    left.end(trials[2], 10)
    left.start(trials[3], now=100)
    assert left.seconds(now=130) == (10 + 100 + 100 - 30) / 2

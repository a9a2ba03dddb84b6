"""What the host does with a round's events on their way to the driver."""

from itertools import groupby

from hypothesis import given
from hypothesis import strategies as st

from orchestrator.lanes.host import join_epochs
from orchestrator.lanes.messages import EpochsEnded, Notice, Requeued, Started, WaitingForNodes
from orchestrator.lanes.watches import NodeWatch


class Cluster:
    def __init__(self, limit):
        self.now, self.is_in_use, self.text = 0, False, None
        self.watch = NodeWatch(limit, lambda: self.is_in_use, lambda: self.text, lambda: self.now)

    def after(self, seconds, events=()):
        self.now += seconds
        return self.watch.look(list(events))


def test_each_change_in_the_autoscaler_is_told_once_and_the_last_failure_is_the_cause():
    cluster = Cluster(limit=60)
    cluster.text = "The set-up of a worker failed."
    assert cluster.after(10) == ([WaitingForNodes(cluster.text)], None)
    assert cluster.after(10) == ([], None)
    cluster.text = None
    assert cluster.after(39) == ([WaitingForNodes(None)], None)
    _, ended = cluster.after(5)
    assert "no worker has arrived in 60 s" in ended.error and "The set-up of a worker failed." in ended.error


def test_the_wait_starts_again_whenever_this_job_or_another_has_had_a_worker():
    cluster = Cluster(limit=60)
    cluster.is_in_use = True
    assert cluster.after(1000)[1] is None
    cluster.is_in_use = False
    assert cluster.after(50, [Started("quick")])[1] is None
    assert cluster.after(50)[1] is None
    assert "has no node with" in cluster.after(10)[1].error
    assert Cluster(limit=None).after(1e9)[1] is None


@given(st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from([EpochsEnded, EpochsEnded, Requeued, Notice]))))
def test_joining_epochs_keeps_each_trials_story_and_leaves_one_event_for_each_attempt(script):
    def build():
        return [
            kind(trial) if kind is Notice else kind(trial, [index] if kind is EpochsEnded else index)
            for index, (trial, kind) in enumerate(script)
        ]

    joined = join_epochs(events := build())
    assert events == build()
    for trial in "ab":
        expected = []
        for kind, run in groupby((each for each in events if getattr(each, "job_id", None) == trial), type):
            alike = list(run)
            expected += [EpochsEnded(trial, [each.epochs[0] for each in alike])] if kind is EpochsEnded else alike
        assert [each for each in joined if getattr(each, "job_id", None) == trial] == expected
    assert sum(isinstance(each, Notice) for each in joined) == sum(kind is Notice for _, kind in script)

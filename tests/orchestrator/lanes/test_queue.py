from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.lanes.jobs import Job, form_groups
from orchestrator.lanes.layout import compute_layout, fit_together
from orchestrator.lanes.messages import (
    EpochsEnded,
    Failed,
    Finished,
    Node,
    Pulse,
    Requeued,
    ResourceRequest,
    Started,
    WorkerFault,
)
from orchestrator.lanes.queue import MAX_UNDELIVERED_RESULTS, SECONDS_TO_LINGER, JobQueue, Process, Turn
from orchestrator.lanes.searches import join_searches
from trainables.outcome import Epoch

WHOLE_GPU, QUARTER_GPU = ResourceRequest(1, 1), ResourceRequest(1, 0.25)
DIED = WorkerFault("died", "killed")


class Rig:
    """A queue with one job for each request on each split. It plays the parts of the host and of Ray Train."""

    def __init__(self, requests, splits, nodes, max_concurrent=None, attempts=3, hold=False, max_group=1):
        self.jobs = [
            Job(f"{kind}/{split}", "", request, split, group_key=str(kind), max_group=max_group)
            for split in range(splits)
            for kind, request in enumerate(requests)
        ]
        self.now, self.events, self.ended, self.unplaced = 0, [], None, {}
        self.layout = compute_layout(requests, max_concurrent, nodes, 64e9, embedded=False)
        self.queue = JobQueue(attempts, lambda: self.now)
        self.queue.begin(self.jobs, self.layout, hold)

    def poll(self):
        events, self.unplaced, self.avoided, self.ended = self.queue.poll()
        self.events += events
        return list(self.unplaced)

    def start_pool(self, node="a", size=None):
        self.queue.place(lanes := self.poll()[:size], {node})
        return lanes

    def take(self, lane, node="a"):
        turn = self.queue.take(lane, node, 7)
        return turn[0] if isinstance(turn, list) and len(turn) == 1 else turn

    def finish(self, lane, job):
        self.queue.report(lane, Finished(job.id, None))

    def lose_pool(self, lanes, fault=DIED):
        assert not self.queue.workers_lost(lanes, dict.fromkeys(lanes, fault))
        self.queue.pool_ended(lanes, "")

    def ids(self, kind):
        self.poll()
        return [event.job_id for event in self.events if isinstance(event, kind)]


def test_a_job_whose_worker_dies_is_tried_three_times_while_its_neighbour_goes_on():
    rig = Rig([WHOLE_GPU], 3, [Node(2, 2)])
    unlucky, neighbour = pool = rig.start_pool()
    deadly, other, last = rig.jobs
    assert (rig.take(unlucky), rig.take(neighbour)) == (deadly, other)
    for following in (deadly, deadly, last):
        assert rig.queue.workers_lost(pool, {unlucky: DIED})
        rig.queue.report(unlucky, Failed(deadly.id, "from a worker that was considered lost", ""))
        assert rig.take(unlucky) == following
    assert (rig.ids(Requeued), rig.ids(Failed), rig.ids(Started).count(other.id)) == ([deadly.id] * 2, [deadly.id], 1)
    assert [event.traceback for event in rig.events if isinstance(event, Failed)] == ["killed"]


def test_an_attempt_that_reaches_a_later_epoch_restarts_the_count_of_attempts():
    rig = Rig([WHOLE_GPU], 1, [Node(1, 1)])
    for reached in (1, 2, 3, 4, 4, 4):
        assert rig.ids(Failed) == []
        (lane,) = rig.start_pool()
        rig.queue.report(lane, EpochsEnded(rig.take(lane).id, [Epoch(reached, 0, 0, 0, 0)]))
        rig.lose_pool([lane])
    assert len(rig.ids(Failed)) == 1


@pytest.mark.parametrize("after_a_loss", [True, False])
def test_a_pool_that_ends_costs_its_jobs_an_attempt_unless_another_worker_was_to_blame(after_a_loss):
    rig = Rig([WHOLE_GPU], 2, [Node(2, 2)], attempts=1)
    guilty, innocent = map(rig.take, pool := rig.start_pool())
    if after_a_loss:
        rig.queue.workers_lost(pool, {pool[0]: DIED})
    rig.queue.pool_ended(pool, "the controller failed")
    assert rig.ids(Failed) == [guilty.id] if after_a_loss else rig.ids(Failed) == [guilty.id, innocent.id]


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_node_that_fails_every_job_gets_no_more(nodes):
    rig = Rig([WHOLE_GPU], 50, [Node(1, 1)] * nodes, max_concurrent=1)
    while rig.poll() and not rig.avoided:
        rig.take(*(pool := rig.start_pool("broken")))
        rig.lose_pool(pool, WorkerFault("CUDA failed", "", "broken"))
    assert (len(rig.ids(Failed)), rig.avoided) == (2, {"broken"})
    assert rig.take(*rig.start_pool("broken")) is Turn.EXIT
    assert rig.ended is None if nodes == 2 else "keep failing on 1 node: CUDA failed" in rig.ended.error


def test_lanes_stop_waiting_for_a_node_when_others_have_taken_the_jobs():
    rig = Rig([WHOLE_GPU], 3, [Node(1, 1)] * 8)
    (working,) = rig.start_pool(size=1)
    assert (len(rig.poll()), rig.avoided) == (2, {"a"})
    rig.finish(working, rig.take(working))
    assert (len(rig.poll()), rig.avoided) == (1, set())
    rig.finish(working, rig.take(working))
    assert rig.poll() == []


def test_lanes_that_cannot_start_end_the_sweep_with_their_error():
    rig = Rig([WHOLE_GPU], 5, [Node(1, 1)])
    for _ in range(3):
        rig.lose_pool(rig.start_pool(), WorkerFault("died", "ImportError: torch"))
    assert rig.poll() == [] and "ImportError: torch" in rig.ended.error


def test_losing_the_hardware_to_another_sweep_is_no_failed_start():
    rig = Rig([WHOLE_GPU], 1, [Node(1, 1)])
    for _ in range(10):
        rig.queue.pool_ended(rig.start_pool(), None)
    assert (rig.take(*rig.start_pool()), rig.events, rig.ended) == (rig.jobs[0], [], None)


def test_an_idle_pool_serves_the_next_round_and_exits_together_if_none_comes():
    rig = Rig([WHOLE_GPU], 2, [Node(2, 2)])
    first, second = rig.start_pool()
    quick, slow = rig.take(first), rig.take(second)
    rig.finish(first, quick)
    rig.now += 10 * SECONDS_TO_LINGER
    assert rig.take(first) is Turn.WAIT
    rig.finish(second, slow)
    assert (rig.take(first), rig.poll(), rig.ended.error) == (Turn.WAIT, [], None)
    rig.queue.begin([quick], rig.layout)
    assert (rig.poll(), rig.take(second)) == ([], quick)
    rig.finish(second, quick)
    rig.now += SECONDS_TO_LINGER
    assert (rig.take(first), rig.take(second)) == (Turn.EXIT, Turn.EXIT)


def test_an_idle_pool_makes_way_at_once_for_jobs_of_another_kind():
    rig = Rig([QUARTER_GPU, WHOLE_GPU], 1, [Node(4, 1)])
    (lane,) = rig.start_pool()
    rig.finish(lane, rig.take(lane))
    assert rig.take(lane) is Turn.EXIT
    assert rig.take(*rig.start_pool()) == rig.jobs[1]


def test_no_lane_is_started_for_jobs_that_are_too_far_ahead_to_be_taken():
    rig = Rig([WHOLE_GPU, ResourceRequest(1, 0)], 30, [Node(8, 1)])
    assert sorted(lane.gpus for lane in rig.queue.poll().unplaced.values()) == [0, 0, 0, 1]


def test_lanes_start_for_held_jobs_but_take_only_those_that_are_released():
    rig = Rig([WHOLE_GPU], 3, [Node(2, 2)], hold=True)
    first, second = rig.start_pool()
    assert rig.take(first) is Turn.WAIT
    rig.queue.release(search := [rig.jobs[0].id])
    assert (rig.take(first), rig.take(second), rig.queue.have_ended(search)) == (rig.jobs[0], Turn.WAIT, False)
    rig.finish(first, rig.jobs[0])
    assert (rig.queue.have_ended(search), rig.poll(), rig.ended) == (True, [], None)


def test_a_stalled_worker_gets_no_other_job_before_it_is_killed():
    rig = Rig([WHOLE_GPU], 3, [Node(2, 2)])
    stalled, _ = map(rig.take, pool := rig.start_pool())
    assert rig.queue.give_up([Failed(stalled.id, "stalled", "")]) == [Process("a", 7)]
    rig.finish(pool[0], stalled)
    assert (rig.take(pool[0]), rig.queue.give_up([Failed(stalled.id, "stalled", "")])) == (Turn.WAIT, [])
    assert rig.queue.workers_lost(pool, {pool[0]: DIED})
    assert (rig.take(pool[0]), rig.ids(Failed | Finished | Requeued)) == (rig.jobs[2], [stalled.id])


def test_lanes_pause_while_results_wait_for_the_store():
    rig = Rig([WHOLE_GPU], 20, [Node(1, 1)])
    (lane,) = rig.start_pool()
    for _ in range(MAX_UNDELIVERED_RESULTS):
        rig.finish(lane, rig.take(lane))
    rig.now += 10 * SECONDS_TO_LINGER
    assert rig.take(lane) is Turn.WAIT
    rig.poll()
    assert rig.take(lane) == rig.jobs[MAX_UNDELIVERED_RESULTS]


@pytest.mark.parametrize("has_stalled", [False, True])
def test_a_lost_group_keeps_what_has_finished_and_costs_the_others_no_attempt(has_stalled):
    rig = Rig([WHOLE_GPU], 4, [Node(1, 1)], attempts=1, max_group=32)
    (lane,) = rig.start_pool()
    done, innocent, guilty, last = rig.take(lane)
    rig.finish(lane, done)
    rig.queue.report(lane, Pulse(done.id, 0, 1, ""))
    assert (rig.ids(Finished), rig.ids(Pulse)) == ([done.id], [innocent.id, guilty.id, last.id])
    for lost in ([innocent, guilty, last], [guilty]):
        if has_stalled:
            assert rig.queue.give_up([Failed(job.id, "stalled", "") for job in lost]) == [Process("a", 7)]
        rig.lose_pool([lane])
        (lane,) = rig.start_pool()
        rig.finish(lane, rig.take(lane))
        assert rig.take(lane) == (guilty if len(lost) > 1 else Turn.WAIT)
    assert (rig.ids(Finished), rig.ids(Failed)) == ([done.id, innocent.id, last.id], [guilty.id])
    assert (rig.ids(Requeued), rig.ended.error) == ([innocent.id, guilty.id, last.id], None)


@pytest.mark.parametrize("n_lanes", [1, 2])
def test_the_late_splits_of_lost_groups_do_not_wait_for_the_groups_behind_them(n_lanes):
    rig = Rig([WHOLE_GPU] * 3, 8, [Node(n_lanes, n_lanes)], max_group=4)
    lanes = rig.start_pool()
    for lane in lanes:
        rig.take(lane)
    rig.lose_pool(lanes)
    lanes = rig.start_pool()
    for lane in lanes * len(rig.jobs):
        for job in turn if isinstance(turn := rig.queue.take(lane, "a", 7), list) else ():
            rig.finish(lane, job)
        rig.poll()
    assert len(rig.ids(Finished)) == len(rig.jobs)


@given(st.lists(st.sampled_from(["a", "b", None]), min_size=1, max_size=150), st.integers(1, 40), st.integers(1, 32))
def test_groups_have_each_job_once_leave_no_lane_too_much_and_are_never_divided_by_tune(keys, n_lanes, most):
    jobs = [Job(str(n), "", WHOLE_GPU, 0, group_key=key, max_group=most) for n, key in enumerate(keys)]
    groups = form_groups(jobs, compute_layout([WHOLE_GPU], n_lanes, [Node(1, 1)] * 40, 64e9, embedded=False))
    assert Counter(job for group in groups for job in group) == Counter(jobs)
    limit = min(most, -(-len(jobs) // n_lanes))
    for key, count in Counter(keys).items():
        sizes = [len(group) for group in groups if {job.group_key for job in group} == {key}]
        assert sum(sizes) == count and max(sizes) <= limit and max(sizes) - min(sizes) <= 1
        assert len(sizes) == (-(-count // limit) if key else count)

    ids = [[job.id for job in group] for group in groups]
    joined = join_searches([[job.id for job in jobs[n : n + 3]] for n in range(0, len(jobs), 3)], ids, 2)
    assert sum(map(len, joined)) == len(jobs)
    assert all(sum(set(group) <= set(each) for each in joined) == 1 for group in ids)


KINDS = [WHOLE_GPU, QUARTER_GPU, ResourceRequest(2, 0), ResourceRequest(1, 1, workers=2)]


@given(st.lists(st.sampled_from(KINDS), min_size=1, max_size=4), st.randoms(use_true_random=True), st.booleans())
def test_in_any_order_of_events_each_job_ends_once_and_the_splits_keep_together(requests, random, one_at_a_time):
    """The clock stands still, so no pool is freed by having lingered."""
    nodes = [Node(4, 1), Node(2, 1)]
    rig = Rig(requests, 8, nodes, 1 if one_at_a_time else None, attempts=1000)
    lanes, pool_of, holding = {}, {}, {}
    for step in range(5000):
        if rig.poll() and (not lanes or random.random() < 0.5):
            kind = random.choice(list(rig.unplaced.values()))
            pool = [name for name, each in rig.unplaced.items() if each == kind][: random.randint(1, 4)]
            rig.queue.place(pool, {"a"})
            lanes, pool_of = lanes | dict.fromkeys(pool, kind), pool_of | dict.fromkeys(pool, pool)
        if rig.ended:
            break
        assert fit_together(lanes.values(), nodes)
        lane, pool_is_over = random.choice(list(lanes)), False
        if step < 60 and random.random() > 0.9 and lane in holding:
            del holding[lane]
            if pool_is_over := not rig.queue.workers_lost(pool_of[lane], {lane: DIED}):
                rig.queue.pool_ended(pool_of[lane], "")
        elif lane in holding:
            rig.finish(lane, holding.pop(lane))
        elif isinstance(job := rig.take(lane), Job):
            holding[lane], started = job, set(rig.ids(Started))
            assert rig.layout.resources[job.request] == lanes[lane]
            left_behind = [each for each in rig.jobs if each.split < job.split - 1 and each.id not in started]
            assert len(left_behind) <= len(lanes) + len(rig.unplaced) - len(holding)
        else:
            pool_is_over = job is Turn.EXIT
        for member in pool_of[lane] if pool_is_over else ():
            assert member not in holding
            del lanes[member]
    assert (rig.ended.error, Counter(rig.ids(Finished | Failed))) == (None, Counter(job.id for job in rig.jobs))

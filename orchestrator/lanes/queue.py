"""The queue of jobs, which also decides when lanes start and exit, and how often a job is tried.

`JobQueue` is a plain class that does not import Ray. The host runs it as a Ray actor, and the lanes call its methods.
Lanes are of one *kind* if they have the same resources.
"""

import bisect
import heapq
import itertools
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, NamedTuple

from analysis.errors import pluralize
from orchestrator.lanes.jobs import Job, form_groups
from orchestrator.lanes.layout import fit_together
from orchestrator.lanes.messages import (
    WORKER_DIED,
    Ended,
    EpochsEnded,
    Event,
    Failed,
    LaneResources,
    Layout,
    Notice,
    Pulse,
    Requeued,
    Started,
    Succeeded,
    WorkerFault,
)

# No new lane is started once this many starts in a row have failed for each lane that fits.
MAX_FAILED_STARTS_PER_LANE = 3
# Results contain the outputs for every image. When the store is slow, lanes wait so that they do not fill the memory.
MAX_UNDELIVERED_RESULTS = 8
# A lane can only do jobs that need its own resources, so some jobs can get ahead of others. A lane takes no job that is
# more than this many splits ahead of one that has no lane. Its pool then runs dry and frees the hardware. All cells so
# have about the same number of finished splits, and a report of an unfinished sweep is still balanced.
MAX_SPLITS_AHEAD = 1
SECONDS_TO_LINGER = 15  # An idle pool waits this long for the next round, unless other jobs need its hardware.
# A node is considered bad when this many different jobs fail on it and none finishes in between. It then gets no more
# jobs, because it would otherwise fail every job in the queue.
FAULTS_THAT_MARK_A_BAD_NODE = 3
MAX_BAD_NODES = 3  # The sweep stops when this many nodes are bad.


class Turn(Enum):
    """What a lane is told when it gets no job."""

    WAIT = "wait"
    EXIT = "exit"


class Process(NamedTuple):
    node: str
    pid: int


class Poll(NamedTuple):
    """What the queue tells the host."""

    events: list[Event]  # since the last poll
    unplaced: dict[str, LaneResources]  # the lanes that need a node, by name
    nodes_to_avoid: set[str]
    ended: Ended | None  # It is set if no job is left, or if none can be done.


@dataclass
class _Entry:
    """A group of jobs in the queue, with the history of its attempts."""

    position: int  # in its round
    split: int  # the first of the group that it was in when the round began
    jobs: list[Job]
    resources: LaneResources
    attempts: int = 0  # The count starts again from 1 whenever an attempt reaches a later epoch than any before it.
    furthest_epoch: int = 0

    @property
    def first(self) -> Job:
        return self.jobs[0]


@dataclass(eq=False)
class _Pool:
    nodes: set[str]
    is_starting: bool = True  # until one of its lanes has asked for a job
    last_busy: float = 0
    has_lost_a_worker: bool = False


@dataclass
class _Lane:
    resources: LaneResources
    pool: _Pool | None = None  # It is None while the lane waits for a node.
    process: Process | None = None  # It is None while the lane's worker starts.
    entry: _Entry | None = None
    is_being_killed: bool = False


@dataclass
class _Backlog:
    """The jobs that need one kind of lane. Lanes start for those that are held too, but cannot take them yet."""

    ready: deque[_Entry] = field(default_factory=deque)
    held: dict[str, _Entry] = field(default_factory=dict)  # by the id of the first job


class JobQueue:
    """Hands out jobs to lanes, which are known by their names, and collects the events that they report.

    A lane has at most one group of jobs at a time. If its worker dies, the unended ones go back into the queue.
    """

    def __init__(self, max_attempts: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._max_attempts, self._clock = max_attempts, clock
        self._layout = Layout({}, {}, 0, None)
        self._backlogs: defaultdict[LaneResources, _Backlog] = defaultdict(_Backlog)
        self._unended: set[str] = set()  # job ids
        self._lanes: dict[str, _Lane] = {}
        self._lane_numbers = itertools.count(1)
        self._failed_starts: list[str] = []  # their tracebacks, since a lane last started successfully
        self._faults_by_node: defaultdict[str, set[str]] = defaultdict(set)  # job ids, since the node's last success
        self._hardware: dict[str, Any] = {}  # each pool's placement group, by the name of its first lane
        self._bad_nodes: set[str] = set()
        self._fatal_error: str | None = None
        self._events: list[Event] = []
        self._n_undelivered = 0

    # The host and Ray Tune call these methods.

    def begin(self, jobs: list[Job], layout: Layout, hold: bool = False) -> list[list[str]]:
        """Replace the waiting jobs by a new round, and return the ids in each of its groups.

        With `hold`, a group can be taken only after the `release` of its first job.
        """
        self._layout, self._unended = layout, {job.id for job in jobs}
        self._backlogs.clear()
        for position, group in enumerate(groups := form_groups(jobs, layout)):
            resources = layout.resources[group[0].request]
            self._backlogs[resources].held[group[0].id] = _Entry(position, group[0].split, group, resources)
        if not hold:
            self.release([job.id for job in jobs])
        return [[job.id for job in group] for group in groups]

    def release(self, job_ids: list[str]) -> None:
        for backlog in self._backlogs.values():
            backlog.ready.extend(backlog.held.pop(job_id) for job_id in job_ids if job_id in backlog.held)

    def have_ended(self, job_ids: list[str]) -> bool:
        return self._unended.isdisjoint(job_ids)

    def poll(self) -> Poll:
        self._close_surplus_lanes()
        self._open_lanes()
        events, self._events, self._n_undelivered = self._events, [], 0
        ended = None
        if not self._unended:
            ended = Ended()
        elif self._fatal_error:
            ended = Ended(self._fatal_error)
        elif not self._lanes:
            ended = Ended(f"no worker could be started. The last one ended with:\n{self._failed_starts[-1]}")
        # A pool that is starting has yet to reserve its nodes, and other lanes must not take them meanwhile.
        starting = [lane.pool.nodes for lane in self._lanes.values() if lane.pool and lane.pool.is_starting]
        unplaced = {name: lane.resources for name, lane in self._lanes.items() if lane.pool is None}
        return Poll(events, unplaced, self._bad_nodes.union(*starting), ended)

    def place(self, names: list[str], nodes: set[str]) -> None:
        """Note that these lanes are about to start as one pool."""
        pool = _Pool(nodes)
        for name in names:
            self._lanes[name].pool = pool

    def give_up(self, failures: list[Failed]) -> list[Process]:
        """Fail the jobs that have stalled, unless they have ended meanwhile. Return the processes to kill."""
        stalled, processes = {failure.job_id: failure for failure in failures}, []
        for lane in self._lanes.values():
            if (entry := lane.entry) and lane.process and any(job.id in stalled for job in self._unended_of(entry)):
                if len(entry.jobs) > 1:
                    self._break_up(entry, "it and the trials that were trained with it made no progress")
                else:
                    self._end(stalled[entry.first.id])
                lane.entry, lane.is_being_killed = None, True
                processes.append(lane.process)
        return processes

    def close(self) -> list[Process]:
        """Make every lane exit. Return the processes that are busy, and so have to be killed."""
        lanes, self._lanes = self._lanes, {}
        return [lane.process for lane in lanes.values() if lane.entry and lane.process]

    # The lanes call these methods.

    def take(self, name: str, node: str, pid: int) -> list[Job] | Turn:
        """Give the lane its next group of jobs, or tell it to wait or to exit."""
        if (lane := self._lanes.get(name)) is None or lane.pool is None:
            return Turn.EXIT
        pool, is_backed_up = lane.pool, self._n_undelivered >= MAX_UNDELIVERED_RESULTS
        if lane.process is None:
            lane.process, pool.is_starting, pool.last_busy = Process(node, pid), False, self._clock()
            self._failed_starts.clear()
        if lane.is_being_killed or is_backed_up:
            return Turn.WAIT
        if pool.nodes & self._bad_nodes:
            del self._lanes[name]
            return Turn.EXIT
        if (ready := self._backlogs[lane.resources].ready) and not self._is_too_far_ahead(ready[0]):
            lane.entry = ready.popleft()
            lane.entry.attempts += 1
            self._events += [Started(job.id) for job in lane.entry.jobs]
            return lane.entry.jobs
        # Ray Train holds a pool's hardware until its last worker has ended, so its lanes wait and exit together.
        members = {name: each for name, each in self._lanes.items() if each.pool is pool}
        has_lingered = self._clock() - pool.last_busy >= SECONDS_TO_LINGER
        if any(each.entry for each in members.values()) or not (has_lingered or self._others_wait(lane.resources)):
            return Turn.WAIT
        for member in members:
            del self._lanes[member]
        return Turn.EXIT

    def report(self, name: str, event: Event) -> None:
        """Accept an event from a lane, and keep it until the host's next poll."""
        if (lane := self._lanes.get(name)) is None or (entry := lane.entry) is None:
            return  # This lane was considered lost, so its job may belong to another lane now.
        assert lane.pool is not None
        if isinstance(event, Pulse):  # A worker's progress counts for its whole group.
            self._events += [replace(event, job_id=job.id) for job in self._unended_of(entry)]
            return
        if not isinstance(event, Succeeded | Failed):
            self._events.append(event)
            if isinstance(event, EpochsEnded) and event.epochs[-1].number > entry.furthest_epoch:
                entry.attempts, entry.furthest_epoch = 1, event.epochs[-1].number
            return
        self._end(event)
        lane.entry, lane.pool.last_busy = entry if self._unended_of(entry) else None, self._clock()
        for node in lane.pool.nodes if isinstance(event, Succeeded) else ():
            self._faults_by_node.pop(node, None)

    # Ray Train's controllers call these methods, and the threads that wait for them.

    def workers_lost(self, names: list[str], faults: dict[str, WorkerFault]) -> bool:
        """Take the faults of some of a pool's lanes. Return whether to replace their workers, or else end the pool."""
        lanes = {name: self._lanes[name] for name in names if name in self._lanes}
        for name in faults.keys() & lanes.keys():
            self._lose_worker(lanes[name], faults[name])
        return any(lane.process for lane in lanes.values())

    def note_hardware(self, names: list[str], placement_group: Any) -> None:
        self._hardware[names[0]] = placement_group

    def pool_ended(self, names: list[str], traceback: str | None) -> Any:
        """Forget a pool's lanes, take back their jobs, and return its placement group if that was noted.

        `traceback` is None unless the pool has failed.
        """
        lanes = [self._lanes.pop(name) for name in names if name in self._lanes]
        # If Ray Train gave up the pool because of a lost worker, that loss has been counted already.
        is_excused = traceback is None or any(lane.pool and lane.pool.has_lost_a_worker for lane in lanes)
        for lane in lanes:
            if lane.entry and is_excused:
                lane.entry.attempts -= 1
            if lane.entry or not is_excused:
                self._lose_worker(lane, WorkerFault(WORKER_DIED, traceback or ""))
        return self._hardware.pop(names[0], None)

    def _lose_worker(self, lane: _Lane, fault: WorkerFault) -> None:
        """Apply the one rule for retries: the lane's job goes back into the queue, unless it has no attempts left."""
        assert lane.pool is not None
        if lane.process is None:
            self._failed_starts.append(fault.traceback)
            self._events.append(Notice("A worker was lost before it took a trial. Starting another."))
        entry, lane.entry, lane.process, lane.is_being_killed = lane.entry, None, None, False
        lane.pool.has_lost_a_worker = True
        if entry is None:
            return
        if fault.node is not None:
            self._blame(fault.node, entry, fault.reason)
        if len(entry.jobs) > 1:
            self._break_up(entry, fault.reason)
        elif entry.attempts < self._max_attempts:
            self._requeue(entry, fault.reason)
        else:
            limit = f"gave up after {pluralize(entry.attempts, 'attempt')}; the limit is `resources.attempts`"
            self._end(Failed(entry.first.id, f"{fault.reason} ({limit})", fault.traceback))

    def _break_up(self, group: _Entry, reason: str) -> None:
        """Try each unended job again alone, with all its attempts. Any one of them may be to blame, or their number."""
        for job in self._unended_of(group):
            self._requeue(_Entry(group.position, group.split, [job], group.resources), reason)

    def _requeue(self, entry: _Entry, reason: str) -> None:
        """Put a job back in its place. At the front it could be too far ahead of those behind it, and block them."""
        ready = self._backlogs[entry.resources].ready
        bisect.insort(ready, entry, key=lambda each: (each.position, each.first.split))
        self._events.append(Requeued(entry.first.id, reason))

    def _unended_of(self, entry: _Entry) -> list[Job]:
        return [job for job in entry.jobs if job.id in self._unended]

    def _blame(self, node: str, entry: _Entry, reason: str) -> None:
        self._faults_by_node[node].add(entry.first.id)
        if node in self._bad_nodes or len(self._faults_by_node[node]) < FAULTS_THAT_MARK_A_BAD_NODE:
            return
        self._bad_nodes.add(node)
        self._events.append(Notice(f"Warning: the node {node} keeps failing and gets no more trials: {reason}"))
        one_worker = entry.resources._replace(workers=1)
        suitable = [each for each in self._layout.nodes or [] if fit_together([one_worker], [each])]
        is_none_left = suitable and not fit_together([entry.resources], suitable[len(self._bad_nodes) :])
        if is_none_left or len(self._bad_nodes) >= MAX_BAD_NODES:
            self._fatal_error = f"trials keep failing on {pluralize(len(self._bad_nodes), 'node')}: {reason}"

    def _end(self, event: Succeeded | Failed) -> None:
        self._events.append(event)
        self._unended.discard(event.job_id)
        self._n_undelivered += 1

    def _open_lanes(self) -> None:
        """Give a lane to each job that has none, in order, until the next lane would not fit on the hardware."""
        layout = self._layout
        if len(self._failed_starts) >= MAX_FAILED_STARTS_PER_LANE * max(layout.capacity.values(), default=0):
            return
        while len(self._lanes) < layout.max_lanes:
            entry = next(self._jobs_without_a_lane(self._kinds_with_room()), None)
            if entry is None or self._is_too_far_ahead(entry):
                return
            all_lanes = [*(lane.resources for lane in self._lanes.values()), entry.resources]
            if layout.nodes and not fit_together(all_lanes, layout.nodes):
                return
            self._lanes[f"lane-{next(self._lane_numbers)}"] = _Lane(entry.resources)

    def _close_surplus_lanes(self) -> None:
        """Forget the lanes that wait for a node in vain. The autoscaler would start nodes that have nothing to do."""
        n_idle = self._count_idle_lanes()
        for name, lane in reversed(list(self._lanes.items())):
            backlog = self._backlogs[lane.resources]
            if lane.pool is None and n_idle[lane.resources] > len(backlog.ready) + len(backlog.held):
                n_idle[lane.resources] -= 1
                del self._lanes[name]

    def _is_too_far_ahead(self, entry: _Entry) -> bool:
        earliest = next(self._jobs_without_a_lane(self._backlogs), entry)
        return entry.split > earliest.split + MAX_SPLITS_AHEAD

    def _others_wait(self, own_kind: LaneResources) -> bool:
        """Return whether jobs of another kind are ready, and would get a lane or a node if hardware were freed."""
        kinds = {lane.resources for lane in self._lanes.values() if lane.pool is None}
        kinds |= {entry.resources for entry in itertools.islice(self._jobs_without_a_lane(self._kinds_with_room()), 1)}
        return any(self._backlogs[kind].ready for kind in kinds - {own_kind})

    def _kinds_with_room(self) -> set[LaneResources]:
        n_lanes = Counter(lane.resources for lane in self._lanes.values())
        return {kind for kind, most in self._layout.capacity.items() if n_lanes[kind] < most}

    def _count_idle_lanes(self) -> Counter[LaneResources]:
        return Counter(lane.resources for lane in self._lanes.values() if lane.entry is None)

    def _jobs_without_a_lane(self, kinds: Container[LaneResources]) -> Iterator[_Entry]:
        """Iterate over the jobs of these kinds that no idle lane is about to take, in their round's order."""
        n_idle = self._count_idle_lanes()
        remaining = [
            itertools.islice(itertools.chain(backlog.ready, backlog.held.values()), n_idle[kind], None)
            for kind, backlog in self._backlogs.items()
            if kind in kinds
        ]
        return heapq.merge(*remaining, key=lambda entry: entry.position)

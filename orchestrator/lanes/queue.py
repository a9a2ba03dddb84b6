"""The queue of trials, which also decides when lanes start and exit.

`TrialQueue` is a plain class that does not import Ray. The host runs it as a Ray actor, and the lanes call its methods.
"""

import heapq
import uuid
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from analysis.errors import pluralize
from orchestrator.lanes.layout import fit_together
from orchestrator.lanes.messages import (
    Ended,
    EpochsEnded,
    Event,
    Failed,
    LaneResources,
    Layout,
    Notice,
    Requeued,
    Started,
    Succeeded,
    Task,
)
from trainables.features.feature_set import Shard
from trainables.trial import Trial

# No new lane is started once this many starts in a row have failed for each lane that fits.
MAX_FAILED_STARTS_PER_LANE = 3
# Results contain the outputs for every image. When the store is slow, lanes wait so that they do not fill the memory.
MAX_UNDELIVERED_RESULTS = 8
# A lane can only train trials that need its own resources, so some trials can get ahead of others. A lane exits if its
# next trial is more than this many splits ahead of a trial that has no lane, which frees the hardware for that trial.
# All cells then have about the same number of finished splits, so a report of an unfinished sweep is still balanced.
MAX_SPLITS_AHEAD = 1
# A node is considered bad when this many different trials fail on it and none finishes in between. It then gets no more
# trials, because it would otherwise fail every trial in the queue.
FAULTS_THAT_MARK_A_BAD_NODE = 3
MAX_BAD_NODES = 3  # The sweep stops when this many nodes are bad.


class _Entry(NamedTuple):
    """A trial in the queue, with the history of its attempts."""

    position: int  # in the job's list of tasks
    trial: Trial | Shard
    resources: LaneResources
    attempts: int = 0  # The count starts again from 1 whenever an attempt reaches a later epoch than any before it.
    furthest_epoch: int = 0
    node: str = ""  # the id of the node of its latest attempt


class TrialQueue:
    """Hands out trials to lanes, which are known by their names, and collects the events that they report.

    A lane has at most one trial at a time. If the lane dies, that trial goes back into the queue.
    """

    def __init__(self, tasks: list[Task], layout: Layout, max_attempts: int) -> None:
        self._layout, self._max_attempts = layout, max_attempts
        self._waiting: defaultdict[LaneResources, deque[_Entry]] = defaultdict(deque)
        for position, (trial, request) in enumerate(tasks):
            self._waiting[layout.resources[request]].append(_Entry(position, trial, layout.resources[request]))
        self._lanes: dict[str, LaneResources] = {}  # by lane name, including lanes that are still starting
        self._running: dict[str, _Entry] = {}  # by lane name
        self._failed_starts: list[str] = []  # their tracebacks, since a lane last started successfully
        self._faults_by_node: defaultdict[str, set[str]] = defaultdict(set)  # trial ids, since the node's last success
        self._bad_nodes: list[str] = []
        self._fatal_error: str | None = None
        self._events: list[Event] = []

    def open_lanes(self) -> dict[str, LaneResources]:
        """Register the lanes that should start now, and return their resources by name.

        Waiting trials that have no lane get one each, in order, until the next lane would not fit on the hardware.
        """
        new_lanes: dict[str, LaneResources] = {}
        if len(self._failed_starts) >= MAX_FAILED_STARTS_PER_LANE * max(self._layout.capacity.values()):
            return new_lanes
        for entry in islice(self._trials_without_a_lane(), self._layout.max_lanes - len(self._lanes)):
            all_lanes = [*self._lanes.values(), *new_lanes.values(), entry.resources]
            if self._layout.nodes is not None and not fit_together(all_lanes, self._layout.nodes):
                break
            # The name is random because Ray Train would resume an earlier run that had the same name.
            new_lanes[f"lane-{uuid.uuid4().hex[:12]}"] = entry.resources
        self._lanes |= new_lanes
        return new_lanes

    def should_keep_waiting(self, lane: str) -> bool:
        """Return whether a lane that is still waiting for a node is needed. If it is not, the queue forgets it."""
        if (resources := self._lanes.get(lane)) and self._count_idle_lanes()[resources] > len(self._waiting[resources]):
            del self._lanes[lane]
        return lane in self._lanes

    def take(self, lane: str, node: str = "") -> Trial | Shard | None:
        """Give the lane its next trial, or return None if the lane should exit."""
        if (resources := self._lanes.get(lane)) is None:
            return None
        self._failed_starts.clear()
        waiting, earliest = self._waiting[resources], next(self._trials_without_a_lane(), None)
        is_too_far_ahead = waiting and earliest and waiting[0].trial.split > earliest.trial.split + MAX_SPLITS_AHEAD
        if not waiting or is_too_far_ahead or node in self._bad_nodes:
            del self._lanes[lane]
            return None
        entry = waiting.popleft()
        self._running[lane] = entry._replace(attempts=entry.attempts + 1, node=node)
        self._events.append(Started(entry.trial.id))
        return entry.trial

    def is_backed_up(self) -> bool:
        """Return whether so many results await the host that lanes should not take another trial yet."""
        return sum(isinstance(event, Succeeded) for event in self._events) >= MAX_UNDELIVERED_RESULTS

    def report(self, lane: str, event: Event) -> None:
        """Accept an event from a lane, and keep it until the host's next poll."""
        if lane not in self._running:
            return  # This lane was considered lost, so its trial may belong to another lane now.
        self._events.append(event)
        if isinstance(event, EpochsEnded) and event.epochs[-1].number > self._running[lane].furthest_epoch:
            self._running[lane] = self._running[lane]._replace(attempts=1, furthest_epoch=event.epochs[-1].number)
        if isinstance(event, Succeeded):
            self._faults_by_node.pop(self._running[lane].node, None)
        if isinstance(event, Succeeded | Failed):
            del self._running[lane]

    def node_failed(self, lane: str, reason: str, traceback: str) -> None:
        """Handle a lane lost to a fault that its node may have caused, such as a broken GPU or a full disk."""
        if (entry := self._running.get(lane)) and entry.node not in self._bad_nodes:
            self._faults_by_node[entry.node].add(entry.trial.id)
            if len(self._faults_by_node[entry.node]) >= FAULTS_THAT_MARK_A_BAD_NODE:
                self._bad_nodes.append(entry.node)
                self._events.append(
                    Notice(f"Warning: the node {entry.node} keeps failing and gets no more trials: {reason}")
                )
                suitable = [node for node in self._layout.nodes or [] if fit_together([entry.resources], [node])]
                if len(self._bad_nodes) >= min(len(suitable) or MAX_BAD_NODES, MAX_BAD_NODES):
                    self._fatal_error = f"trials keep failing on {pluralize(len(self._bad_nodes), 'node')}: {reason}"
        self.lane_lost(lane, reason, traceback)

    def give_up(self, failure: Failed) -> bool:
        """Fail a trial that has stalled, and forget its lane. Return False if the trial has ended meanwhile."""
        for lane, entry in self._running.items():
            if entry.trial.id == failure.trial_id:
                del self._running[lane], self._lanes[lane]
                self._events.append(failure)
                return True
        return False

    def bad_nodes(self) -> list[str]:
        """Return the ids of the nodes that get no more trials."""
        return self._bad_nodes

    def lane_lost(self, lane: str, reason: str, traceback: str) -> None:
        """Forget a lane that has died. Its trial goes back into the queue, or fails if it has no attempts left."""
        if self._lanes.pop(lane, None) is None:
            return
        if (entry := self._running.pop(lane, None)) is None:
            self._failed_starts.append(traceback)
            self._events.append(Notice("A worker was lost before it took a trial. Starting another."))
        elif entry.attempts < self._max_attempts:
            self._waiting[entry.resources].appendleft(entry)
            self._events.append(Requeued(entry.trial.id, reason))
        else:
            error = (
                f"{reason} (gave up after {pluralize(entry.attempts, 'attempt')}; the limit is `resources.attempts`)"
            )
            self._events.append(Failed(entry.trial.id, error, traceback))

    def poll(self) -> tuple[list[Event], dict[str, LaneResources], Ended | None]:
        """Return the events since the last poll, the lanes to start now, and `Ended` if the job is over."""
        events, self._events = self._events, []
        new_lanes, ended = self.open_lanes(), None
        if not self._running and not any(self._waiting.values()):
            ended = Ended()
        elif self._fatal_error:
            ended = Ended(self._fatal_error)
        elif not self._lanes:
            ended = Ended(f"no worker could be started. The last one ended with:\n{self._failed_starts[-1]}")
        return events, new_lanes, ended

    def _count_idle_lanes(self) -> Counter[LaneResources]:
        return Counter(resources for lane, resources in self._lanes.items() if lane not in self._running)

    def _trials_without_a_lane(self) -> Iterator[_Entry]:
        """Iterate over the waiting trials that no idle lane is about to take, in the job's order."""
        n_idle = self._count_idle_lanes()
        remaining = [islice(entries, n_idle[resources], None) for resources, entries in self._waiting.items()]
        return heapq.merge(*remaining, key=lambda entry: entry.position)

"""The queue of trials, which also decides what lanes there should be. A plain class that the host runs as an actor."""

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
    EpochEnded,
    Event,
    Failed,
    Finished,
    LaneResources,
    Layout,
    Notice,
    Requeued,
    Started,
    Task,
)
from trainables.trial import Trial

MOST_FAILED_STARTS = 3  # in a row, for each lane
# Results hold weights, so lanes wait instead of piling them up behind a slow store.
MOST_UNDELIVERED_RESULTS = 8
# A lane that gets further ahead of trials of another shape gives up its place, so a partial report stays balanced.
MOST_SPLITS_AHEAD = 1
# A node on which this many different trials fail, and none finishes, is itself at fault. It would fail the whole queue.
TRIALS_THAT_CONDEMN_A_NODE = 3
MOST_BAD_NODES = 3


class _Entry(NamedTuple):
    place: int
    trial: Trial
    shape: LaneResources
    attempts: int = 0  # since one last got further than those before it
    furthest_epoch: int = 0


class TrialQueue:
    """Each lane holds a lease on at most one trial, which goes back into the queue if the lane dies."""

    def __init__(self, tasks: list[Task], layout: Layout, attempts: int) -> None:
        self._layout, self._most_attempts = layout, attempts
        self._waiting: defaultdict[LaneResources, deque[_Entry]] = defaultdict(deque)
        for place, (trial, request) in enumerate(tasks):
            self._waiting[layout.shapes[request]].append(_Entry(place, trial, layout.shapes[request]))
        self._lanes: dict[str, LaneResources] = {}
        self._leases: dict[str, _Entry] = {}
        self._failed_starts: list[str] = []
        self._node_of: dict[str, str] = {}  # by lane
        self._faults_by_node: defaultdict[str, set[str]] = defaultdict(set)  # trial ids, since the last success
        self._bad_nodes: list[str] = []
        self._verdict: str | None = None
        self._events: list[Event] = []

    def open_lanes(self) -> dict[str, LaneResources]:
        """The lanes to start now, by name: one for each trial in turn, until the next one does not fit."""
        opened: dict[str, LaneResources] = {}
        if len(self._failed_starts) >= MOST_FAILED_STARTS * max(self._layout.room.values()):
            return opened
        for entry in islice(self._unserved(), self._layout.most_lanes - len(self._lanes)):
            shapes = [*self._lanes.values(), *opened.values(), entry.shape]
            if self._layout.nodes is not None and not fit_together(shapes, self._layout.nodes):
                break
            opened[f"lane-{uuid.uuid4().hex[:12]}"] = entry.shape  # Ray Train would resume a run whose name it has seen
        self._lanes |= opened
        return opened

    def keep_waiting(self, lane: str) -> bool:
        """Whether a lane that has no node yet is still needed."""
        if (shape := self._lanes.get(lane)) and self._idle_lanes()[shape] > len(self._waiting[shape]):
            del self._lanes[lane]
        return lane in self._lanes

    def take(self, lane: str, node: str = "") -> Trial | None:
        """The next trial, or None if the lane should exit."""
        if (shape := self._lanes.get(lane)) is None:
            return None
        self._failed_starts.clear()
        waiting, behind = self._waiting[shape], next(self._unserved(), None)
        is_ahead = waiting and behind and waiting[0].trial.split > behind.trial.split + MOST_SPLITS_AHEAD
        if not waiting or is_ahead or node in self._bad_nodes:
            del self._lanes[lane]
            return None
        self._node_of[lane] = node
        entry = waiting.popleft()
        self._leases[lane] = entry._replace(attempts=entry.attempts + 1)
        self._events.append(Started(entry.trial.id))
        return entry.trial

    def is_backed_up(self) -> bool:
        return sum(isinstance(event, Finished) for event in self._events) >= MOST_UNDELIVERED_RESULTS

    def report(self, lane: str, event: Event) -> None:
        if lane not in self._leases:
            return  # given up for dead; its trial belongs to another lane now
        self._events.append(event)
        if isinstance(event, EpochEnded) and event.epoch.number > self._leases[lane].furthest_epoch:
            self._leases[lane] = self._leases[lane]._replace(attempts=1, furthest_epoch=event.epoch.number)
        if isinstance(event, Finished):
            self._faults_by_node.pop(self._node_of[lane], None)
        if isinstance(event, Finished | Failed):
            del self._leases[lane], self._node_of[lane]

    def node_failed(self, lane: str, reason: str, traceback: str) -> None:
        """For a fault that may be the node's and not the trial's, such as a broken GPU or a full disk."""
        if (entry := self._leases.get(lane)) and (node := self._node_of[lane]) not in self._bad_nodes:
            self._faults_by_node[node].add(entry.trial.id)
            if len(self._faults_by_node[node]) >= TRIALS_THAT_CONDEMN_A_NODE:
                self._bad_nodes.append(node)
                self._events.append(Notice(f"Warning: no more trials go to the node {node}: {reason}"))
                able = [each for each in self._layout.nodes or [] if fit_together([entry.shape], [each])]
                if len(self._bad_nodes) >= min(len(able) or MOST_BAD_NODES, MOST_BAD_NODES):
                    self._verdict = f"trials keep failing on {pluralize(len(self._bad_nodes), 'node')}: {reason}"
        self.lane_lost(lane, reason, traceback)

    def bad_nodes(self) -> list[str]:
        return self._bad_nodes

    def lane_lost(self, lane: str, reason: str, traceback: str) -> None:
        if self._lanes.pop(lane, None) is None:
            return
        if (entry := self._leases.pop(lane, None)) is None:
            self._failed_starts.append(traceback)
            self._events.append(Notice("A worker was lost before it took a trial. Starting another."))
        elif entry.attempts < self._most_attempts:
            self._waiting[entry.shape].appendleft(entry)
            self._events.append(Requeued(entry.trial.id, reason))
        else:
            error = f"{reason} (gave up after {pluralize(entry.attempts, 'attempt')}: `resources.attempts`)"
            self._events.append(Failed(entry.trial.id, error, traceback))

    def turn(self) -> tuple[list[Event], dict[str, LaneResources], Ended | None]:
        """For the host: the events since the last turn, the lanes to start, and whether all is over."""
        events, self._events = self._events, []
        opened, ended = self.open_lanes(), None
        if not self._leases and not any(self._waiting.values()):
            ended = Ended()
        elif self._verdict:
            ended = Ended(self._verdict)
        elif not self._lanes:
            ended = Ended(f"no worker could be started. The last one ended with:\n{self._failed_starts[-1]}")
        return events, opened, ended

    def _idle_lanes(self) -> Counter[LaneResources]:
        return Counter(shape for lane, shape in self._lanes.items() if lane not in self._leases)

    def _unserved(self) -> Iterator[_Entry]:
        """The waiting trials that no idle lane is about to take, in order."""
        idle = self._idle_lanes()
        rests = [islice(entries, idle[shape], None) for shape, entries in self._waiting.items()]
        return heapq.merge(*rests, key=lambda entry: entry.place)

"""The queue of trials. A plain class, which the host runs as a Ray actor."""

from collections import Counter, deque

from orchestrator.lanes.messages import Failed, Finished, Started, TrialEvent
from trainables.trial import Trial

MOST_ATTEMPTS = 3
# Results hold weights, so lanes wait instead of piling them up behind a slow store.
MOST_UNDELIVERED_RESULTS = 8


class TrialQueue:
    """Each lane holds a lease on at most one trial, which goes back into the queue if the lane dies."""

    def __init__(self, trials: list[Trial]) -> None:
        self._waiting = deque(trials)
        self._leases: dict[str, Trial] = {}
        self._dead_lanes: set[str] = set()
        self._attempts: Counter[str] = Counter()
        self._events: list[TrialEvent] = []

    def take(self, lane: str) -> Trial | None:
        """The next trial, or None if the lane should exit."""
        if not self._waiting or lane in self._dead_lanes:
            return None
        trial = self._leases[lane] = self._waiting.popleft()
        self._attempts[trial.id] += 1
        self._events.append(Started(trial.id))
        return trial

    def is_backed_up(self) -> bool:
        return sum(isinstance(event, Finished) for event in self._events) >= MOST_UNDELIVERED_RESULTS

    def report(self, lane: str, event: TrialEvent) -> None:
        if lane not in self._leases:
            return  # given up for dead; its trial belongs to another lane now
        self._events.append(event)
        if isinstance(event, Finished | Failed):
            del self._leases[lane]

    def lane_died(self, lane: str, cause: str) -> bool:
        """Whether the lane died in a trial, as opposed to before it could take one."""
        self._dead_lanes.add(lane)
        trial = self._leases.pop(lane, None)
        if trial is None:
            return False
        if self._attempts[trial.id] < MOST_ATTEMPTS:
            self._waiting.appendleft(trial)
        else:
            error = f"its worker died {MOST_ATTEMPTS} times, perhaps for lack of memory"
            self._events.append(Failed(trial.id, error, cause))
        return True

    def drain(self) -> tuple[list[TrialEvent], bool]:
        """The events since the last call, and whether every trial has ended."""
        events, self._events = self._events, []
        return events, not self._waiting and not self._leases

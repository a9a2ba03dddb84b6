"""Say what a cluster's autoscaler is waiting for, and end a round for which no worker arrives."""

import time
from collections.abc import Callable

from orchestrator.console import format_duration
from orchestrator.lanes.messages import Ended, Event, Started, WaitingForNodes

SECONDS_BETWEEN_LOOKS = 5


class NodeWatch:
    """A round ends once the cluster has run nothing for `limit` seconds, or never if that is None.

    A sweep that waits for another's workers therefore goes on waiting. `is_in_use` says whether any has a worker.
    `describe` says what the autoscaler is waiting for, or returns None.
    """

    def __init__(
        self,
        limit: float | None,
        is_in_use: Callable[[], bool],
        describe: Callable[[], str | None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._limit, self._is_in_use, self._describe, self._clock = limit, is_in_use, describe, clock
        self._last_look = self._last_in_use = clock()
        self._text: str | None = None
        self._last_cause: str | None = None

    def look(self, events: list[Event]) -> tuple[list[Event], Ended | None]:
        """Take the newest events. Return them with any news of the autoscaler, and `Ended` if the wait is over."""
        now = self._clock()
        if any(isinstance(event, Started) for event in events):  # A quick trial can come and go between two looks.
            self._last_in_use = now
        if now - self._last_look < SECONDS_BETWEEN_LOOKS:
            return events, None
        self._last_look = now
        if (text := self._describe()) != self._text:
            events = [*events, WaitingForNodes(text)]
        self._text, self._last_cause = text, text or self._last_cause
        if self._is_in_use():
            self._last_in_use, self._last_cause = now, None
        if self._limit is None or now - self._last_in_use < self._limit:
            return events, None
        cause = self._last_cause or "The cluster has no node with the CPUs and GPUs that a trial needs."
        return events, Ended(
            f"no worker has arrived in {format_duration(self._limit)}, so the sweep stops and asks for no more nodes. "
            f"{cause}\nFinished trials are safe. Mend the cause, or raise `resources.worker_wait_seconds`, and start "
            "the sweep again."
        )

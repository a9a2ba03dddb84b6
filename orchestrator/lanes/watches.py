"""The host's two watches: for a job that is stuck, and for a cluster to which no worker comes.

A job's worker sends pulses, which tell stuck from slow. The host keeps the time, because a worker that has been
stopped, or is stuck in native code, can do nothing itself.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from orchestrator.console import format_duration
from orchestrator.lanes.messages import (
    Ended,
    Event,
    Failed,
    Pulse,
    Requeued,
    Stalled,
    Started,
    Succeeded,
    WaitingForNodes,
)
from orchestrator.stalls import LIMIT_ADVICE, describe_stack, seconds_to_warning
from trainables.heartbeat import progress_count

PULSE_SECONDS = 2
# A longer gap between two looks means that the host itself was held up, which is not the workers' fault.
MAX_SECONDS_BETWEEN_LOOKS = 2
SECONDS_BETWEEN_LOOKS_AT_NODES = 5


class Pulses:
    """A worker's side of the watch for stalls."""

    def __init__(self, rank: int, report: Callable[[Event], object]) -> None:
        self._rank, self._report = rank, report
        self._is_excused, self._excused_pulses = False, 0

    @contextmanager
    def during(self, job_id: str) -> Iterator[None]:
        working_thread, ended = threading.get_ident(), threading.Event()

        def send() -> None:
            self._excused_pulses += self._is_excused
            stack = describe_stack(sys._current_frames().get(working_thread))
            self._report(Pulse(job_id, self._rank, progress_count() + self._excused_pulses, stack))

        def keep_sending() -> None:
            while not ended.wait(PULSE_SECONDS):
                send()

        send()
        (thread := threading.Thread(target=keep_sending, daemon=True)).start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    @contextmanager
    def excused(self) -> Iterator[None]:
        """Count the block as progress. It is for downloads, which can take hours and have their own limits."""
        self._is_excused = True
        try:
            yield
        finally:
            self._is_excused = False


@dataclass
class _Watched:
    pulses: dict[int, Pulse] = field(default_factory=dict)  # the latest of each worker, by rank
    idle_seconds: float = 0  # since the last progress of any worker
    silent_seconds: float = 0  # since the last pulse of the first worker
    has_warned: bool = False

    def whereabouts(self) -> str:
        stack = self.pulses[0].stack if 0 in self.pulses else "  (unknown)"
        if self.silent_seconds < 2 * PULSE_SECONDS:
            return f"Its worker is here:\n{stack}"
        return (
            f"Its worker does not answer, so it has been stopped or is stuck in native code. It was last here:\n{stack}"
        )


class StallWatch:
    """The host's side of it. A job fails after `limit` seconds without progress, or never if that is None."""

    def __init__(self, limit: float | None, clock: Callable[[], float] = time.monotonic) -> None:
        # Progress shows only in the next pulse, so a shorter time would blame a job that is working.
        self._limit = limit and max(limit, 3 * PULSE_SECONDS)
        self._warning_seconds = max(seconds_to_warning(limit), 2 * PULSE_SECONDS)
        self._clock, self._last_look = clock, clock()
        self._watched: dict[str, _Watched] = {}

    def look(self, events: list[Event]) -> tuple[list[Event], list[Failed]]:
        """Take the newest events. Return those for the driver, with any warnings, and each stalled job's failure."""
        now = self._clock()
        elapsed, self._last_look = min(now - self._last_look, MAX_SECONDS_BETWEEN_LOOKS), now
        for watched in self._watched.values():
            watched.idle_seconds += elapsed
            watched.silent_seconds += elapsed
        for event in events:
            self._note(event)
        for_driver: list[Event] = [event for event in events if not isinstance(event, Pulse)]
        given_up = []
        for job_id, watched in list(self._watched.items()):
            problem = f"no progress for {format_duration(watched.idle_seconds)}"
            if self._limit is not None and watched.idle_seconds >= self._limit:
                given_up.append(
                    Failed(job_id, f"it stalled, and made {problem}. {LIMIT_ADVICE}", watched.whereabouts())
                )
                del self._watched[job_id]
            elif watched.idle_seconds >= self._warning_seconds and not watched.has_warned:
                watched.has_warned = True
                outlook = "" if self._limit is None else f", and will fail after {format_duration(self._limit)}"
                for_driver.append(Stalled(job_id, f"has made {problem}{outlook}. {watched.whereabouts()}"))
        return for_driver, given_up

    def _note(self, event: Event) -> None:
        if isinstance(event, Started):
            self._watched[event.job_id] = _Watched()
        elif isinstance(event, Succeeded | Failed | Requeued):
            self._watched.pop(event.job_id, None)
        elif isinstance(event, Pulse) and (watched := self._watched.get(event.job_id)):
            if (last := watched.pulses.get(event.rank)) is None or last.progress != event.progress:
                watched.idle_seconds = 0
            if event.rank == 0:
                watched.silent_seconds = 0
            watched.pulses[event.rank] = event


class NodeWatch:
    """Says what a cluster's autoscaler is waiting for, and ends a round for which no worker arrives.

    A round ends once the cluster has run nothing for `limit` seconds, or never if that is None. A sweep that waits for
    another's workers therefore goes on waiting. `is_in_use` says whether any has a worker. `describe` says what the
    autoscaler is waiting for, or returns None.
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
        if now - self._last_look < SECONDS_BETWEEN_LOOKS_AT_NODES:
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

"""Pass a job's events from Ray to the driver, and end the trials that have stalled or a job that gets no worker."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import ray

from orchestrator.lanes.file_transfer import on_node
from orchestrator.lanes.messages import POLL_SECONDS, Ended, EpochsEnded, Event, Job, RayLocation, Tick, TrialEvent
from orchestrator.lanes.node_watch import NodeWatch
from orchestrator.lanes.stall_watch import StallWatch
from trainables.outcome import Epoch

SECONDS_BETWEEN_TICKS = 1

Poll = Callable[[], tuple[list[Event], Ended | None]]  # It returns the newest events, and `Ended` if the job is over.


def relay(job: Job, location: RayLocation, actor: Any, poll: Poll, connection: Connection) -> Ended:
    """Send what `poll` returns to the driver until the job ends. `actor` is the queue, or the mailbox of tuning."""
    stall_watch, last_tick = StallWatch(job.stall_seconds), time.monotonic()
    node_watch = None if location.is_embedded else NodeWatch(job.worker_wait_seconds, _is_cluster_in_use, lambda: None)
    # The driver sends nothing during a job, so the pipe becomes readable only when the driver closes it or dies.
    while not connection.poll(POLL_SECONDS):
        events, ended = poll()
        events, given_up = stall_watch.look(events)
        for failure, pulse in given_up:
            if ray.get(actor.give_up.remote(failure)) and pulse is not None:
                on_node(pulse.node)(_kill).remote(pulse.pid)
        if node_watch and not ended:
            events, ended = node_watch.look(events)
        if time.monotonic() - last_tick >= SECONDS_BETWEEN_TICKS and not ended:
            events, last_tick = [*events, Tick()], time.monotonic()
        for event in join_epochs(events):
            connection.send(event)
        if ended:
            return ended
    return Ended()


def join_epochs(events: list[Event]) -> list[Event]:
    """Join the epochs that each attempt at a trial has reported into one event.

    Events pile up while the driver is busy. A write to the store costs far more than the epochs in it, so the further
    the driver falls behind, the faster it then records them.
    """
    joined: list[Event] = []
    open_epochs: dict[str, list[Epoch]] = {}  # by trial id, until another kind of event about that trial
    for event in events:
        if not isinstance(event, EpochsEnded):
            if isinstance(event, TrialEvent):
                open_epochs.pop(event.trial_id, None)
            joined.append(event)
        elif event.trial_id in open_epochs:
            open_epochs[event.trial_id].extend(event.epochs)
        else:
            open_epochs[event.trial_id] = list(event.epochs)
            joined.append(EpochsEnded(event.trial_id, open_epochs[event.trial_id]))
    return joined


def _is_cluster_in_use() -> bool:
    return ray.available_resources().get("CPU", 0) < ray.cluster_resources().get("CPU", 0)


def _kill(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)  # No other signal ends a process that has been stopped.

"""Pass a job's events from Ray to the driver, and end the trials that have stalled."""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import ray

from orchestrator.lanes.file_transfer import on_node
from orchestrator.lanes.messages import POLL_SECONDS, Ended, Event, Job
from orchestrator.lanes.stall_watch import StallWatch


def relay(job: Job, actor: Any, poll: Callable[[], tuple[list[Event], Ended | None]], connection: Connection) -> Ended:
    """Send what `poll` returns to the driver until the job ends. `actor` is the queue, or the mailbox of tuning."""
    watch = StallWatch(job.stall_seconds)
    # The driver sends nothing during a job, so the pipe becomes readable only when the driver closes it or dies.
    while not connection.poll(POLL_SECONDS):
        events, ended = poll()
        events, given_up = watch.look(events)
        for failure, pulse in given_up:
            if ray.get(actor.give_up.remote(failure)) and pulse is not None:
                on_node(pulse.node)(_kill).remote(pulse.pid)
        for event in events:
            connection.send(event)
        if ended:
            return ended
    return Ended()


def _kill(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)  # No other signal ends a process that has been stopped.

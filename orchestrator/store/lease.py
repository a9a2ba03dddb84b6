"""One driver per sweep. A crash releases the lease."""

import os
import signal
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self

import psutil
from filelock import FileLock, Timeout
from pydantic import BaseModel

from analysis.errors import InputError, RunError
from orchestrator.console import say
from orchestrator.store.home import Home

if TYPE_CHECKING:
    from mlflow import MlflowClient

DRIVER_TAG = "ordsweep.driver"  # on the experiment
BEAT_SECONDS, SILENT_SECONDS, SETTLE_SECONDS = 5, 30, 1
SECONDS_TO_STOP = 30


class LeaseHolder(BaseModel):
    """A process. The id alone would not do, since ids are used again."""

    host: str
    machine: str
    pid: int
    started: float
    beat: int = 0

    @classmethod
    def this_process(cls) -> Self:
        return cls(host=socket.gethostname(), machine=_machine(), pid=os.getpid(), started=_started(psutil.Process()))

    def is_same(self, other: "LeaseHolder") -> bool:
        return (self.machine, self.pid, self.started) == (other.machine, other.pid, other.started)

    def process(self) -> psutil.Process | None:
        """If it is on this machine and still running."""
        with suppress(psutil.Error):
            found = psutil.Process(self.pid)
            if (self.machine, self.started) == (_machine(), _started(found)) and found.status() != psutil.STATUS_ZOMBIE:
                return found
        return None


@contextmanager
def home_lease(home: Home, name: str) -> Iterator[None]:
    """Among those who share this home. The operating system releases the lock however the process ends."""
    try:
        held = FileLock(home.subfolder("locks") / name).acquire(timeout=0)
    except Timeout:
        raise already_running(name) from None
    with held:
        (home.subfolder("locks/holders") / name).write_text(LeaseHolder.this_process().model_dump_json())
        try:
            yield
        finally:
            (home.folder / "locks/holders" / name).unlink(missing_ok=True)


def interrupt_holder(home: Home, name: str) -> bool:
    """Send Ctrl-C to the process that holds the lease in this home, and wait for it to let go. False if none does."""
    record = home.folder / "locks/holders" / name
    try:
        holder = LeaseHolder.model_validate_json(record.read_bytes())
    except (OSError, ValueError):
        return False
    if (process := holder.process()) is None:
        return False
    process.send_signal(signal.SIGINT)
    deadline = time.monotonic() + SECONDS_TO_STOP
    while record.exists() and holder.process():
        if time.monotonic() > deadline:
            raise RunError(f"process {holder.pid} has not stopped after {SECONDS_TO_STOP} s")
        time.sleep(0.1)
    return True


def already_running(name: str, place: str = "") -> InputError:
    return InputError(
        f"the sweep {name!r} is already running{place}. See `ordsweep status {name}`, or `ordsweep stop {name}`."
    )


@contextmanager
def store_lease(client: "MlflowClient", experiment_id: str, name: str) -> Iterator[Callable[[], None]]:
    """Among those who share a store but no disk: a tag that its holder keeps changing. No clocks are compared.

    Gives a function that raises if another driver has taken over, which it may after a long silence.
    """
    own, ended, lost = LeaseHolder.this_process(), threading.Event(), threading.Event()

    def read() -> LeaseHolder | None:
        text = client.get_experiment(experiment_id).tags.get(DRIVER_TAG)
        return LeaseHolder.model_validate_json(text) if text else None

    def beat() -> None:
        own.beat += 1
        client.set_experiment_tag(experiment_id, DRIVER_TAG, own.model_dump_json())

    def keep_beating() -> None:
        while not ended.wait(BEAT_SECONDS) and not lost.is_set():
            with suppress(Exception):  # the driver's own writes report a store that is down
                lost.set() if (holder := read()) and not holder.is_same(own) else beat()
        if not lost.is_set():
            with suppress(Exception):
                client.delete_experiment_tag(experiment_id, DRIVER_TAG)

    def check() -> None:
        if lost.is_set():
            raise RunError(f"another driver has taken over the sweep {name!r}, so this one stops")

    if (earlier := read()) and _is_alive(earlier, read):
        raise already_running(name, f" on {earlier.host}")
    beat()
    time.sleep(SETTLE_SECONDS)  # of two that start together, the later writer wins
    if (winner := read()) and not winner.is_same(own):
        raise already_running(name, f" on {winner.host}")
    heart = threading.Thread(target=keep_beating, daemon=True)
    heart.start()
    try:
        yield check
    finally:
        ended.set()
        heart.join(SETTLE_SECONDS)


def _is_alive(holder: LeaseHolder, read: Callable[[], LeaseHolder | None]) -> bool:
    if holder.machine == _machine() and holder.pid != os.getpid():
        return holder.process() is not None
    say(f"Waiting up to {SILENT_SECONDS} s for a sign of the driver that last ran on {holder.host}")
    deadline = time.monotonic() + SILENT_SECONDS
    while (latest := read()) == holder and time.monotonic() < deadline:
        time.sleep(0.5)
    return latest not in (holder, None)


def _machine() -> str:
    """The same for processes that can see each other's ids."""
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return f"{socket.gethostname()} {uuid.getnode()}"


def _started(process: psutil.Process) -> float:
    """Since the machine started, so that setting its clock changes nothing."""
    return round(process.create_time() - psutil.boot_time(), 2)

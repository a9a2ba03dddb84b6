"""Make sure that each sweep has only one driver at a time.

A driver holds a *lease* on its sweep. A lease is a lock that becomes free again if its holder crashes.
"""

import fcntl
import os
import signal
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self

import psutil
from pydantic import BaseModel

from analysis.errors import InputError, RunError
from orchestrator.console import Stage, on_each_phase, say
from orchestrator.store.home import Home, as_file_name
from trainables.data.files.atomic import atomic_write

if TYPE_CHECKING:
    from mlflow.entities import Experiment

DRIVER_TAG = "ordsweep.driver"  # This tag on the sweep's experiment names the holder of the store lease.
HEARTBEAT_SECONDS, MAX_SILENCE_SECONDS, GRACE_SECONDS = 5, 30, 1
SECONDS_TO_STOP = 30
MAX_HEARTBEAT_AGE_SECONDS = 300  # This is generous, since it compares two machines' clocks.


class LeaseHolder(BaseModel):
    """Identifies the process that holds a lease. A process id alone would not do, because those ids are reused."""

    host: str
    machine: str  # from `_machine_id`
    pid: int
    started: float  # seconds from the machine's boot to the start of the process
    beat: int = 0  # the number of heartbeats so far
    beat_at: float | None = None  # the time of the last heartbeat, by the holder's clock
    phase: str = "Starting"
    stage: Stage = Stage.PREPARING
    lock_name: str | None = None  # If the store is inside the holder's home, this is the name of its lease there.

    @classmethod
    def this_process(cls) -> Self:
        return cls(
            host=socket.gethostname(), machine=_machine_id(), pid=os.getpid(), started=_start_time(psutil.Process())
        )

    def enter(self, phase: str, stage: Stage | None) -> None:
        self.phase, self.stage = phase, stage or self.stage

    def is_same_process(self, other: "LeaseHolder") -> bool:
        return (self.machine, self.pid, self.started) == (other.machine, other.pid, other.started)

    def is_live_driver_of_first_release(self) -> bool:
        """Release 0.1.0 records no phase, and holds a lock of another name."""
        return "phase" not in self.model_fields_set and self.running_process() is not None

    def running_process(self) -> psutil.Process | None:
        """Return the holder's process if it is on this machine and still running. Otherwise return None."""
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if (self.machine, self.started) == (
                _machine_id(),
                _start_time(process),
            ) and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None


@contextmanager
def home_lease(home: Home, name: str) -> Iterator[None]:
    """Hold the lease on `name` against other processes that use this home. Raise an InputError if one of them has it.

    The lease is a file lock, which the operating system releases however the process ends.
    """
    holder, records = LeaseHolder.this_process(), home.subfolder("locks") / "holders"
    if records.is_file():  # In release 0.1.0, the lock of a sweep named `holders` took this folder's place.
        records.unlink(missing_ok=True)

    def record_phase(phase: str, stage: Stage | None = None) -> None:
        holder.enter(phase, stage)
        with suppress(OSError), atomic_write(records / as_file_name(name)) as draft:
            records.mkdir(exist_ok=True)
            draft.write_text(holder.model_dump_json(), encoding="utf-8")

    with ExitStack() as held:
        deadline = time.monotonic() + GRACE_SECONDS  # `status` takes the lock for a moment.
        while not held.enter_context(home.lock(_lock_name(name), fcntl.LOCK_EX | fcntl.LOCK_NB)):
            if time.monotonic() > deadline:
                raise already_running_error(name)
            time.sleep(0.05)
        if (earlier := _recorded_holder(home, name)) and earlier.is_live_driver_of_first_release():
            raise already_running_error(name)
        record_phase(holder.phase)
        try:
            with on_each_phase(record_phase):
                yield
        finally:
            (records / as_file_name(name)).unlink(missing_ok=True)


def home_holder(home: Home, name: str) -> LeaseHolder | None:
    """Return the process that holds the lease on `name` in this home now, on whichever machine it runs."""
    if (holder := _recorded_holder(home, name)) is None:
        return None
    # The file is only read, so that this works in a read-only home.
    with suppress(FileNotFoundError), (home.folder / "locks" / _lock_name(name)).open("rb") as file:
        if not home.try_to_lock(file, fcntl.LOCK_SH | fcntl.LOCK_NB):
            return holder
    return holder if holder.is_live_driver_of_first_release() else None


def find_driver(home: Home, name: str) -> LeaseHolder | None:
    """Return the sweep's driver if one is alive, whether it uses this home or only the same store."""
    if (holder := home_holder(home, name)) or not home.has_store:
        return holder
    if (holder := stored_driver(home, name)) is None:
        return None
    if holder.machine == _machine_id():
        return holder if holder.running_process() else None
    return holder if holder.beat_at is None or time.time() - holder.beat_at < MAX_HEARTBEAT_AGE_SECONDS else None


def stored_driver(home: Home, name: str) -> LeaseHolder | None:
    """Return the driver that the store names for a sweep. One that was killed has left its name behind."""
    return _store_holder(home, home.client().get_experiment_by_name(name))


def _store_holder(home: Home, experiment: "Experiment | None") -> LeaseHolder | None:
    """Return the holder that the experiment's tag names, unless the home's own lock says better whether it is alive."""
    if experiment is None or DRIVER_TAG not in experiment.tags:
        return None
    holder = LeaseHolder.model_validate_json(experiment.tags[DRIVER_TAG])
    if holder.lock_name is None or not home.owns_store:
        return holder
    # The names differ if the experiment has been renamed in MLflow's UI while the sweep runs.
    return None if holder.lock_name == experiment.name else home_holder(home, holder.lock_name)


def leased_names(home: Home) -> list[str]:
    """Return the names of the sweeps whose lease in this home is held now."""
    return [path.name for path in (home.folder / "locks/holders").glob("[!.]*") if home_holder(home, path.name)]


def _lock_name(name: str) -> str:
    return f"@{as_file_name(name)}"  # The @ keeps a sweep's lock from taking another file's name.


def _recorded_holder(home: Home, name: str) -> LeaseHolder | None:
    """Return the last holder on record. One that was killed has left its record behind."""
    try:
        return LeaseHolder.model_validate_json((home.folder / "locks/holders" / as_file_name(name)).read_bytes())
    except (OSError, ValueError):
        return None


def interrupt_holder(home: Home, name: str) -> bool:
    """Send Ctrl-C to the process that holds the lease on `name` in this home, and wait until it releases the lease.

    Return False if no running process on this machine holds it.
    """
    if (holder := home_holder(home, name)) is None or (process := holder.running_process()) is None:
        return False
    process.send_signal(signal.SIGINT)
    deadline = time.monotonic() + SECONDS_TO_STOP
    while _recorded_holder(home, name) and holder.running_process():
        if time.monotonic() > deadline:
            raise RunError(f"process {holder.pid} was interrupted, but has not stopped after {SECONDS_TO_STOP} s")
        time.sleep(0.1)
    return True


def already_running_error(name: str, location: str = "") -> InputError:
    return InputError(
        f"the sweep {name!r} is already running{location}. "
        f"See its progress with `ordsweep status {name}`, or stop it with `ordsweep stop {name}`."
    )


@contextmanager
def store_lease(home: Home, experiment_id: str, name: str) -> Iterator[Callable[[], None]]:
    """Hold the lease on a sweep against drivers that use the same store but share no disk with this one.

    The lease is a tag on the experiment. Its holder changes the tag every few seconds, as a heartbeat. Another driver
    may take over if the tag stays unchanged for MAX_SILENCE_SECONDS, so the machines' clocks need not agree. The block
    receives a function that raises a RunError if that has happened.
    """
    this_driver, ended, lost = LeaseHolder.this_process(), threading.Event(), threading.Event()
    client, this_driver.lock_name = home.client(), name if home.owns_store else None

    def read_holder() -> LeaseHolder | None:
        return _store_holder(home, client.get_experiment(experiment_id))

    def send_heartbeat() -> None:
        this_driver.beat, this_driver.beat_at = this_driver.beat + 1, time.time()
        client.set_experiment_tag(experiment_id, DRIVER_TAG, this_driver.model_dump_json())

    def heartbeat_until_ended() -> None:
        while not ended.wait(HEARTBEAT_SECONDS) and not lost.is_set():
            with suppress(Exception):  # If the store is down, the driver's own writes will report that.
                if (holder := read_holder()) and not holder.is_same_process(this_driver):
                    lost.set()
                else:
                    send_heartbeat()
        if not lost.is_set():
            with suppress(Exception):
                client.delete_experiment_tag(experiment_id, DRIVER_TAG)

    def require_still_held() -> None:
        if lost.is_set():
            raise RunError(f"another driver has taken over the sweep {name!r}, so this one stops")

    if (earlier := read_holder()) and _is_alive(earlier, read_holder):
        raise already_running_error(name, f" on {earlier.host}")
    send_heartbeat()
    # If two drivers start together, both write the tag. After this pause, the one that wrote last holds the lease.
    # The store's owner does not pause, so it may have to give way at its next heartbeat.
    if not home.owns_store:
        time.sleep(GRACE_SECONDS)
    if (winner := read_holder()) and not winner.is_same_process(this_driver):
        raise already_running_error(name, f" on {winner.host}")
    heartbeat_thread = threading.Thread(target=heartbeat_until_ended, daemon=True)
    heartbeat_thread.start()
    try:
        with on_each_phase(this_driver.enter):
            yield require_still_held
    finally:
        ended.set()
        heartbeat_thread.join(GRACE_SECONDS)


def _is_alive(holder: LeaseHolder, read_holder: Callable[[], LeaseHolder | None]) -> bool:
    """Return whether the holder is still running. If its process cannot be looked up, wait for its next heartbeat."""
    if holder.machine == _machine_id() and holder.pid != os.getpid():
        return holder.running_process() is not None
    say(f"Waiting up to {MAX_SILENCE_SECONDS} s to see whether this sweep is still running on {holder.host}")
    deadline = time.monotonic() + MAX_SILENCE_SECONDS
    while (latest := read_holder()) == holder and time.monotonic() < deadline:
        time.sleep(0.5)
    return latest not in (holder, None)


def _machine_id() -> str:
    """Return text that is the same for all processes that can see each other's process ids."""
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return f"{socket.gethostname()} {uuid.getnode()}"


def _start_time(process: psutil.Process) -> float:
    """Return the seconds from the machine's boot to the process's start, which setting the clock does not change."""
    return round(process.create_time() - psutil.boot_time(), 2)

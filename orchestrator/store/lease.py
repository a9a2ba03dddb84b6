"""Make sure that each sweep has only one driver at a time.

A driver holds a *lease* on its sweep, which is a lock that becomes free again if its holder crashes. The home's lease
is a file lock. The store's lease is a tag on the experiment, for drivers that share a store but no disk.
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
from pydantic import BaseModel, ValidationError

from analysis.errors import InputError, RunError
from analysis.outages import best_effort
from orchestrator.console import Stage, on_each_phase, say
from orchestrator.store.home import Home, as_file_name
from trainables.data.files.atomic import atomic_write

if TYPE_CHECKING:
    from mlflow.entities import Experiment

DRIVER_TAG, RECORDS = "ordsweep.driver", "locks/holders"  # These name the holders, in the store and in the home.
HEARTBEAT_SECONDS, MAX_SILENCE_SECONDS, GRACE_SECONDS, SECONDS_TO_STOP = 5, 30, 1, 30
MAX_HEARTBEAT_AGE_SECONDS = 300  # This is generous, since it compares two machines' clocks.


class LeaseHolder(BaseModel):
    """Identifies the process that holds a lease. A process id alone would not do, because those ids are reused."""

    host: str
    machine: str  # from `_machine_id`
    pid: int
    started: float  # seconds from the machine's boot to the start of the process, which setting the clock leaves alone
    beat_at: float | None = None  # the time of the last heartbeat, by the holder's clock
    phase: str = "Starting"
    stage: Stage = Stage.PREPARING  # Only the store's lease keeps this up to date.
    lock_name: str | None = None  # If the store is inside the holder's home, this is the name of its lease there.

    @classmethod
    def of_process(cls, pid: int) -> Self:
        started = round(psutil.Process(pid).create_time() - psutil.boot_time(), 2)
        return cls(host=socket.gethostname(), machine=_machine_id(), pid=pid, started=started)

    def is_same_process(self, other: "LeaseHolder") -> bool:
        return (self.machine, self.pid, self.started) == (other.machine, other.pid, other.started)

    def is_running_here(self) -> bool:
        with suppress(psutil.Error):
            has_ended = psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE
            return not has_ended and self.is_same_process(self.of_process(self.pid))
        return False


@contextmanager
def home_lease(home: Home, name: str) -> Iterator[None]:
    """Hold the lease on `name` against other processes that use this home. Raise an InputError if one has it."""
    holder, record = LeaseHolder.of_process(os.getpid()), home.folder / RECORDS / as_file_name(name)

    def publish(phase: str, _stage: Stage | None = None) -> None:
        holder.phase = phase
        with suppress(OSError), atomic_write(record) as draft:
            record.parent.mkdir(exist_ok=True)
            draft.write_text(holder.model_dump_json(), encoding="utf-8")

    with ExitStack() as held:
        # The @ keeps a sweep's lock from taking another file's name. `status` takes the lock for a moment.
        lock, at_once = f"@{record.name}", fcntl.LOCK_EX | fcntl.LOCK_NB
        if _lasts(GRACE_SECONDS, lambda: not held.enter_context(home.lock(lock, at_once))):
            raise already_running_error(name)
        held.callback(record.unlink, missing_ok=True)
        publish(holder.phase)
        with on_each_phase(publish):
            yield


def home_holder(home: Home, name: str) -> LeaseHolder | None:
    """Return the process that holds the lease on `name` in this home now, on whichever machine it runs."""
    record = home.folder / RECORDS / as_file_name(name)
    # The files are only read, so that this works in a read-only home. A holder that was killed has left its record.
    with suppress(OSError, ValidationError):
        holder = LeaseHolder.model_validate_json(record.read_bytes())
        with record.parent.with_name(f"@{record.name}").open("rb") as lock:
            return None if home.try_to_lock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB) else holder
    return None


def leased_names(home: Home) -> list[str]:
    """Return the names of the sweeps whose lease in this home is held now."""
    return [path.name for path in (home.folder / RECORDS).glob("[!.]*") if home_holder(home, path.name)]


def interrupt_holder(home: Home, name: str) -> bool:
    """Send Ctrl-C to the holder of a lease in this home, and wait until it lets go. Return False if none runs here."""
    if (holder := home_holder(home, name)) is None or not holder.is_running_here():
        return False
    os.kill(holder.pid, signal.SIGINT)
    if _lasts(SECONDS_TO_STOP, lambda: home_holder(home, name) is not None):
        raise RunError(f"process {holder.pid} was interrupted, but has not stopped after {SECONDS_TO_STOP} s")
    return True


def find_driver(home: Home, name: str) -> LeaseHolder | None:
    """Return the sweep's driver if one is alive, whether it uses this home or only the same store."""
    if (holder := home_holder(home, name)) or not home.has_store:
        return holder
    if (holder := store_holder(home, home.client().get_experiment_by_name(name))) is None:
        return None
    if holder.machine == _machine_id():
        return holder if holder.is_running_here() else None
    return holder if time.time() - (holder.beat_at or 0) < MAX_HEARTBEAT_AGE_SECONDS else None


def store_holder(home: Home, experiment: "Experiment | None") -> LeaseHolder | None:
    """Return the holder that the experiment's tag names. It may be dead, unless the home's own lock can tell."""
    if experiment is None or DRIVER_TAG not in experiment.tags:
        return None
    holder = LeaseHolder.model_validate_json(experiment.tags[DRIVER_TAG])
    if holder.lock_name is None or not home.owns_store:
        return holder
    # The names differ if the experiment has been renamed in MLflow's UI while the sweep runs.
    return None if holder.lock_name == experiment.name else home_holder(home, holder.lock_name)


@contextmanager
def store_lease(home: Home, experiment_id: str, name: str) -> Iterator[Callable[[], None]]:
    """Hold the lease on a sweep against drivers that use the same store.

    The holder changes the tag every few seconds. Another driver may take over if the tag stays unchanged for
    MAX_SILENCE_SECONDS, so clocks need not agree. The block receives a function that raises a RunError after that.
    """
    this_driver, ended, lost = LeaseHolder.of_process(os.getpid()), threading.Event(), threading.Event()
    client, this_driver.lock_name = home.client(), name if home.owns_store else None

    def read_holder() -> LeaseHolder | None:
        return store_holder(home, client.get_experiment(experiment_id))

    def send_heartbeat() -> None:
        this_driver.beat_at = time.time()
        client.set_experiment_tag(experiment_id, DRIVER_TAG, this_driver.model_dump_json())

    def renew() -> None:
        if this_driver.is_same_process(read_holder() or this_driver) and not lost.is_set():
            send_heartbeat()
        else:
            lost.set()

    def heartbeat_until_ended() -> None:
        while not (ended.wait(HEARTBEAT_SECONDS) or lost.is_set()):
            with suppress(Exception):  # If the store is down, the driver's own writes will report that.
                renew()
        if not lost.is_set():
            with suppress(Exception):
                client.delete_experiment_tag(experiment_id, DRIVER_TAG)

    def publish(phase: str, stage: Stage | None) -> None:
        this_driver.phase = phase
        if stage and stage is not this_driver.stage:
            this_driver.stage = stage
            best_effort(renew)  # `submit` is waiting for it. The next heartbeat makes up for a failure.

    def require_still_held() -> None:
        if lost.is_set():
            raise RunError(f"another driver has taken over the sweep {name!r}, so this one stops")

    if (earlier := read_holder()) and _is_alive(earlier, read_holder):
        raise already_running_error(name, f" on {earlier.host}")
    send_heartbeat()
    # If two drivers start together, both write the tag. After this pause, the one that wrote last holds the lease.
    # The store's owner does not pause, so it may have to give way at its next heartbeat.
    time.sleep(0 if home.owns_store else GRACE_SECONDS)
    if (winner := read_holder()) and not winner.is_same_process(this_driver):
        raise already_running_error(name, f" on {winner.host}")
    (heartbeat_thread := threading.Thread(target=heartbeat_until_ended, daemon=True)).start()
    try:
        with on_each_phase(publish):
            yield require_still_held
    finally:
        ended.set()
        heartbeat_thread.join(GRACE_SECONDS)


def _is_alive(holder: LeaseHolder, read_holder: Callable[[], LeaseHolder | None]) -> bool:
    """Return whether the holder is still running. If its process cannot be looked up, wait for its next heartbeat."""
    if holder.machine == _machine_id() and holder.pid != os.getpid():
        return holder.is_running_here()
    say(f"Waiting up to {MAX_SILENCE_SECONDS} s to see whether this sweep is still running on {holder.host}")
    return not _lasts(MAX_SILENCE_SECONDS, lambda: read_holder() == holder) and read_holder() is not None


def _lasts(seconds: float, condition: Callable[[], bool]) -> bool:
    """Wait until the condition is false. Return True if it still holds after this many seconds."""
    since = last_look = time.monotonic()
    while condition():
        if (now := time.monotonic()) - last_look > HEARTBEAT_SECONDS:  # The store was down, for the holder too.
            since = now
        if now - since >= seconds:
            return True
        last_look = now
        time.sleep(0.1)
    return False


def already_running_error(name: str, location: str = "") -> InputError:
    return InputError(
        f"the sweep {name!r} is already running{location}. "
        f"See its progress with `ordsweep status {name}`, or stop it with `ordsweep stop {name}`."
    )


def _machine_id() -> str:
    """Return text that is the same for all processes that can see each other's process ids."""
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return f"{socket.gethostname()} {uuid.getnode()}"

"""The driver's side: start the process that hosts Ray, read its events, and leave nothing running."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from analysis.errors import InputError, RunError
from orchestrator.lanes.layout import lay_out
from orchestrator.lanes.messages import Ended, Event, Job, Layout, Node, Refused, ResourceRequest
from orchestrator.lanes.processes import end_session
from orchestrator.lanes.ray_internals import ray_environment

# Ray makes sockets under its folder, and a socket's whole path may have about 100 characters.
LONGEST_SCRATCH_PARENT = 20
SECONDS_TO_EXIT = 3


@dataclass(frozen=True)
class Lanes:
    layout: Layout
    events: Iterator[Event]


def local_layout(requests: list[ResourceRequest], max_concurrent: int | None, gpus: int) -> Layout:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return lay_out(requests, max_concurrent, [Node(cores, gpus)], psutil.virtual_memory().total, embedded=True)


def check_before_starting(
    requests: list[ResourceRequest], max_concurrent: int | None, address: str | None, gpus: int
) -> None:
    """Ray would wait for ever for resources that cannot come, and for minutes for a cluster that is not there."""
    if address is None:
        local_layout(requests, max_concurrent, gpus)
    elif address != "auto":
        host, _, port = address.rpartition(":")
        if "://" in address or not port.isdecimal() or int(port) > 65535:
            raise InputError(f"--address takes `auto` or HOST:PORT of a cluster that this machine is in, not {address}")
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
        except OSError as error:
            raise InputError(f"no Ray cluster answers at {address}: {error.strerror or error}") from None


@contextmanager
def running_lanes(job: Job, log_file: Path) -> Iterator[Lanes]:
    parent = tempfile.gettempdir()
    scratch = Path(tempfile.mkdtemp(prefix="ord-", dir=parent if len(parent) <= LONGEST_SCRATCH_PARENT else "/tmp"))
    ours, theirs = Pipe()
    with log_file.open("ab") as log, theirs:
        host = subprocess.Popen(
            # -P and a folder of its own keep a user's `analysis.py` off the path, which Ray copies to every worker.
            [sys.executable, "-P", "-m", "orchestrator.lanes", str(theirs.fileno()), str(scratch)],
            cwd=scratch,
            env=ray_environment(scratch, embedded=job.address is None),
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # Ctrl-C is for the driver, which then ends the rest in order
        )
    try:
        with suppress(ConnectionError):  # a host that died at once is reported by the first read
            ours.send(job)
        first = _receive(ours, log_file)
        if isinstance(first, Refused):
            raise InputError(first.reason)
        assert isinstance(first, Layout)
        yield Lanes(first, _events(ours, log_file))
    finally:
        _stop(host, ours, scratch)


def _receive(connection: Connection, log_file: Path) -> Layout | Refused | Ended | Event:
    try:
        return connection.recv()
    except (EOFError, OSError):
        last_lines = "\n".join(log_file.read_text(errors="replace").splitlines()[-15:])
        raise RunError(f"Ray stopped unexpectedly. The end of {log_file}:\n{last_lines}") from None


def _events(connection: Connection, log_file: Path) -> Iterator[Event]:
    while isinstance(message := _receive(connection, log_file), Event):
        yield message
    if isinstance(message, Ended) and message.error:
        raise RunError(message.error)


def _stop(host: subprocess.Popen, connection: Connection, scratch: Path) -> None:
    connection.close()
    with suppress(subprocess.TimeoutExpired):
        host.wait(SECONDS_TO_EXIT)
    end_session(host.pid)
    host.wait()
    shutil.rmtree(scratch, ignore_errors=True)

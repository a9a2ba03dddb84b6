"""The driver's side of the pipe. It starts the host process, reads its events, and stops everything at the end."""

import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

from analysis.errors import InputError, RunError, explain_os_error
from orchestrator.console import begin_phase
from orchestrator.lanes.layout import compute_layout
from orchestrator.lanes.machine import this_machine, usable_memory_bytes
from orchestrator.lanes.messages import (
    Ended,
    Event,
    Job,
    Layout,
    Machine,
    Node,
    OtherNodes,
    RayLocation,
    ResourceRequest,
)
from orchestrator.lanes.processes import kill_session
from orchestrator.lanes.ray_internals import make_scratch_folder, ray_environment

SECONDS_TO_EXIT = 3  # The host is killed if it takes longer than this to exit by itself.


def locate_ray(address: str | None, other_nodes: OtherNodes | None = None) -> RayLocation:
    """Describe the Ray to use: the cluster at `address`, or else an embedded Ray."""
    # A cluster counts its own cores and GPUs.
    machine = this_machine() if address is None else Machine(0, 0, usable_memory_bytes())
    return RayLocation(address, machine, str(Path.home()), other_nodes)


def local_layout(requests: list[ResourceRequest], max_concurrent: int | None, machine: Machine) -> Layout:
    """Work out which lanes would fit on the machine, without starting Ray."""
    nodes = [Node(machine.cores, machine.gpus)]
    return compute_layout(requests, max_concurrent, nodes, machine.memory_bytes, embedded=True)


def check_before_starting(requests: list[ResourceRequest], max_concurrent: int | None, location: RayLocation) -> None:
    """Raise InputError if a trial does not fit on this machine or, given an address, if no cluster answers there.

    Ray itself would wait for ever for resources that do not exist, and for minutes for a cluster that is not there.
    """
    if (address := location.address) is None:
        local_layout(requests, max_concurrent, location.machine)
    elif address != "auto":
        host, _, port = address.rpartition(":")
        if "://" in address or not port.isdecimal() or int(port) > 65535:
            raise InputError(
                f"--address takes `auto`, or the HOST:PORT of a cluster that this machine belongs to, not {address}"
            )
        with explain_os_error(f"no Ray cluster answers at {address}"):
            socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()


class RayHost:
    """The host process, which is started when it is first needed and then runs one job after another.

    Ray's output is appended to `log_file`. `close` stops the host and every process that it started.
    """

    def __init__(self, location: RayLocation, log_file: Path) -> None:
        self.location, self._log_file = location, log_file
        self._connection: Connection | None = None
        self._clean_up = ExitStack()

    def start(self) -> Connection:
        """Start the host unless it is running. This does not wait for Ray."""
        if self._connection is not None:
            return self._connection
        location = self.location
        begin_phase("Starting Ray" if location.is_embedded else f"Joining the Ray cluster at {location.address}")
        scratch = make_scratch_folder()
        self._connection, host_end = Pipe()
        with self._log_file.open("ab") as log, host_end:
            host = subprocess.Popen(
                # Ray copies the import path to every worker. -P and a separate working folder keep the user's folder
                # off that path, where a file such as `analysis.py` would hide ordsweep's package of the same name.
                [sys.executable, "-P", "-m", "orchestrator.lanes", str(host_end.fileno()), str(scratch)],
                cwd=scratch,
                env=ray_environment(scratch, location.is_embedded, has_other_nodes=location.other_nodes is not None),
                pass_fds=[host_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Only the driver receives Ctrl-C. It then stops the other processes in order.
            )
        self._clean_up.callback(_stop_host, host, self._connection, scratch)
        self._send(self.location)
        return self._connection

    def run(self, job: Job) -> tuple[Layout, Iterator[Event]]:
        """Send a job. Return the layout of its lanes, and their events, which must be read to the end."""
        self._send(job)
        if isinstance(reply := self._receive(), InputError):
            raise reply
        assert isinstance(reply, Layout)
        return reply, self._receive_events()

    def close(self) -> None:
        self._clean_up.close()
        self._connection = None

    def _send(self, message: RayLocation | Job) -> None:
        with suppress(ConnectionError):  # If the host has died, the next read reports it.
            self.start().send(message)

    def _receive(self) -> Layout | InputError | Ended | Event:
        try:
            return self.start().recv()
        except (EOFError, OSError):
            last_lines = "\n".join(self._log_file.read_text(errors="replace").splitlines()[-15:])
            raise RunError(f"Ray stopped unexpectedly. The end of {self._log_file}:\n{last_lines}") from None

    def _receive_events(self) -> Iterator[Event]:
        while isinstance(message := self._receive(), Event):
            yield message
        if isinstance(message, Ended) and message.error:
            raise RunError(message.error)


def _stop_host(host: subprocess.Popen, connection: Connection, scratch: Path) -> None:
    connection.close()
    with suppress(subprocess.TimeoutExpired):
        host.wait(SECONDS_TO_EXIT)
    kill_session(host.pid)
    host.wait()
    shutil.rmtree(scratch, ignore_errors=True)

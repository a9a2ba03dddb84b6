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
from typing import Protocol

from analysis.errors import InputError, RunError, explain_os_error
from orchestrator.console import begin_phase
from orchestrator.lanes.jobs import Job, Round
from orchestrator.lanes.layout import compute_layout
from orchestrator.lanes.machine import this_machine, usable_memory_bytes
from orchestrator.lanes.messages import (
    Ended,
    Event,
    LaneSettings,
    Layout,
    Machine,
    Node,
    OtherNodes,
    RayLocation,
    ResourceRequest,
)
from orchestrator.lanes.processes import kill_session
from orchestrator.lanes.ray_settings import SECONDS_TO_LEAVE_A_CLUSTER, make_scratch_folder, ray_environment


class Executor(Protocol):
    """What runs a sweep's jobs."""

    settings: LaneSettings

    def run(self, round_: Round) -> tuple[Layout, Iterator[Event]]:
        """Begin a round. Return the layout of its lanes, and their events, which must be read to the end."""

    def close(self) -> None:
        """End everything that was started."""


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


class RayExecutor:
    """Runs jobs on Ray, through the host process. That is started when it is first needed, and logs to `log_file`."""

    def __init__(self, settings: LaneSettings, log_file: Path) -> None:
        self.settings, self._log_file = settings, log_file
        self._connection: Connection | None = None
        self._clean_up = ExitStack()
        self._is_announced = False

    def start(self) -> Connection:
        """Start the host unless it is running. This does not wait for Ray."""
        if self._connection is not None:
            return self._connection
        location, scratch = self.settings.location, make_scratch_folder()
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
        # An embedded Ray is simply killed. The host is given time to leave a cluster, and twice that if it hangs.
        patience = 0 if location.is_embedded else 2 * SECONDS_TO_LEAVE_A_CLUSTER
        self._clean_up.callback(_stop_host, host, self._connection, scratch, patience)
        self._connection.send(self.settings)
        return self._connection

    def expect(self, jobs: list[Job]) -> None:
        """Have lanes started for a round that will begin with jobs like these. They are not run."""
        self._send(jobs)

    def run(self, round_: Round) -> tuple[Layout, Iterator[Event]]:
        self._send(round_)
        if isinstance(reply := self._receive(), InputError):
            raise reply
        assert isinstance(reply, Layout)
        return reply, self._receive_events()

    def close(self) -> None:
        self._clean_up.close()

    def _send(self, message: list[Job] | Round) -> None:
        with suppress(ConnectionError):  # If the host has died, the next read reports it.
            if not self._is_announced:
                self._is_announced, address = True, self.settings.location.address
                begin_phase("Starting Ray" if address is None else f"Joining the Ray cluster at {address}")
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


def _stop_host(host: subprocess.Popen, connection: Connection, scratch: Path, patience: float) -> None:
    connection.close()
    with suppress(subprocess.TimeoutExpired):
        host.wait(patience)
    kill_session(host.pid)
    host.wait()
    shutil.rmtree(scratch, ignore_errors=True)

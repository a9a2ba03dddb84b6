"""The host process. It connects to Ray, starts the queue and the pools, and sends the jobs' events to the driver."""

import os
import signal
import time
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import ray
import yaml

from analysis.errors import InputError
from orchestrator.lanes.file_transfer import on_node
from orchestrator.lanes.jobs import Job, Round
from orchestrator.lanes.layout import assume_layout, compute_layout, describe_overload, launchable_nodes
from orchestrator.lanes.messages import Ended, EpochsEnded, Event, JobEvent, LaneSettings, Layout, Node, Notice, Tick
from orchestrator.lanes.other_nodes import start_other_nodes
from orchestrator.lanes.queue import JobQueue, Process
from orchestrator.lanes.ray_settings import CLUSTER_FILE_ON_HEAD, SECONDS_TO_LEAVE_A_CLUSTER
from orchestrator.lanes.watches import NodeWatch, StallWatch
from trainables.outcome import Epoch

POLL_SECONDS = 0.1
SECONDS_BETWEEN_TICKS = 1


def serve(connection: Connection) -> None:
    """Connect to Ray, and run one round after another until the driver closes the pipe.

    Each round is answered with its layout, its events and `Ended`, or with an InputError if it cannot run. A bare list
    of jobs gets no answer: it only has lanes started for a round that is about to come.
    """
    # These errors mean that the driver has exited, so there is nobody left to tell.
    with suppress(EOFError, BrokenPipeError, ConnectionResetError):
        try:
            _connect_to_ray(settings := connection.recv())
            with closing(_Host(settings, connection)) as host:
                host.run_rounds()
        except InputError as error:
            connection.send(error)


def _connect_to_ray(settings: LaneSettings) -> None:
    if (location := settings.location).is_embedded:
        cores, gpus, _ = location.machine
        ray.init("local", num_cpus=cores, num_gpus=gpus, include_dashboard=False, log_to_driver=False)
        if location.other_nodes:
            start_other_nodes(location.other_nodes)
        return
    try:
        ray.init(location.address, log_to_driver=False)
    except Exception as error:
        raise InputError(f"cannot join the Ray cluster at {location.address}: {error}") from error
    # Ray stops a job by signalling all of its processes. The driver then closes the pipe, and the host leaves in order.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


class _Host:
    def __init__(self, settings: LaneSettings, connection: Connection) -> None:
        self._settings, self._connection = settings, connection
        self._queue = on_node(ray.get_runtime_context().get_node_id())(JobQueue).remote(settings.attempts)
        from orchestrator.lanes.pools import Pools  # Importing Ray Train takes a second, in which the queue starts.

        self._pools, self._tuner = Pools(settings, self._queue), ThreadPoolExecutor(1)
        self._launchable = None if settings.location.is_embedded else _read_cluster_file()
        self._gpu_nodes_of_light_round: list[str] = []

    def run_rounds(self) -> None:
        while True:
            if not self._connection.poll(POLL_SECONDS):
                self._poll()
            elif isinstance(message := self._connection.recv(), Round):
                self._connection.send(self._run(message))
            else:
                self._queue.begin.remote(message, self._find_layout(message), hold=True)

    def close(self) -> None:
        """End the pools of a cluster in order. Ray Train's request for their nodes would otherwise last for minutes."""
        if not self._settings.location.is_embedded:
            for process in ray.get(self._queue.close.remote(), timeout=SECONDS_TO_LEAVE_A_CLUSTER):
                _kill(process)
            self._pools.wait(SECONDS_TO_LEAVE_A_CLUSTER)

    def _run(self, round_: Round) -> Ended:
        """Give the jobs to the queue, and pass on their events until all have ended."""
        settings, layout = self._settings, self._find_layout(round_.jobs)
        self._connection.send(layout)
        if not settings.location.is_embedded and (text := describe_overload(layout, settings.location.machine)):
            self._connection.send(Notice(text))
        is_light = self._launchable and all(job.request.is_light for job in round_.jobs)
        self._gpu_nodes_of_light_round = [name for name, node in _living_nodes().items() if node.gpus and is_light]
        groups = ray.get(self._queue.begin.remote(round_.jobs, layout, hold=bool(round_.searches)))
        tuning = self._start_searches(round_.searches, groups, layout) if round_.searches else None
        describe = partial(settings.describe_autoscaler, ray.get_runtime_context().gcs_address)
        node_watch = NodeWatch(settings.worker_wait_seconds, _is_cluster_in_use, describe)
        stall_watch, last_tick = StallWatch(settings.stall_seconds), time.monotonic()
        # The driver sends nothing during a round, so the pipe becomes readable only when the driver closes it or dies.
        while not self._connection.poll(POLL_SECONDS):
            events, ended = self._poll()
            events, stalled = stall_watch.look(events)
            for process in ray.get(self._queue.give_up.remote(stalled)) if stalled else ():
                _kill(process)
            if not ended and tuning and tuning.done() and (error := tuning.exception()):
                ended = Ended(f"Ray Tune ended before its searches did:\n{''.join(traceback.format_exception(error))}")
            if not ended and not settings.location.is_embedded:
                events, ended = node_watch.look(events)
            if not ended and time.monotonic() - last_tick >= SECONDS_BETWEEN_TICKS:
                events, last_tick = [*events, Tick()], time.monotonic()
            for event in join_epochs(events):
                self._connection.send(event)
            if ended:
                return ended
        raise EOFError

    def _poll(self) -> tuple[list[Event], Ended | None]:
        events, unplaced, nodes_to_avoid, ended = ray.get(self._queue.poll.remote())
        # Light jobs use at most one of the GPU machines that made their features, and never start another.
        kept, *to_release = self._gpu_nodes_of_light_round or [""]
        has_cpu_nodes = any(node.cpus and not node.gpus for node in self._launchable or [])
        is_confined = unplaced and kept and not has_cpu_nodes and kept in _living_nodes()
        self._pools.tend(unplaced, nodes_to_avoid.union(to_release), kept if is_confined else None)
        return events, ended

    def _start_searches(self, searches: list[list[str]], groups: list[list[str]], layout: Layout) -> Future[None]:
        from orchestrator.lanes.searches import run_searches

        n_lanes = min(layout.max_lanes, sum(layout.capacity.values()))
        return self._tuner.submit(run_searches, searches, groups, self._queue, n_lanes)

    def _find_layout(self, jobs: list[Job]) -> Layout:
        """Work out which lanes fit on Ray's nodes."""
        requests, most = dict.fromkeys(job.request for job in jobs), self._settings.max_concurrent
        location, nodes = self._settings.location, list(_living_nodes().values())
        memory = location.machine.memory_bytes
        if self._launchable:
            return compute_layout(requests, most, self._launchable, memory, embedded=False, autoscales=True)
        if location.is_embedded:
            return compute_layout(requests, most, nodes, memory, embedded=True)
        if most:
            return assume_layout(requests, most, nodes)
        try:
            return compute_layout(requests, None, nodes, memory, embedded=False)
        except InputError as error:
            raise InputError(f"{error} If the cluster adds nodes on demand, set `resources.max_concurrent`.") from None


def join_epochs(events: list[Event]) -> list[Event]:
    """Join the epochs that each attempt at a trial has reported into one event.

    Events pile up while the driver is busy. A write to the store costs far more than the epochs in it, so the further
    the driver falls behind, the faster it then records them.
    """
    joined: list[Event] = []
    open_epochs: dict[str, list[Epoch]] = {}  # by job id, until another kind of event about that job
    for event in events:
        if not isinstance(event, EpochsEnded):
            if isinstance(event, JobEvent):
                open_epochs.pop(event.job_id, None)
            joined.append(event)
        elif event.job_id in open_epochs:
            open_epochs[event.job_id].extend(event.epochs)
        else:
            open_epochs[event.job_id] = list(event.epochs)
            joined.append(EpochsEnded(event.job_id, open_epochs[event.job_id]))
    return joined


def _read_cluster_file() -> list[Node] | None:
    """List the nodes that the autoscaler can start, if this machine is a head node that `ray up` has made."""
    file = Path.home() / CLUSTER_FILE_ON_HEAD
    config = yaml.safe_load(file.read_bytes()) if file.exists() else {}
    return launchable_nodes(config) if "available_node_types" in config else None


def _living_nodes() -> dict[str, Node]:
    living = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    return {name: Node(resources.get("CPU", 0), resources.get("GPU", 0)) for name, resources in living.items()}


def _is_cluster_in_use() -> bool:
    return ray.available_resources().get("CPU", 0) < ray.cluster_resources().get("CPU", 0)


def _kill(process: Process) -> None:
    # No other signal ends a process that has been stopped. If it is gone already, nobody reads the error.
    on_node(process.node)(lambda: os.kill(process.pid, signal.SIGKILL)).remote()

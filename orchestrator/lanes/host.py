"""The host process. It connects to Ray, starts the queue and the lanes, and sends their events to the driver."""

import logging
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import ray
import yaml
from ray.train import RunConfig
from ray.train.v2.api.config import FailureConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from analysis.errors import InputError
from orchestrator.lanes.cluster_nodes import launchable_nodes
from orchestrator.lanes.file_transfer import on_node
from orchestrator.lanes.layout import assume_layout, compute_layout, lanes_on_a_head
from orchestrator.lanes.messages import WORKER_DIED, Ended, Event, Job, Layout, Node, Notice, RayLocation
from orchestrator.lanes.other_nodes import start_other_nodes
from orchestrator.lanes.queue import TrialQueue
from orchestrator.lanes.ray_internals import (
    CLUSTER_FILE_ON_HEAD,
    before_each_start_of_workers,
    lean_trainer,
    worker_environment,
)
from orchestrator.lanes.relay import relay
from orchestrator.lanes.worker import DriverInfo, Lane
from orchestrator.source_files import code_digest


def serve(connection: Connection) -> None:
    """Connect to Ray, and run one job after another until the driver closes the pipe.

    Each job is answered with its layout, its events and `Ended`, or with an InputError if it cannot run.
    """
    # Ray Train logs a traceback every few seconds for each lane that waits for a node. `_run_lane` logs real failures.
    logging.getLogger("ray.train").setLevel(logging.CRITICAL)
    # These errors mean that the driver has exited, so there is nobody left to tell.
    with suppress(EOFError, BrokenPipeError, ConnectionResetError):
        try:
            _connect_to_ray(location := connection.recv())
            node = ray.get_runtime_context().get_node_id()
            while job := connection.recv():
                connection.send(layout := _find_layout(job, location))
                if warning := _describe_overload(layout, location):
                    connection.send(Notice(warning))
                driver_info = DriverInfo(job.lane_config, node, code_digest(), location)
                if job.is_tuning:
                    from orchestrator.lanes.tune_host import run_round

                    connection.send(run_round(job, layout, driver_info, connection))
                else:
                    connection.send(_run_queue(job, layout, driver_info, connection))
        except InputError as error:
            connection.send(error)


def _connect_to_ray(location: RayLocation) -> None:
    if location.is_embedded:  # Its workers inherit their settings from this process.
        cores, gpus, _ = location.machine
        ray.init("local", num_cpus=cores, num_gpus=gpus, include_dashboard=False, log_to_driver=False)
        if location.other_nodes:
            start_other_nodes(location.other_nodes)
        return
    try:
        ray.init(location.address, log_to_driver=False, runtime_env={"env_vars": worker_environment()})
    except Exception as error:
        raise InputError(f"cannot join the Ray cluster at {location.address}: {error}") from error


def _find_layout(job: Job, location: RayLocation) -> Layout:
    """Work out which lanes fit on Ray's nodes."""
    requests = dict.fromkeys(task.request for task in job.tasks)
    nodes = [
        Node(node["Resources"].get("CPU", 0), node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]
    ]
    if not location.is_embedded:
        cluster_file = Path.home() / CLUSTER_FILE_ON_HEAD
        if cluster_file.exists() and "available_node_types" in (config := yaml.safe_load(cluster_file.read_bytes())):
            nodes = launchable_nodes(config)
        elif job.max_concurrent:
            return assume_layout(requests, job.max_concurrent, nodes)
    return compute_layout(requests, job.max_concurrent, nodes, location.machine.memory_bytes, location.is_embedded)


def _describe_overload(layout: Layout, location: RayLocation) -> str | None:
    """Return a warning if `max_concurrent` asks for more lanes than a cluster's head node has memory for."""
    n_lanes, n_safe = max(layout.capacity.values()), lanes_on_a_head(location.machine.memory_bytes)
    if location.is_embedded or n_lanes <= n_safe:
        return None
    return (
        f"Warning: the head node's {location.machine.memory_bytes / 1e9:.1f} GB are enough for about {n_safe} of the "
        f"{n_lanes} trials that may run at once. Give it more memory, or lower `resources.max_concurrent`."
    )


def _run_queue(job: Job, layout: Layout, driver_info: DriverInfo, connection: Connection) -> Ended:
    """Start the lanes that the queue asks for, and send their events to the driver until the job is over."""
    queue = on_node(driver_info.driver_node)(TrialQueue).remote(job.tasks, layout, job.max_attempts)

    def poll() -> tuple[list[Event], Ended | None]:
        events, new_lanes, ended = ray.get(queue.poll.remote())
        for name, resources in new_lanes.items():
            lane = Lane(name, resources, queue, driver_info)
            threading.Thread(target=_run_lane, args=(lane,), daemon=True).start()
        return events, ended

    return relay(job, driver_info.location, queue, poll, connection)


def _run_lane(lane: Lane) -> None:
    """Run one lane until it exits, and tell the queue if it dies.

    Ray Train does not restart a dead lane. The queue handles that, so that any lane can take the lost trial at once.
    """
    try:
        _build_trainer(lane).fit()
    except Exception:
        traceback.print_exc()
        lane.queue.lane_lost.remote(lane.name, WORKER_DIED, traceback.format_exc())


def _build_trainer(lane: Lane) -> DataParallelTrainer:
    """Build the Ray Train trainer for a lane, with one worker that may run on any node but the bad ones.

    DataParallelTrainer is the base class of TorchTrainer, which only adds a torch process group. A single worker needs
    no process group. It would also listen on every network interface, and make the host import torch.
    """
    ray_resources = {"CPU": lane.resources.cpus} | ({"GPU": lane.resources.gpus} if lane.resources.gpus else {})
    bad_nodes = ray.get(lane.queue.bad_nodes.remote())
    return lean_trainer(
        lane.run,
        scaling_config=ScalingConfig(
            num_workers=1,
            use_gpu="GPU" in ray_resources,
            resources_per_worker=ray_resources,
            label_selector={"ray.io/node-id": f"!in({','.join(bad_nodes)})"} if bad_nodes else None,
        ),
        run_config=RunConfig(
            name=lane.name,
            storage_path=str(Path("train").absolute()),
            failure_config=FailureConfig(max_failures=0, max_preemption_failures=0),
            callbacks=[before_each_start_of_workers(lane.give_up_if_not_needed)],
        ),
    )

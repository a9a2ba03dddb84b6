"""The host process. It connects to Ray, starts the queue and the lanes, and sends their events to the driver."""

import threading
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import ray
import yaml
from ray.train import RunConfig
from ray.train.v2.api.config import FailureConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from analysis.errors import InputError
from orchestrator.lanes.file_transfer import on_node
from orchestrator.lanes.layout import assume_layout, compute_layout, launchable_nodes
from orchestrator.lanes.messages import POLL_SECONDS, WORKER_DIED, Ended, Job, Layout, Node
from orchestrator.lanes.queue import TrialQueue
from orchestrator.lanes.ray_internals import CLUSTER_FILE_ON_HEAD, before_each_start_of_workers, node_memory_bytes
from orchestrator.lanes.worker import DriverInfo, Lane
from orchestrator.source_files import code_digest
from trainables.training.allocator import ALLOCATOR_SETTINGS


def serve(connection: Connection) -> None:
    """Receive one job and run it. Send back its layout, its events and `Ended`, or an InputError if it cannot run."""
    job: Job = connection.recv()
    try:
        layout = _connect_to_ray(job)
        connection.send(layout)
        node, user_home = ray.get_runtime_context().get_node_id(), job.user_home if job.address is None else None
        driver_info = DriverInfo(job.lane_config, node, code_digest(), user_home)
        if job.is_tuning:
            from orchestrator.lanes.tune_host import run_round

            connection.send(run_round(job, layout, driver_info, connection))
        else:
            connection.send(_run_queue(job, layout, driver_info, connection))
    except InputError as error:
        connection.send(error)
    except BrokenPipeError:
        pass  # The driver has exited, so there is nobody left to tell.


def _connect_to_ray(job: Job) -> Layout:
    """Start an embedded Ray or join the job's cluster, and work out which lanes fit on its nodes."""
    # Ray Tune cannot set environment variables for its actors alone, so they are set for the whole Ray job.
    environment = {"env_vars": ALLOCATOR_SETTINGS} if job.is_tuning else None
    if job.address is None:
        ray.init(
            "local", num_gpus=job.local_gpus, include_dashboard=False, log_to_driver=False, runtime_env=environment
        )
    else:
        try:
            ray.init(job.address, log_to_driver=False, runtime_env=environment)
        except Exception as error:
            raise InputError(f"cannot join the Ray cluster at {job.address}: {error}") from error
    requests = dict.fromkeys(task.request for task in job.tasks)
    nodes = [
        Node(node["Resources"].get("CPU", 0), node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]
    ]
    if job.address is not None:
        cluster_file = Path.home() / CLUSTER_FILE_ON_HEAD
        if cluster_file.exists() and "available_node_types" in (config := yaml.safe_load(cluster_file.read_bytes())):
            nodes = launchable_nodes(config)
        elif job.max_concurrent:
            return assume_layout(requests, job.max_concurrent, nodes)
    return compute_layout(requests, job.max_concurrent, nodes, node_memory_bytes(), embedded=job.address is None)


def _run_queue(job: Job, layout: Layout, driver_info: DriverInfo, connection: Connection) -> Ended:
    """Start the lanes that the queue asks for, and send their events to the driver until the job is over."""
    queue = on_node(driver_info.driver_node)(TrialQueue).remote(job.tasks, layout, job.max_attempts)
    # The driver sends nothing after the job, so the pipe becomes readable only when the driver closes it or dies.
    while not connection.poll(POLL_SECONDS):
        events, new_lanes, ended = ray.get(queue.poll.remote())
        for name, resources in new_lanes.items():
            lane = Lane(name, resources, queue, driver_info)
            threading.Thread(target=_run_lane, args=(lane,), daemon=True).start()
        for event in events:
            connection.send(event)
        if ended:
            return ended
    return Ended()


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
    no process group. It would also listen on every network interface, and make each lane's controller import torch.
    """
    ray_resources = {"CPU": lane.resources.cpus} | ({"GPU": lane.resources.gpus} if lane.resources.gpus else {})
    bad_nodes = ray.get(lane.queue.bad_nodes.remote())
    environment: dict[str, Any] = (
        {} if lane.resources.gpus else {"worker_runtime_env": {"env_vars": ALLOCATOR_SETTINGS}}
    )
    return DataParallelTrainer(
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
            **environment,
        ),
    )

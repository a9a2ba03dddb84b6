"""Ray's driver: starts the queue and the lanes, and passes their events up the pipe."""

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
from orchestrator.lanes.layout import launchable_nodes, lay_out, lay_out_on_trust
from orchestrator.lanes.messages import DIED, Ended, Job, Layout, Node, Refused
from orchestrator.lanes.queue import TrialQueue
from orchestrator.lanes.ray_internals import CLUSTER_FILE_ON_HEAD, before_each_start_of_workers, node_memory_bytes
from orchestrator.lanes.worker import DriverInfo, Lane
from orchestrator.source_files import code_digest
from trainables.training.allocator import ALLOCATOR_SETTINGS

POLL_SECONDS = 0.1


def serve(connection: Connection) -> None:
    job: Job = connection.recv()
    try:
        layout = _connect(job)
        connection.send(layout)
        node, user_home = ray.get_runtime_context().get_node_id(), job.user_home if job.address is None else None
        driver_info = DriverInfo(job.lane_config, node, code_digest(), user_home)
        if job.is_tuning:
            from orchestrator.lanes.tune_host import run_round

            connection.send(run_round(job, layout, driver_info, connection))
        else:
            connection.send(_run(job, layout, driver_info, connection))
    except InputError as error:
        connection.send(Refused(str(error)))
    except BrokenPipeError:
        pass  # the driver has gone


def _connect(job: Job) -> Layout:
    # Tune has no way to give an environment to its actors alone.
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
    nodes = [Node(n["Resources"].get("CPU", 0), n["Resources"].get("GPU", 0)) for n in ray.nodes() if n["Alive"]]
    if job.address is not None:
        cluster_file = Path.home() / CLUSTER_FILE_ON_HEAD
        if cluster_file.exists() and "available_node_types" in (config := yaml.safe_load(cluster_file.read_bytes())):
            nodes = launchable_nodes(config)
        elif job.max_concurrent:
            return lay_out_on_trust(requests, job.max_concurrent, nodes)
    return lay_out(requests, job.max_concurrent, nodes, node_memory_bytes(), embedded=job.address is None)


def _run(job: Job, layout: Layout, driver_info: DriverInfo, connection: Connection) -> Ended:
    queue = on_node(driver_info.driver_node)(TrialQueue).remote(job.tasks, layout, job.attempts)
    # The driver never writes again, so anything to read means that it has closed the pipe or died.
    while not connection.poll(POLL_SECONDS):
        events, opened, ended = ray.get(queue.turn.remote())
        for name, shape in opened.items():
            lane = Lane(name, shape, queue, driver_info)
            threading.Thread(target=_run_lane, args=(lane,), daemon=True).start()
        for event in events:
            connection.send(event)
        if ended:
            return ended
    return Ended()


def _run_lane(lane: Lane) -> None:
    """Restarts are the queue's and not Ray Train's, so that a lost trial can go to any lane at once."""
    try:
        _trainer(lane).fit()
    except Exception:
        traceback.print_exc()
        lane.queue.lane_lost.remote(lane.name, DIED, traceback.format_exc())


def _trainer(lane: Lane) -> DataParallelTrainer:
    # TorchTrainer's base class. All that TorchTrainer adds is a process group, which one worker does not need, which
    # listens on every interface, and for which each lane's controller would import torch.
    resources = {"CPU": lane.shape.cpus} | ({"GPU": lane.shape.gpus} if lane.shape.gpus else {})
    bad_nodes = ray.get(lane.queue.bad_nodes.remote())
    environment: dict[str, Any] = {} if lane.shape.gpus else {"worker_runtime_env": {"env_vars": ALLOCATOR_SETTINGS}}
    return DataParallelTrainer(
        lane.run,
        scaling_config=ScalingConfig(
            num_workers=1,
            use_gpu="GPU" in resources,
            resources_per_worker=resources,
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

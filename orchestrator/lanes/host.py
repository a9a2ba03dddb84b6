"""Ray's driver: starts the queue and the lanes, and passes their events up the pipe."""

import threading
import traceback
import uuid
from collections.abc import Callable
from dataclasses import replace
from importlib import metadata
from multiprocessing.connection import Connection
from pathlib import Path

import ray
from ray._common.utils import get_system_memory
from ray.train import RunConfig, ScalingConfig
from ray.train.v2.api.config import FailureConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from analysis.errors import InputError
from orchestrator.lanes.layout import Node, lay_out
from orchestrator.lanes.messages import Ended, Job, Layout, Refused
from orchestrator.lanes.queue import TrialQueue
from orchestrator.lanes.shipping import on_node
from orchestrator.lanes.worker import Lane

POLL_SECONDS = 0.1
MOST_FAILED_STARTS = 3


def serve(connection: Connection) -> None:
    job: Job = connection.recv()
    try:
        layout = _connect(job)
        connection.send(layout)
        connection.send(_run(job, layout, connection))
    except InputError as error:
        connection.send(Refused(str(error)))
    except BrokenPipeError:
        pass  # the driver has gone


def _connect(job: Job) -> Layout:
    if job.address is None:
        ray.init("local", num_gpus=job.local_gpus, include_dashboard=False, log_to_driver=False)
    else:
        try:
            ray.init(job.address, log_to_driver=False)
        except Exception as error:
            raise InputError(f"cannot join the Ray cluster at {job.address}: {error}") from error
    nodes = [Node(n["Resources"].get("CPU", 0), n["Resources"].get("GPU", 0)) for n in ray.nodes() if n["Alive"]]
    layout = lay_out(job.request, nodes, get_system_memory(), embedded=job.address is None)
    return replace(layout, lanes=min(layout.lanes, len(job.trials)))


def _run(job: Job, layout: Layout, connection: Connection) -> Ended:
    this_node = ray.get_runtime_context().get_node_id()
    queue = on_node(this_node)(TrialQueue).remote(job.trials)

    def new_lane() -> Lane:
        return Lane(
            name=f"lane-{uuid.uuid4().hex[:12]}",  # Ray Train would resume a run whose name it has seen
            queue=queue,
            layout=layout,
            dataset_folders=job.dataset_folders,
            driver_node=this_node,
            keep_weights=job.keep_weights,
            version=metadata.version("ordsweep"),
            user_home=job.user_home if job.address is None else None,
        )

    causes: list[str] = []
    threads = [threading.Thread(target=_keep_lane, args=(new_lane, causes), daemon=True) for _ in range(layout.lanes)]
    for thread in threads:
        thread.start()
    # The driver never writes again, so anything to read means that it has closed the pipe or died.
    while not connection.poll(POLL_SECONDS):
        any_lane_left = any(thread.is_alive() for thread in threads)
        events, done = ray.get(queue.drain.remote())
        for event in events:
            connection.send(event)
        if done:
            break
        if not any_lane_left:
            return Ended(f"no worker could be started. The last one ended with:\n{causes[-1]}")
    return Ended()


def _keep_lane(new_lane: Callable[[], Lane], causes: list[str]) -> None:
    """Run a lane until the queue is empty. Restarts are ours, so that a lost trial is requeued at once."""
    failed_starts = 0
    while failed_starts < MOST_FAILED_STARTS:
        lane = new_lane()
        try:
            _trainer(lane).fit()
            return
        except Exception:
            causes.append(traceback.format_exc())
            traceback.print_exc()
            in_a_trial = ray.get(lane.queue.lane_died.remote(lane.name, causes[-1]))
            failed_starts = 0 if in_a_trial else failed_starts + 1


def _trainer(lane: Lane) -> DataParallelTrainer:
    # TorchTrainer's base class. All that TorchTrainer adds is a process group, which one worker does not need, which
    # listens on every interface, and for which each lane's controller would import torch.
    resources = {"CPU": lane.layout.cpus} | ({"GPU": lane.layout.gpus} if lane.layout.gpus else {})
    return DataParallelTrainer(
        lane.run,
        scaling_config=ScalingConfig(num_workers=1, use_gpu="GPU" in resources, resources_per_worker=resources),
        run_config=RunConfig(
            name=lane.name,
            storage_path=str(Path("train").absolute()),
            failure_config=FailureConfig(max_failures=0, max_preemption_failures=0),
        ),
    )

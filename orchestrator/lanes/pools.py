"""Start lanes as the workers of Ray Train runs. The lanes that find room on one node together share a run, a *pool*.

Each run costs four helper processes on the driver's node, so a run for each lane would not fit there. A run holds its
hardware until its last worker ends, so one for the whole cluster would keep idle nodes from being released.
"""
# To a type checker, `ray.train` shows the classes of its first version.
# mypy: disable-error-code="call-arg, arg-type, list-item"

import threading
import time
import traceback
import uuid
from collections import defaultdict
from pathlib import Path
from typing import Any

import ray
from ray.train import BackendConfig, FailureConfig, RunConfig, ScalingConfig, UserCallback
from ray.train.backend import Backend
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util import get_current_placement_group, placement_group, placement_group_table, remove_placement_group

from orchestrator.environment import set_environment
from orchestrator.lanes.file_transfer import NODE_LABEL
from orchestrator.lanes.layout import MAX_LANES_IN_A_POOL
from orchestrator.lanes.messages import WORKER_DIED, LaneResources, LaneSettings, Pool, WorkerFault
from orchestrator.lanes.ray_settings import worker_environment

SECONDS_TO_GATHER = 2  # Lanes that find a node wait this long for others to find the same one.


def _run(pool: Pool) -> None:
    """Run the pool until its lanes exit or Ray Train gives it up, and then tell the queue."""
    cause = None
    try:
        _build_trainer(pool).fit()
    except Exception as error:
        traceback.print_exc()
        # The wait for hardware times out if the node has gone, or another sweep has taken it. That is nobody's fault.
        if type(getattr(error, "controller_failure", None)).__name__ != "WorkerGroupStartupTimeoutError":
            cause = traceback.format_exc()
    # If Ray Train's controller is killed, it takes a dashboard for Ray to free the run's hardware.
    if (group := ray.get(pool.queue.pool_ended.remote(pool.lanes, cause))) and cause:
        remove_placement_group(group)


def _build_trainer(pool: Pool) -> Any:
    scaling = ScalingConfig(
        num_workers=len(pool.lanes) * pool.resources.workers,
        use_gpu=pool.resources.gpus > 0,
        resources_per_worker=_bundle(pool.resources),
        # A run keeps asking the autoscaler for room. If it named no nodes, that could keep an idle one from going.
        label_selector=[{NODE_LABEL: node} for node in pool.nodes * len(pool.lanes)],
    )
    run = RunConfig(
        name=f"pool-{uuid.uuid4().hex[:12]}",  # Ray Train would resume an earlier run that had the same name.
        storage_path=str(Path("train").absolute()),
        # The queue counts a job's attempts, and asks for another pool if this one cannot start.
        failure_config=FailureConfig(max_failures=-1, controller_failure_limit=0),
        worker_runtime_env={"env_vars": worker_environment(pool.settings.location, pool.resources)},
        callbacks=[_TellTheQueue(pool)],
    )

    def work() -> None:
        set_environment()  # A worker on a cluster is no child of the driver.
        from orchestrator.lanes.lane import run_lane

        pool.queue.note_hardware.remote(pool.lanes, get_current_placement_group())
        run_lane(pool)

    if pool.resources.workers == 1:  # Unlike TorchTrainer, its base class does not load torch on the driver's node.
        return DataParallelTrainer(work, backend_config=_IndependentConfig(), scaling_config=scaling, run_config=run)
    from ray.train.torch import TorchConfig, TorchTrainer

    class DdpConfig(TorchConfig):  # Its base class makes each worker's own GPU the current one.
        backend_cls = _SharingGpus

    return TorchTrainer(work, torch_config=DdpConfig(), scaling_config=scaling, run_config=run)


class _IndependentWorkers(Backend):
    has_replica_groups = True  # Ray Train then replaces a worker that dies, and leaves the others alone.


class _IndependentConfig(BackendConfig):
    backend_cls = _IndependentWorkers


class _SharingGpus(Backend):
    """Lets the workers of a node see each other's GPUs, as NCCL needs. The lane sets up the process group itself."""

    share_cuda_visible_devices = True


class _TellTheQueue(UserCallback):
    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        faults = {}
        # If one worker of a lane has died, that explains the errors of the others, and so it comes last.
        for rank, error in sorted(worker_exceptions.items(), key=lambda item: not isinstance(item[1], WorkerFault)):
            died = WorkerFault(WORKER_DIED, "".join(traceback.format_exception(error)))
            faults[self._pool.lane_of(rank)] = error if isinstance(error, WorkerFault) else died
        if not ray.get(self._pool.queue.workers_lost.remote(self._pool.lanes, faults)):
            raise RuntimeError("this pool has no worker left")  # An error here ends the run.


class _Reservation:
    """Asks Ray, and so its autoscaler, for one lane's hardware. Unlike a run that waits, it costs no process."""

    def __init__(self, resources: LaneResources, selector: dict[str, str]) -> None:
        self.resources, self.selector = resources, selector
        self.nodes: tuple[str, ...] = ()  # of each worker, once it has been granted
        bundles = [_bundle(resources)] * resources.workers
        self.group = placement_group(bundles, bundle_label_selector=[selector] * resources.workers)
        self._granted = self.group.ready()

    def is_granted(self) -> bool:
        if not self.nodes and ray.wait([self._granted], timeout=0)[0]:
            nodes = placement_group_table(self.group)["bundles_to_node_id"].values()
            self.nodes = tuple(nodes if all(nodes) else ())  # A node may have been lost meanwhile.
        return bool(self.nodes)


class Pools:
    """Finds nodes for the lanes that the queue asks for, and starts their pools."""

    def __init__(self, settings: LaneSettings, queue: Any) -> None:
        self._settings, self._queue = settings, queue
        self._reservations: dict[str, _Reservation] = {}  # by lane name
        self._gathering_since: float | None = None
        self._threads: list[threading.Thread] = []

    def tend(self, unplaced: dict[str, LaneResources], to_avoid: set[str], only_node: str | None = None) -> None:
        """Ask for these lanes' hardware, and start those that have got it. The host calls this often."""
        self._reserve(unplaced, to_avoid, only_node)
        granted = {name: each for name, each in self._reservations.items() if each.is_granted()}
        self._gathering_since = (self._gathering_since or time.monotonic()) if granted else None
        if self._gathering_since is None:
            return
        if len(granted) < len(unplaced) and time.monotonic() - self._gathering_since < SECONDS_TO_GATHER:
            return
        # A run reserves its hardware anew. The lanes that still wait are first told to keep off it.
        self._reservations = {name: each for name, each in self._reservations.items() if name not in granted}
        waiting = {name: each.resources for name, each in self._reservations.items()}
        self._reserve(waiting, to_avoid.union(*(each.nodes for each in granted.values())), only_node)
        alike = defaultdict(list)
        for name, reservation in granted.items():
            remove_placement_group(reservation.group)
            alike[reservation.resources, reservation.nodes].append(name)
        for (resources, nodes), names in alike.items():
            size = MAX_LANES_IN_A_POOL if resources.workers == 1 else 1
            for first in range(0, len(names), size):
                self._start(names[first : first + size], resources, nodes)

    def wait(self, seconds: float) -> None:
        """Give up all reservations, and wait at most this long for the pools to end."""
        self._reserve({}, set())
        deadline = time.monotonic() + seconds
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _reserve(self, lanes: dict[str, LaneResources], to_avoid: set[str], only_node: str | None = None) -> None:
        """Make the reservations match these lanes. One that still waits, but for other nodes, is made anew."""
        nodes = only_node or (f"!in({','.join(sorted(to_avoid))})" if to_avoid else None)
        selector, lanes = {NODE_LABEL: nodes} if nodes else {}, {} if only_node in to_avoid else lanes
        for name, reservation in list(self._reservations.items()):
            if name not in lanes or (reservation.selector != selector and not reservation.nodes):
                remove_placement_group(self._reservations.pop(name).group)
        for name in lanes:
            if name not in self._reservations:
                self._reservations[name] = _Reservation(lanes[name], selector)

    def _start(self, lanes: list[str], resources: LaneResources, nodes: tuple[str, ...]) -> None:
        ray.get(self._queue.place.remote(lanes, set(nodes)))
        pool = Pool(lanes, resources, nodes, self._settings, self._queue, ray.get_runtime_context().get_node_id())
        (thread := threading.Thread(target=_run, args=[pool], daemon=True)).start()
        self._threads = [*(each for each in self._threads if each.is_alive()), thread]


def _bundle(resources: LaneResources) -> dict[str, float]:
    return {"CPU": resources.cpus} | ({"GPU": resources.gpus} if resources.gpus else {})

"""The function that Ray Train runs in each worker of a pool. Only workers import this module, since it loads torch."""

import os
import socket
import threading
import time
import uuid
from datetime import timedelta
from functools import partial
from ipaddress import ip_address
from pathlib import Path

import psutil
import ray
import ray.train.collective
from torch import distributed

from orchestrator.lanes import quick_imports
from orchestrator.lanes.file_transfer import reachable_storage
from orchestrator.lanes.messages import Pool
from orchestrator.lanes.queue import Turn
from orchestrator.lanes.worker import Worker, uses_cuda
from trainables.world import ALONE, World

SECONDS_BETWEEN_TURNS = 0.2
SECONDS_TO_MEET = 300
# After they have met, a worker may wait for hours while another downloads a dataset. The host watches for stalls.
PATIENCE_WITH_OTHER_WORKERS = timedelta(days=7)


def run_lane(pool: Pool) -> None:
    """Do jobs from the queue until it says to exit. A WorkerFault makes Ray Train replace this process."""
    node = ray.get_runtime_context().get_node_id()
    name = pool.lane_of(rank := ray.train.get_context().get_world_rank())
    world = _join_the_other_workers(pool, rank) if pool.resources.workers > 1 else ALONE
    # The nodes of an embedded Ray share the driver's file system.
    storage, sees_drivers_disk = pool.settings.storage, pool.settings.location.is_embedded or node == pool.driver_node
    # Events go straight to the queue, because `ray.train.report` would wait for all the lanes of the pool.
    report = partial(pool.queue.report.remote, name)
    worker = Worker(
        pool.settings,
        pool.resources,
        report,
        storage if sees_drivers_disk else reachable_storage(storage, pool.driver_node),
        node,
        world,
    )
    quick_imports.restore()
    while True:
        turn = world.broadcast(ray.get(pool.queue.take.remote(name, node, os.getpid())) if world.rank == 0 else None)
        if turn is Turn.EXIT:
            return
        if not isinstance(turn, list):
            time.sleep(SECONDS_BETWEEN_TURNS)
            continue
        for result in worker.attempt(turn):
            if world.rank == 0:
                ray.get(report(result))


def _join_the_other_workers(pool: Pool, rank: int) -> World:
    """Set up torch's process group on the network that Ray uses.

    Ray Train's own set-up listens on every interface, even on one machine, and depends on what host names resolve to.
    """
    address = ray.util.get_node_ip_address()
    is_loopback = ip_address(address).is_loopback
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            if is_loopback:  # Between nodes, NCCL knows best which of several networks is the fastest.
                os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    # Ray Train starts each worker in a private folder of its run.
    meeting_place = f"file://{Path.cwd() / uuid.uuid4().hex}" if is_loopback else _free_tcp_address(address)
    (deadline := threading.Timer(SECONDS_TO_MEET, _give_up_meeting, [pool])).start()
    distributed.init_process_group(
        "nccl" if uses_cuda(pool.resources) else "gloo",
        ray.train.collective.broadcast_from_rank_zero(meeting_place),
        PATIENCE_WITH_OTHER_WORKERS,
        world_size=pool.resources.workers,
        rank=rank,
    )
    (world := World.of_process_group()).broadcast(None)  # NCCL connects only when it is first used.
    deadline.cancel()
    return world


def _give_up_meeting(pool: Pool) -> None:
    cause = "the workers of one trial cannot reach each other. Every port must be open between their nodes."
    ray.get(pool.queue.pool_ended.remote(pool.lanes, cause))
    os._exit(1)


def _free_tcp_address(host: str) -> str:
    is_ipv6 = ip_address(host).version == 6
    with socket.socket(socket.AF_INET6 if is_ipv6 else socket.AF_INET) as probe:
        probe.bind((host, 0))
        return f"tcp://{f'[{host}]' if is_ipv6 else host}:{probe.getsockname()[1]}"

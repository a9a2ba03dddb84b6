"""What a cluster's head node can carry. Run: python benchmarks/head.py [memory|epochs]

`memory` trains on Ray clusters whose nodes are all on this machine, and needs about 14 GB. `epochs` trains nothing: it
gives made-up epochs to the driver's own code, which writes them to a real MLflow server.
"""

import json
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
from hardware import hardware

from orchestrator.environment import set_environment

set_environment()  # The imports below load MLflow.
# ruff: noqa: E402

from orchestrator.lanes.host import join_epochs
from orchestrator.lanes.messages import EpochsEnded
from orchestrator.lanes.processes import kill_session
from orchestrator.lanes.ray_settings import ray_environment
from orchestrator.lanes.worker import SECONDS_BETWEEN_EPOCH_REPORTS
from orchestrator.planning.plan import prepare
from orchestrator.store.home import Home
from orchestrator.store.recorder import RunRecorder
from orchestrator.store.ui import server_command
from orchestrator.sweep.sweep_file import load_sweep
from trainables.outcome import Epoch

NODE_COUNTS, LANES_PER_NODE, FULL_CLUSTER = (1, 2, 4), 4, 128
OFFERED_EPOCHS_PER_SECOND, SECONDS_OF_EPOCHS = 2000, 30
# Its loss waits in the workers for ever, so that all lanes are measured while they hold a trial.
PLUGIN = """
import os, pathlib, sys, time, ordsweep

def held(outputs, labels, weights):
    if "default_worker" in sys.argv[0]:
        pathlib.Path({gate!r}, str(os.getpid())).touch()
        time.sleep(3600)
    return weights @ outputs[:, 0]

METHODS = {{"held": ordsweep.Method(loss=held)}}
""".lstrip()


def sweep_of(n_trials: int, **settings: object) -> dict[str, object]:
    datasets = {"drawn": {"format": "synthetic", "patients": 60, "size": 16}}
    return {"name": "wide", "datasets": datasets, "architectures": ["tiny"], "splits": {"count": n_trials}} | settings


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for_port(port: int) -> None:
    while not any(each.status == "LISTEN" and each.laddr.port == port for each in psutil.net_connections()):
        time.sleep(0.5)


@contextmanager
def running(command: list[str], folder: Path, environment: dict[str, str]) -> Iterator[psutil.Process]:
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=quiet, start_new_session=True) as process:
        try:
            yield psutil.Process(process.pid)
        finally:
            kill_session(process.pid)


def memory_bytes(*parents: psutil.Process) -> int:
    """Add up the processes' own pages, and count once the pages of each file that they share."""
    own, shared = 0, Counter[str]()
    for process in {each for parent in parents for each in [parent, *parent.children(recursive=True)]}:
        with suppress(psutil.Error):
            for part in process.memory_maps():
                own += part.private_clean + part.private_dirty
                shared[part.path] = max(shared[part.path], part.shared_clean + part.shared_dirty)
    return own + shared.total()


def head_bytes_with(n_nodes: int) -> int:
    """Measure the head node's Ray, the driver and the host, while every lane of this many nodes holds a trial."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name, ExitStack() as processes:
        folder, port, n_lanes = Path(name), free_port(), n_nodes * LANES_PER_NODE
        (gate := folder / "gate").mkdir()
        (folder / "held.py").write_text(PLUGIN.format(gate=str(gate)))
        sweep = sweep_of(n_lanes, plugins=["held.py"], methods=["held"], resources={"gpus": 0})
        (folder / "sweep.yaml").write_text(json.dumps(sweep))
        environment, address = ray_environment(folder, embedded=True, has_other_nodes=True), f"127.0.0.1:{port}"
        ray_start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--num-gpus=0"]
        head_options = ["--head", f"--port={port}", "--num-cpus=0"]
        head = processes.enter_context(running([*ray_start, *head_options], folder, environment))
        wait_for_port(port)
        worker_options = [f"--address={address}", f"--num-cpus={LANES_PER_NODE}", "--object-store-memory=100000000"]
        worker_options += [f"--{name}-port=0" for name in ("min-worker", "max-worker", "dashboard-agent-listen")]
        for _ in range(n_nodes):
            processes.enter_context(running([*ray_start, *worker_options], folder, environment))
            time.sleep(5)
        time.sleep(15)  # The driver counts only the nodes that have joined.
        command = [sys.executable, "-m", "orchestrator", "run", "sweep.yaml", "--address", address]
        driver = processes.enter_context(running(command, folder, environment))
        while len(list(gate.iterdir())) < n_lanes:
            if driver.status() == psutil.STATUS_ZOMBIE:
                raise RuntimeError("the sweep ended before every lane had a trial")
            time.sleep(1)
        time.sleep(10)
        return memory_bytes(head, driver)


def measure_memory() -> None:
    sizes = []
    for n_nodes in NODE_COUNTS:
        sizes.append(head_bytes_with(n_nodes) / 1e9)
        print(f"the head node with {n_nodes} x {LANES_PER_NODE} trials at once: {sizes[-1]:.2f} GB", flush=True)
    per_node, fixed = np.polyfit(NODE_COUNTS, sizes, 1)
    full = fixed + FULL_CLUSTER / LANES_PER_NODE * per_node
    print(f"one more node: {per_node:.2f} GB; extrapolated to {FULL_CLUSTER} trials: {full:.1f} GB")


def measure_epochs() -> None:
    """Have every lane report as a worker does, and let the driver take whatever has piled up since it last looked."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as processes:
        (stored := Home(folder)).client(create=True)
        command, environment = server_command(stored, port := free_port())
        processes.enter_context(running(command, Path(folder), environment))
        wait_for_port(port)
        home = Home(folder, f"http://127.0.0.1:{port}")
        plan = prepare(load_sweep(sweep_of(FULL_CLUSTER, methods=["nominal"])), home.datasets).plan
        recorder, by_id = RunRecorder(home, plan), {planned.id: planned for planned in plan.trials}
        for planned in plan.trials:
            recorder.start(planned)
        per_report = OFFERED_EPOCHS_PER_SECOND * SECONDS_BETWEEN_EPOCH_REPORTS // FULL_CLUSTER
        n_reports, n_taken, started = SECONDS_OF_EPOCHS // SECONDS_BETWEEN_EPOCH_REPORTS, 0, time.monotonic()
        values = np.random.default_rng(0).random((n_reports * per_report + 1, 4)).tolist()
        while n_taken < n_reports:
            n_sent = min(n_reports, 1 + int((time.monotonic() - started) // SECONDS_BETWEEN_EPOCH_REPORTS))
            numbers = [
                range(report * per_report + 1, (report + 1) * per_report + 1) for report in range(n_taken, n_sent)
            ]
            events = [EpochsEnded(id_, [Epoch(n, *values[n]) for n in each]) for each in numbers for id_ in by_id]
            for event in join_epochs(events):
                recorder.log_epochs(by_id[event.job_id], event.epochs)
            n_taken = n_sent
            time.sleep(0.01)
        seconds = max(time.monotonic() - started, SECONDS_OF_EPOCHS)
        runs = recorder.client.search_runs([recorder.experiment.experiment_id])
        n_stored = sum(len(recorder.client.get_metric_history(run.info.run_id, "val_loss")) for run in runs)
    print(f"{n_stored:,} epochs of {FULL_CLUSTER} trials stored in {seconds:.1f} s: {n_stored / seconds:,.0f} a second")


if __name__ == "__main__":
    print(hardware())
    for measure in sys.argv[1:] or ["memory", "epochs"]:
        {"memory": measure_memory, "epochs": measure_epochs}[measure]()

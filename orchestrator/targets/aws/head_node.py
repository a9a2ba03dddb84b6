"""Keep an MLflow server running on the head node, keep copying its store to S3, and keep steering the autoscaler."""

import os
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

from analysis.errors import RunError
from analysis.outages import waiting_out_outages
from analysis.report.manifest import MANIFEST, remove_report
from orchestrator.console import say, warn
from orchestrator.lanes.processes import kill_session
from orchestrator.lanes.ray_settings import CLUSTER_FILE_ON_HEAD
from orchestrator.store import database
from orchestrator.store.home import Home
from orchestrator.store.lease import home_lease, interrupt_holder
from orchestrator.store.report_folders import folders_of_sweep
from orchestrator.store.ui import LOOPBACK, require_free_port, server_command
from orchestrator.targets.aws import MLFLOW_PORT
from orchestrator.targets.aws.cluster_file import ClusterFile
from orchestrator.targets.aws.fall_back import keep_steering
from orchestrator.targets.aws.store_copy import StoreCopy

SQLITE_COPY_SECONDS = 30
POSTGRESQL_COPY_SECONDS = 600  # A PostgreSQL store outlives the head node, so its copy is needed only for `pull`.
PORT_ADVICE = "End the process that holds it."
SERVER_LEASE = ".server"  # This cannot clash with a sweep's lease, because no sweep's name starts with a dot.


class HeadNode:
    """The head node's view of the cluster, built from the cluster file that `ray up` has left on this machine.

    `direct_home` and `served_home` are the same home. The first opens the store's database itself, and the second
    goes through the MLflow server.
    """

    def __init__(self) -> None:
        self.cluster = ClusterFile.read(Path.home() / CLUSTER_FILE_ON_HEAD)
        # MLflow makes S3 clients of its own, here and in its server. Without this they would sign for us-east-1.
        os.environ["AWS_DEFAULT_REGION"] = self.cluster.region
        folder, storage = Path.home() / "ordsweep-runs", self.cluster.storage
        self.direct_home = Home(folder, self.cluster.values.store or database.uri_of(folder / "mlflow.db"), storage)
        self.served_home = Home(folder, f"http://{LOOPBACK}:{MLFLOW_PORT}", storage)
        self.store_copy = StoreCopy(self.direct_home, storage)

    def forget_deleted_sweeps(self) -> None:
        """Remove what `delete` cannot reach through the tunnel: reports on this disk, and the store's freed rows."""
        home = self.direct_home
        reports = {manifest.parent for manifest in home.folder.glob(f"reports/*/{MANIFEST}")}
        for sweep in home.client().search_experiments() if reports else ():
            reports -= set(folders_of_sweep(home, sweep))
        for folder in reports:
            remove_report(folder)
        home.compact_store()


def serve(node: HeadNode) -> None:
    """Restore the store from S3 if need be, then run MLflow until interrupted. Restart MLflow whenever it exits."""
    with home_lease(node.direct_home, SERVER_LEASE):
        require_free_port(MLFLOW_PORT, PORT_ADVICE)
        threading.Thread(target=keep_steering, args=(node.cluster.path,), daemon=True).start()
        with waiting_out_outages(say):
            node.store_copy.restore()
        node.direct_home.client(create=True)  # This creates or migrates the store.
        command, environment = server_command(node.direct_home, MLFLOW_PORT)
        try:
            while True:
                server = subprocess.Popen(command, env=environment, start_new_session=True)
                try:
                    _copy_store_until_server_exits(node, server)
                finally:
                    kill_session(server.pid)
                say(f"MLflow ended with status {server.wait()}. Starting it again.")
                time.sleep(1)
        finally:
            _try_to_copy_store(node)


def serve_detached(node: HeadNode) -> None:
    """Start `serve` in a background process, and return once MLflow answers.

    The server of an earlier `ray up` is stopped first, because it may be running older code.
    """
    interrupt_holder(node.direct_home, SERVER_LEASE)
    require_free_port(MLFLOW_PORT, PORT_ADVICE)
    log_file = node.direct_home.log_file(SERVER_LEASE)
    with log_file.open("wb") as log:
        command = [sys.executable, "-P", "-m", "orchestrator", "cluster", "serve"]
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
    with log_file.open(errors="replace") as log:
        while not _mlflow_is_up():
            has_ended = server.poll() is not None
            sys.stderr.write(log.read())
            if has_ended:
                raise RunError("MLflow did not start")
            time.sleep(0.3)
        sys.stderr.write(log.read())


def _copy_store_until_server_exits(node: HeadNode, server: subprocess.Popen) -> None:
    interval = SQLITE_COPY_SECONDS if node.direct_home.owns_store else POSTGRESQL_COPY_SECONDS
    while True:
        started = time.monotonic()
        _try_to_copy_store(node)
        with suppress(subprocess.TimeoutExpired):
            server.wait(max(1, interval - (time.monotonic() - started)))
            return


def _try_to_copy_store(node: HeadNode) -> None:
    try:
        node.store_copy.save()
    except Exception as error:  # The server must stay up, and the next copy makes up for this one.
        warn(f"the store was not copied to S3: {error}")


def _mlflow_is_up() -> bool:
    with closing(HTTPConnection(LOOPBACK, MLFLOW_PORT, timeout=5)) as connection, suppress(OSError):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False

"""On the head: keep an MLflow server up, and its store copied to S3."""

import subprocess
import sys
import time
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path

from analysis.errors import RunError
from orchestrator.console import say, warn
from orchestrator.lanes.processes import end_session
from orchestrator.lanes.ray_internals import CLUSTER_FILE_ON_HEAD
from orchestrator.store import database
from orchestrator.store.home import Home
from orchestrator.store.lease import home_lease, interrupt_holder
from orchestrator.store.outages import retry_store_call
from orchestrator.store.ui import LOOPBACK, require_free_port, server_command
from orchestrator.targets.aws import MLFLOW_PORT
from orchestrator.targets.aws.cluster_file import ClusterFile
from orchestrator.targets.aws.store_copy import StoreCopy

SQLITE_COPY_SECONDS = 30
POSTGRESQL_COPY_SECONDS = 600  # it outlives the head by itself; its copy is only for `pull`
PORT_ADVICE = " End the process that holds it."
LEASE = ".server"  # no sweep's name starts with a dot


class Head:
    """What `ray up` has left on this machine."""

    def __init__(self) -> None:
        self.cluster = ClusterFile.read(Path.home() / CLUSTER_FILE_ON_HEAD)
        folder, storage = Path.home() / "ordsweep-runs", self.cluster.storage
        self.direct = Home(folder, self.cluster.values.store or database.uri_of(folder / "mlflow.db"), storage)
        self.served = Home(folder, f"http://{LOOPBACK}:{MLFLOW_PORT}", storage)
        self.store_copy = StoreCopy(self.direct, storage)


def serve(head: Head) -> None:
    with home_lease(head.direct, LEASE):
        require_free_port(MLFLOW_PORT, PORT_ADVICE)
        retry_store_call(head.store_copy.restore)
        head.direct.client(create=True)  # creates or migrates it
        command, environment = server_command(head.direct, MLFLOW_PORT)
        try:
            while True:
                server = subprocess.Popen(command, env=environment, start_new_session=True)
                try:
                    _keep_copying(head, server)
                finally:
                    end_session(server.pid)
                say(f"MLflow ended with status {server.wait()}. Starting it again.")
                time.sleep(1)
        finally:
            _save(head)


def serve_detached(head: Head) -> None:
    """Returns once MLflow answers. It replaces the server of an earlier `ray up`, which may run older code."""
    interrupt_holder(head.direct, LEASE)
    require_free_port(MLFLOW_PORT, PORT_ADVICE)
    log_file = head.direct.log_file(LEASE)
    with log_file.open("wb") as log:
        command = [sys.executable, "-P", "-m", "orchestrator", "cluster", "serve"]
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
    with log_file.open(errors="replace") as log:
        while not _answers():
            has_ended = server.poll() is not None
            sys.stderr.write(log.read())
            if has_ended:
                raise RunError("MLflow did not start")
            time.sleep(0.3)
        sys.stderr.write(log.read())


def _keep_copying(head: Head, server: subprocess.Popen) -> None:
    interval = SQLITE_COPY_SECONDS if head.direct.owns_store else POSTGRESQL_COPY_SECONDS
    while True:
        started = time.monotonic()
        _save(head)
        with suppress(subprocess.TimeoutExpired):
            server.wait(max(1, interval - (time.monotonic() - started)))
            return


def _save(head: Head) -> None:
    try:
        head.store_copy.save()
    except Exception as error:  # the server must stay up, and the next copy makes up for this one
        warn(f"the store was not copied to S3: {error}")


def _answers() -> bool:
    connection = HTTPConnection(LOOPBACK, MLFLOW_PORT, timeout=5)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()

"""The MLflow UI, for this computer only."""

import os
import socket
import sys
from typing import TYPE_CHECKING

from analysis.errors import InputError
from orchestrator.console import say
from orchestrator.store.home import Home

if TYPE_CHECKING:
    from mlflow import MlflowClient

LOOPBACK = "127.0.0.1"
TRAINING_VIEW = "workflowType=machine_learning"  # the UI otherwise opens on its pages for language models


def serve_ui(home: Home, port: int) -> None:
    if home.is_served:
        print(f"The store is an MLflow server, which has its own UI: {home.shown_store}")
        return
    client = home.client()  # refuses a missing store, and mends the addresses in a moved one
    require_free_port(port)
    print_addresses(client, f"http://{LOOPBACK}:{port}")
    say("It is ready in a few seconds. Ctrl-C stops it.")
    os.execve(sys.executable, *server_command(home, port))


def print_addresses(client: "MlflowClient", server: str) -> None:
    from analysis.results.runs import PLAN_TAG

    print(f"MLflow UI: {server}  (choose Model training at its top left)")
    for sweep in (each for each in client.search_experiments() if PLAN_TAG in each.tags):
        print(f"  runs of {sweep.name}: {server}/{runs_page(sweep.experiment_id)}")
    print(f"  registered models: {server}/#/models?{TRAINING_VIEW}", flush=True)


def runs_page(experiment_id: str) -> str:
    return f"#/experiments/{experiment_id}/runs?{TRAINING_VIEW}"


def require_free_port(port: int, advice: str = " Choose another with --port.") -> None:
    try:
        socket.create_server((LOOPBACK, port)).close()
    except OSError as error:
        raise InputError(f"cannot listen on port {port} ({os.strerror(error.errno or 0)}).{advice}") from None


def server_command(home: Home, port: int) -> tuple[list[str], dict[str, str]]:
    """A slim MLflow server, and its environment."""
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--host", LOOPBACK, "--port", str(port)]
    command += ["--workers", "1", "--no-serve-artifacts", "--default-artifact-root", home.artifact_root]
    command += ["--uvicorn-opts", "--log-level warning"]
    return command, os.environ | {
        "MLFLOW_BACKEND_STORE_URI": home.tracking_uri,  # not an argument, where others could read a password
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # a dozen processes that nothing here uses
        "MLFLOW_ENABLE_AI_GATEWAY": "false",
        "PYTHONSAFEPATH": "1",
    }

"""Serve the MLflow UI so that only this computer can reach it."""

import os
import socket
import sys
from typing import TYPE_CHECKING

from analysis.errors import InputError
from orchestrator.console import say
from orchestrator.store.home import Home

if TYPE_CHECKING:
    from analysis.stored.run_store import RunStore

LOOPBACK = "127.0.0.1"


def serve_ui(home: Home, port: int) -> None:
    """Replace this process with an MLflow server for the home's store. If the store is a server, print its address."""
    if home.is_served:
        print(f"The store is an MLflow server, which has its own UI: {home.store_display_name}")
        return
    client = home.client()  # This refuses a missing store, and updates the addresses in one that has moved.
    require_free_port(port)
    print_addresses(client, f"http://{LOOPBACK}:{port}")
    say("The UI will be ready in a few seconds. Press Ctrl-C to stop it.")
    os.execve(sys.executable, *server_command(home, port))


def print_addresses(client: "RunStore", server: str) -> None:
    """Print links to the UI at `server`, to the pages of each sweep, and to the registered models."""
    from analysis.stored.runs import PLAN_TAG, find_report
    from orchestrator.store.display import TRAINING_PAGES, pages_of
    from orchestrator.store.upgrade import upgrade_display

    print(f"MLflow UI: {server}  (choose Model training at its top left)")
    for sweep in (experiment for experiment in client.search_experiments() if PLAN_TAG in experiment.tags):
        upgrade_display(client, sweep)
        for title, address in pages_of(sweep, find_report(client, sweep)).items():
            print(f"  {title} of {sweep.name}: {server}/{address}")
    print(f"  registered models: {server}/#/models?{TRAINING_PAGES}", flush=True)


def require_free_port(port: int, advice: str = "Choose another with --port.") -> None:
    try:
        socket.create_server((LOOPBACK, port)).close()
    except OSError as error:
        raise InputError(f"cannot listen on port {port} ({os.strerror(error.errno or 0)}). {advice}") from None


def server_command(home: Home, port: int) -> tuple[list[str], dict[str, str]]:
    """Return the command and the environment that start an MLflow server with its unneeded features turned off."""
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--host", LOOPBACK, "--port", str(port)]
    command += ["--workers", "1", "--no-serve-artifacts", "--default-artifact-root", home.artifact_root]
    command += ["--uvicorn-opts", "--log-level warning"]
    return command, os.environ | {
        # The address may hold a password, which other users could read if it were on the command line.
        "MLFLOW_BACKEND_STORE_URI": home.tracking_uri,
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # It would start a dozen processes that nothing here uses.
        "MLFLOW_ENABLE_AI_GATEWAY": "false",
        "PYTHONSAFEPATH": "1",
    }

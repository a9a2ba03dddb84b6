"""The MLflow UI on a home's store, for this computer only."""

import os
import socket
import sys
from typing import NoReturn

from analysis.errors import InputError
from orchestrator.home import Home

LOOPBACK = "127.0.0.1"


def serve_ui(home: Home, port: int) -> None:
    if home.tracking_uri.startswith(("http:", "https:")):
        print(f"The store is an MLflow server, which has its own UI: {home.shown_store}")
        return
    home.client()  # refuses a missing store, and mends the addresses in a moved one
    try:
        socket.create_server((LOOPBACK, port)).close()
    except OSError as error:
        raise InputError(
            f"cannot listen on port {port} ({os.strerror(error.errno or 0)}). Choose another with --port."
        ) from None
    print(f"MLflow UI: http://{LOOPBACK}:{port}  (ready in a few seconds; Ctrl-C stops it)", flush=True)
    _become_server(home, port)


def _become_server(home: Home, port: int) -> NoReturn:
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--host", LOOPBACK, "--port", str(port)]
    command += ["--workers", "1", "--no-serve-artifacts", "--default-artifact-root", home.artifacts.as_uri()]
    command += ["--uvicorn-opts", "--log-level warning"]
    environment = os.environ | {
        "MLFLOW_BACKEND_STORE_URI": home.tracking_uri,  # not an argument, where others could read a password
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # a dozen processes that nothing here uses
        "PYTHONSAFEPATH": "1",
    }
    os.execve(sys.executable, command, environment)

"""The MLflow UI, for this computer only."""

import os
import socket
import sys

from analysis.errors import InputError
from orchestrator.home import Home

LOOPBACK = "127.0.0.1"


def serve_ui(home: Home, port: int) -> None:
    if home.is_served:
        print(f"The store is an MLflow server, which has its own UI: {home.shown_store}")
        return
    home.client()  # refuses a missing store, and mends the addresses in a moved one
    require_free_port(port)
    print(f"MLflow UI: http://{LOOPBACK}:{port}  (ready in a few seconds; Ctrl-C stops it)", flush=True)
    os.execve(sys.executable, *server_command(home, port))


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
        "PYTHONSAFEPATH": "1",
    }

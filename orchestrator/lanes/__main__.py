"""The entry point of the host process, which `client` starts.

Its arguments are the file descriptor of its end of the pipe, and a scratch folder that it deletes when it exits.
"""

import os
import shutil
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

from orchestrator.lanes import quick_imports  # noqa: F401
from orchestrator.lanes.host import serve
from orchestrator.lanes.processes import kill_session

if __name__ == "__main__":
    pipe_descriptor, scratch = int(sys.argv[1]), Path(sys.argv[2])
    os.set_inheritable(pipe_descriptor, False)
    try:
        serve(Connection(pipe_descriptor))
    except Exception:
        traceback.print_exc()
    finally:
        # The driver also cleans up, but it may have been killed. `ray.shutdown` cannot be used here, because threads
        # that are still waiting for a pool would abort the process half way through the shutdown. On a cluster that
        # this process joined, Ray frees the job's workers by itself when this process ends.
        kill_session(os.getpid())
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)

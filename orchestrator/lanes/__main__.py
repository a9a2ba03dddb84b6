"""The process that `client` starts. Its argument is its end of the pipe."""

import os
import shutil
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import ray

from orchestrator.lanes.host import serve

if __name__ == "__main__":
    pipe, scratch = int(sys.argv[1]), Path(sys.argv[2])
    os.set_inheritable(pipe, False)
    try:
        serve(Connection(pipe))
    except Exception:
        traceback.print_exc()
    finally:
        # Threads that wait on a lane abort the process if they outlive Ray's connection, so the cluster goes first.
        node = ray._private.worker._global_node
        if node is not None and node.is_head():
            node.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)
        shutil.rmtree(scratch, ignore_errors=True)  # the driver does this too, unless it was killed
        os._exit(0)

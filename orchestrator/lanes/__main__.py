"""The process that `client` starts. Its argument is its end of the pipe."""

import os
import shutil
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

from orchestrator.lanes.host import serve
from orchestrator.lanes.processes import end_session

if __name__ == "__main__":
    pipe, scratch = int(sys.argv[1]), Path(sys.argv[2])
    os.set_inheritable(pipe, False)
    try:
        serve(Connection(pipe))
    except Exception:
        traceback.print_exc()
    finally:
        # The driver tidies up too, but it may have been killed. `ray.shutdown` would not do: threads that still wait
        # on a lane abort the process half way through it. A joined cluster frees a job's workers when its driver ends.
        end_session(os.getpid())
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)

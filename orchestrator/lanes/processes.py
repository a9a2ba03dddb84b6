"""Kill the processes that the host started.

They are found by their Unix session. Ray's processes change their parent and process group, but keep their session.
"""

import os
from contextlib import suppress

import psutil


def kill_session(session: int) -> None:
    """Kill every process in the session, apart from this one."""
    while remaining := _other_processes_in(session):
        for process in remaining:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(remaining, timeout=0.2)


def _other_processes_in(session: int) -> list[psutil.Process]:
    members = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == session and process.status() != psutil.STATUS_ZOMBIE:
                members.append(process)
    return [process for process in members if process.pid != os.getpid()]

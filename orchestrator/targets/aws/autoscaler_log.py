"""Read the causes of failures from the log of Ray's autoscaler. Check this file when upgrading Ray.

Ray's status lists a refused launch without its cause, and does not list a failed set-up at all. Only the log has them.
"""

import re
from collections import defaultdict
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

REFUSAL = re.compile(r" -- Failed to launch \d+ nodes of type (?P<type>\S+): (?:Node Launch Exception )?(?P<cause>.*)")
END_OF_SET_UP = re.compile(
    r"(?P<time>[\d-]+ [\d:]+),.* -- Update instance (?:ALLOCATED|RAY_INSTALLING)->"
    r"(?P<outcome>RAY_RUNNING|RAY_INSTALL_FAILED) \(id=[^,]*, type=(?P<type>[^,]*),.*?\): (?P<details>.*)"
)
# These are the forms in which pip, Docker and Python report an error.
COMMAND_ERROR = re.compile(r"\bERROR: .*|Error response from daemon: .*|^\w+Error: .*", re.MULTILINE)
TERMINAL_CODES = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
OUTPUT_BYTES_SEARCHED = 200_000
MAX_CAUSE_LENGTH = 200


class Failure(NamedTuple):
    time: float
    node_type: str
    cause: str


class AutoscalerLog:
    """What the autoscaler has logged in one of Ray's log folders, up to the last call of `read_new_lines`."""

    def __init__(self, folder: Path) -> None:
        self.causes_of_refusals: dict[str, str] = {}  # This holds the latest cause for each node type.
        self.failed_set_ups: dict[str, list[Failure]] = defaultdict(list)  # A node that joins clears its type's list.
        self.last_set_up_failed = False
        self._folder = folder
        self._bytes_read = 0

    def read_new_lines(self) -> None:
        """Read what has been added. The log is missing on any machine but the head node, and that is no error."""
        path = self._folder / "monitor.log"
        if not path.exists():
            return
        if path.stat().st_size < self._bytes_read:  # Ray has rotated the log.
            self._bytes_read = 0
        with path.open("rb") as log:
            log.seek(self._bytes_read)
            for line in log:
                if not line.endswith(b"\n"):  # Ray is still writing this line.
                    break
                self._bytes_read += len(line)
                self._note(line.decode(errors="replace"))

    def _note(self, line: str) -> None:
        if refusal := REFUSAL.search(line):
            # What follows AWS's first sentence is advice, or a token that differs for each request.
            first_sentence = refusal["cause"].partition(". ")[0]
            self.causes_of_refusals[refusal["type"]] = _shorten(re.sub(r"^\((\S+)\)", r"\1", first_sentence))
        elif end := END_OF_SET_UP.match(line):
            self.last_set_up_failed = end["outcome"] == "RAY_INSTALL_FAILED"
            if self.last_set_up_failed:
                time = datetime.fromisoformat(end["time"]).timestamp()
                cause = "it took too long" if end["details"].startswith("timeout") else self._last_command_error()
                self.failed_set_ups[end["type"]].append(Failure(time, end["type"], cause))
            else:
                self.failed_set_ups.pop(end["type"], None)

    def _last_command_error(self) -> str:
        """Return the last error that a set-up command printed. The output of all nodes is mixed in these files."""
        for path in (self._folder / "monitor.out", self._folder / "monitor.err"):
            if path.exists():
                with path.open("rb") as output:
                    output.seek(max(0, path.stat().st_size - OUTPUT_BYTES_SEARCHED))
                    text = TERMINAL_CODES.sub("", output.read().decode(errors="replace"))
                if errors := COMMAND_ERROR.findall(text):
                    return _shorten(errors[-1])
        return "a command failed on the node"


def _shorten(cause: str) -> str:
    return cause.strip().rstrip(".")[:MAX_CAUSE_LENGTH]

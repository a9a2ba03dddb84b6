"""Learn from Ray's autoscaler which nodes it is starting, and which it has failed to start.

Ray's status lists a refused launch without its cause, and does not list a failed set-up at all. Only its log has them,
so check the patterns here when upgrading Ray.
"""

import functools
import re
import socket
import threading
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from orchestrator.targets.aws.ray_internals import head_log_folder, list_launches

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
FAILED_SET_UPS_ALLOWED = 3  # After this many in a row, a node type is taken to be broken.
SECONDS_TO_REMEMBER_SET_UP = 6 * 3600
SECONDS_TO_REMEMBER_REFUSAL = 600  # Ray itself lists a refusal for a day.
SECONDS_TO_ANSWER = 3

_one_question_at_a_time = threading.Lock()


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
                failed_at = datetime.fromisoformat(end["time"]).timestamp()
                cause = "it took too long" if end["details"].startswith("timeout") else self._last_command_error()
                self.failed_set_ups[end["type"]].append(Failure(failed_at, end["type"], cause))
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


_log_in = functools.cache(AutoscalerLog)


def _shorten(cause: str) -> str:
    return cause.strip().rstrip(".")[:MAX_CAUSE_LENGTH]


@dataclass(frozen=True)
class AutoscalerState:
    """Each dict is keyed by the name of a node type."""

    requested: Counter[str]  # nodes that the cloud has been asked for
    being_set_up: Counter[str]  # nodes that the cloud has granted, and that have not joined yet
    refusals: dict[str, Failure]  # the latest refused launch, if it was recent
    failed_set_ups: dict[str, list[Failure]]  # the recent failures since a node of the type last joined
    last_set_up_failed: bool

    @property
    def broken_types(self) -> set[str]:
        return {name for name, failures in self.failed_set_ups.items() if len(failures) >= FAILED_SET_UPS_ALLOWED}


def describe_autoscaler(gcs_address: str) -> str | None:
    """Return one line on the nodes that are on their way and the latest failures, or None if there is nothing to say.

    It is also None if Ray has no autoscaler, or does not answer within a few seconds.
    """
    if (state := read_autoscaler(gcs_address)) is None:
        return None
    sentences = []
    stages = {"starting": state.requested, "setting up": state.being_set_up}
    if under_way := [f"{stage} {_count_nodes(nodes)}" for stage, nodes in stages.items() if nodes]:
        sentences.append(f"Ray is {' and '.join(under_way)}.")
    if refusal := max(state.refusals.values(), default=None):
        sentences.append(f"A launch of the type {refusal.node_type} was refused ({refusal.cause}).")
    failure = max((failures[-1] for failures in state.failed_set_ups.values()), default=None)
    if failure and (state.last_set_up_failed or state.broken_types):
        repeatedly = " repeatedly" if failure.node_type in state.broken_types else ""
        sentences.append(f"The set-up of the type {failure.node_type} has failed{repeatedly} ({failure.cause}).")
    return " ".join(sentences) or None


def read_autoscaler(gcs_address: str) -> AutoscalerState | None:
    """Ask the cluster at HOST:PORT for its autoscaler's state. Return None if it does not answer in a few seconds."""
    answers: list[AutoscalerState] = []

    def ask() -> None:
        with suppress(Exception):  # Ray raises errors of many kinds while it starts or stops, or if it has changed.
            answers.append(_ask_ray(gcs_address))
        _one_question_at_a_time.release()

    # Ray's timeouts do not cover connecting, which can hang for minutes. So a thread asks, and may be left behind.
    if _one_question_at_a_time.acquire(timeout=SECONDS_TO_ANSWER):
        (thread := threading.Thread(target=ask, daemon=True)).start()
        thread.join(SECONDS_TO_ANSWER)
    return answers[0] if answers else None


def _ask_ray(gcs_address: str) -> AutoscalerState:
    address = urlsplit(f"//{gcs_address}")
    # This fails at once if Ray is down, whereas Ray's own client would keep trying and fill the log with warnings.
    socket.create_connection((address.hostname or "", address.port or 0), SECONDS_TO_ANSWER).close()
    requested, being_set_up, refused = list_launches(gcs_address, SECONDS_TO_ANSWER)
    log = _log_in(head_log_folder(gcs_address, SECONDS_TO_ANSWER))
    log.read_new_lines()
    now = time.time()
    refusals = {
        name: Failure(refused_at, name, log.causes_of_refusals.get(name, "Ray gives no cause"))
        for refused_at, name in sorted(refused)
        if now - refused_at < SECONDS_TO_REMEMBER_REFUSAL
    }
    failed_set_ups = {
        name: recent
        for name, failures in log.failed_set_ups.items()
        if (recent := [failure for failure in failures if now - failure.time < SECONDS_TO_REMEMBER_SET_UP])
    }
    return AutoscalerState(Counter(requested), Counter(being_set_up), refusals, failed_set_ups, log.last_set_up_failed)


def _count_nodes(nodes: Counter[str]) -> str:
    return ", ".join(f"{count} {name} node{'s' if count > 1 else ''}" for name, count in sorted(nodes.items()))

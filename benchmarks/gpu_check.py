"""Check ordsweep on this machine's GPU, and write one text file that can be sent with a bug report.

Run: python benchmarks/gpu_check.py [--device cpu] [--wheels FOLDER] [--output FILE]
It needs no installation of ordsweep, no network and no data. docs/gpu.md describes it.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).resolve().parent.parent
Write = Callable[[str], None]


class Part(NamedTuple):
    title: str
    arguments: list[str]  # for Python
    seconds: float  # A part may also use the time that earlier parts left over. Together they get under ten minutes.
    advice: str | None = None  # If this is set, the later parts cannot run after this one has failed.


def files_with_gpu_tests() -> list[str]:
    """List only these files for pytest, because the others may import Ray or MLflow."""
    return [str(path) for path in sorted(CHECKOUT.glob("tests/trainables/**/*.py")) if "mark.gpu" in path.read_text()]


def list_parts(device: str, wheels: Path, private_folder: str) -> list[Part]:
    parts = [Part("The machine", ["benchmarks/hardware.py", device], 60, advice="Nothing was checked.")]
    if pip := next(wheels.glob("pip-*.whl"), None):
        install = [f"{pip}/pip", "--isolated", "install", "--quiet", "--no-index", "--no-deps", "--no-compile"]
        install += ["--root-user-action=ignore", "--target", private_folder, *map(str, wheels.glob("*.whl"))]
        parts.append(Part("Installing the wheels in a temporary folder", install, 20, advice=wheels_advice()))
    else:
        parts.append(Part("The installed libraries", ["-c", "import tests.conftest"], 20, advice=wheels_advice()))
    # Without a GPU, the same tests run with their other value of `device`.
    selection = ["-m", "gpu"] if device == "cuda" else ["-m", "not slow and not gpu", "-k", "cpu"]
    tests = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *selection, *files_with_gpu_tests()]
    options = ["--device", device, *(["--miniature"] if device == "cpu" else [])]
    parts += [
        Part("Every method, beside the CPU", ["benchmarks/agreement.py", "--device", device], 60),
        Part("The GPU tests", tests, 140),
        Part("The hours of ecoc-2022", ["benchmarks/study_hours.py", *options], 120),
        Part("Speed, beside a stock loop", ["benchmarks/speed.py", *options], 180),
    ]
    # The miniature shares its cores with other work, so its limits only guard against a part that hangs.
    return parts if device == "cuda" else [part._replace(seconds=10 * part.seconds) for part in parts]


def wheels_advice() -> str:
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    return (
        f"The check needs wheels for this Python. With a network, run `make gpu-wheels FOR_PYTHON={version}`, "
        "and copy the folder gpu-wheels into this checkout."
    )


def run_part(part: Part, environment: dict[str, str], deadline: float, write: Write) -> str:
    """Run the part and pass on what it prints. Return "passed", or else what went wrong."""
    with subprocess.Popen(
        [sys.executable, *part.arguments],
        cwd=CHECKOUT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,  # This lets the part be ended together with its own workers.
    ) as process:

        def end() -> None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        timer = threading.Timer(deadline - time.monotonic(), end)
        timer.start()
        try:
            for line in process.stdout or ():
                write(line.rstrip())
            process.wait()
        except BaseException:
            end()
            raise
        finally:
            timer.cancel()
    if process.returncode == 0:
        return "passed"
    return "FAILED, out of time" if time.monotonic() >= deadline else "FAILED"


def run_parts(parts: list[Part], environment: dict[str, str], write: Write) -> bool:
    """Return whether all of them passed."""
    deadline, summary, all_passed = time.monotonic(), [], True
    for part in parts:
        write(f"\n== {part.title}")
        started, deadline = time.monotonic(), deadline + part.seconds
        result = run_part(part, environment, deadline, write)
        summary.append(f"{part.title}: {result} ({time.monotonic() - started:.0f} s)")
        all_passed &= result == "passed"
        if result != "passed" and part.advice:
            summary.append(part.advice)
            break
    write("\n".join(["\n== Summary", *summary, f"The check {'passed' if all_passed else 'FAILED'}."]))
    return all_passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu runs the check in miniature")
    parser.add_argument("--wheels", type=Path, default=CHECKOUT / "gpu-wheels", help="what `make gpu-wheels` made")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.txt"), help="the file to write")
    options = parser.parse_args()
    with options.output.open("w", encoding="utf-8") as output, tempfile.TemporaryDirectory() as private_folder:

        def write(text: str) -> None:
            for destination in (sys.stdout, output):
                print(text, file=destination, flush=True)

        write(f"ordsweep's GPU check, {time.strftime('%Y-%m-%d %H:%M %Z')}")
        if options.device == "cpu":
            write("This is the miniature on a CPU. It shows that the check runs, and says nothing about any GPU.")
        search_path = filter(None, [private_folder, str(CHECKOUT), os.environ.get("PYTHONPATH")])
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(search_path),
            "PYTHONUNBUFFERED": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # The machine's own plugins and options are not for these tests.
            "PYTEST_ADDOPTS": "",
        }
        passed = run_parts(list_parts(options.device, options.wheels.resolve(), private_folder), environment, write)
    print(f"All of this is in {options.output}.")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()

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
SKIPPED = 77  # A part exits with this status if the machine lacks what it needs.
REHEARSAL = "This is a rehearsal on a CPU. It shows that the check runs, and says nothing about any GPU."
VERDICT = "Target "  # The summary repeats the lines that start so.
Write = Callable[[str], None]


class Stage(NamedTuple):
    parts: dict[str, list[str]]  # Each part has a title and arguments for Python. A stage's parts run at the same time.
    seconds: float  # A stage may also use the time that earlier ones left over. Together they get under ten minutes.
    advice: str | None = None  # If this is set, the later stages cannot run after this one has failed.


def files_with_gpu_tests() -> list[str]:
    """List only these files for pytest, because the others may import Ray or MLflow."""
    return [str(path) for path in sorted(CHECKOUT.glob("tests/trainables/**/*.py")) if "mark.gpu" in path.read_text()]


def list_stages(device: str, wheels: Path, private_folder: str) -> list[Stage]:
    libraries = {"The installed libraries": ["-c", "import tests.conftest"]}
    if pip := next(wheels.glob("pip-*.whl"), None):
        install = [f"{pip}/pip", "--isolated", "install", "--quiet", "--no-index", "--no-deps", "--no-compile"]
        install += ["--root-user-action=ignore", "--target", private_folder, *map(str, wheels.glob("*.whl"))]
        libraries = {"Installing the wheels in a temporary folder": install}
    # Without a GPU, the same tests run with their other value of `device`.
    selection = ["-m", "gpu"] if device == "cuda" else ["-m", "not slow and not gpu", "-k", "cpu"]
    tests = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *selection, *files_with_gpu_tests()]
    on_device = ["--device", device]
    timed = [*on_device, *(["--miniature"] if device == "cpu" else [])]
    with_graphs = ["--accumulate", "1", *on_device]
    # These spend most of their time on one core each, importing and compiling. What is timed has the machine to itself.
    checks = {
        "Every method": ["benchmarks/agreement.py", *on_device],
        "Fine-tuning a CNN": ["benchmarks/fine_tuning.py", "resnet18", *on_device],
        "Fine-tuning a ViT": ["benchmarks/fine_tuning.py", "timm/test_vit", *on_device],
        "CUDA graphs": ["benchmarks/fine_tuning.py", "tiny_wide", *with_graphs],
        "Cases": ["benchmarks/fine_tuning.py", "tiny", "--data", "cases", "--pool", "attention", *with_graphs],
        "Volumes": ["benchmarks/fine_tuning.py", "tiny_3d", "--data", "volumes", *with_graphs],
        "A trial on the CPU": ["benchmarks/cpu_trial.py"],
        "The GPU tests": tests,
        "A real sweep": ["benchmarks/small_sweep.py", *on_device],
    }
    stages = [
        Stage({"The machine": ["benchmarks/hardware.py", device]}, 50, advice="Nothing was checked."),
        Stage(libraries, 10, advice=wheels_advice()),
        Stage(checks, 200),
        Stage({"Speed in bfloat16": ["benchmarks/speed.py", "--only", "bfloat16", *timed]}, 160),
        Stage({"The hours of ecoc-2022": ["benchmarks/study_hours.py", *timed]}, 115),
        Stage({"Speed in float32": ["benchmarks/speed.py", "--only", "float32", *timed]}, 35),
    ]
    # The rehearsal shares its cores with other work, so its limits only guard against a part that hangs.
    return stages if device == "cuda" else [stage._replace(seconds=10 * stage.seconds) for stage in stages]


def wheels_advice() -> str:
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    return (
        f"The check needs wheels for this Python. With a network, run `make gpu-wheels FOR_PYTHON={version}`, "
        "and copy the folder gpu-wheels into this checkout."
    )


def end(process: subprocess.Popen) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def run_stage(stage: Stage, environment: dict[str, str], deadline: float, write: Write) -> dict[str, str]:
    """Run the parts and pass on what they print. Return each one's result, with its time."""
    started, processes, results = time.monotonic(), [], {}

    def relay(title: str, process: subprocess.Popen) -> None:
        for line in process.stdout or ():
            write(f"[{title}] {line.rstrip()}" if len(stage.parts) > 1 else line.rstrip())
        failure = "FAILED, out of time" if time.monotonic() >= deadline else "FAILED"
        result = {0: "passed", SKIPPED: "skipped"}.get(process.wait(), failure)
        results[title] = f"{result} ({time.monotonic() - started:.0f} s)"

    try:
        for arguments in stage.parts.values():
            # A session of its own lets a part be ended together with its workers.
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "start_new_session": True}
            command = [sys.executable, *arguments]
            processes.append(subprocess.Popen(command, cwd=CHECKOUT, env=environment, errors="replace", **options))
        relays = [
            threading.Thread(target=relay, args=pair, daemon=True) for pair in zip(stage.parts, processes, strict=True)
        ]
        for thread in relays:
            thread.start()
        for thread in relays:
            thread.join(deadline - time.monotonic())
    finally:
        for process in processes:
            if process.returncode is None:
                end(process)
    for thread in relays:
        thread.join(1)  # A process that a part left behind could keep its output open for ever.
    return {title: results.get(title, "FAILED, out of time") for title in stage.parts}


def run_stages(stages: list[Stage], environment: dict[str, str], write: Write) -> bool:
    """Return whether no part failed."""
    deadline, summary, verdicts, all_passed = time.monotonic(), [], [], True

    def write_and_note(line: str) -> None:
        verdicts.extend([line] if line.startswith(VERDICT) else [])
        write(line)

    for stage in stages:
        write(f"\n== {'; '.join(stage.parts)}")
        deadline += stage.seconds
        results = run_stage(stage, environment, deadline, write_and_note)
        summary += [f"{title}: {result}" for title, result in results.items()]
        has_failed = any(result.startswith("FAILED") for result in results.values())
        all_passed &= not has_failed
        if has_failed and stage.advice:
            summary.append(stage.advice)
            break
    write("\n".join(["\n== Summary", *summary, *verdicts, f"The check {'passed' if all_passed else 'FAILED'}."]))
    return all_passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses it in miniature")
    parser.add_argument("--wheels", type=Path, default=CHECKOUT / "gpu-wheels", help="what `make gpu-wheels` made")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.txt"), help="the file to write")
    options = parser.parse_args()
    options.output.parent.mkdir(parents=True, exist_ok=True)
    with options.output.open("w", encoding="utf-8") as output, tempfile.TemporaryDirectory() as private_folder:
        one_at_a_time = threading.Lock()

        def write(text: str) -> None:
            for destination in (sys.stdout, output):
                with one_at_a_time:
                    print(text, file=destination, flush=True)

        write(f"ordsweep's GPU check, {time.strftime('%Y-%m-%d %H:%M %Z')}")
        if options.device == "cpu":
            write(REHEARSAL)
        search_path = filter(None, [private_folder, str(CHECKOUT), os.environ.get("PYTHONPATH")])
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(search_path),
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_OFFLINE": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # The machine's own plugins and options are not for these tests.
            "PYTEST_ADDOPTS": "",
        }
        passed = run_stages(list_stages(options.device, options.wheels.resolve(), private_folder), environment, write)
        if options.device == "cpu":
            write(REHEARSAL)
    print(f"All of this is in {options.output}.")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()

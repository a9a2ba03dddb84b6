"""The sweeps that ship with the package."""

import re
from pathlib import Path

from analysis.errors import InputError, describe_unknown

FOLDER = Path(__file__).with_name("bundled_sweeps")
TEMPLATE = FOLDER / "template.yaml"


def bundled_sweeps() -> dict[str, Path]:
    """Return each bundled sweep's file by its name. The template for `ordsweep init` is not one of them."""
    return {path.stem: path for path in sorted(FOLDER.glob("*.yaml")) if path != TEMPLATE}


def read_description(path: Path) -> str:
    """Return a bundled sweep's one-line description, which is the comment on the first line of its file."""
    return path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")


def write_copy(name: str | None, destination: Path | None) -> Path:
    """Write a bundled sweep, or the commented template, for the user to edit. An existing file is never replaced.

    The template is named after its file, so that two studies do not share their runs and their report.
    """
    if name is not None and name not in bundled_sweeps():
        raise InputError(describe_unknown("bundled sweep", name, bundled_sweeps()))
    destination = destination or Path(f"{name or 'sweep'}.yaml")
    text = (bundled_sweeps()[name] if name else TEMPLATE).read_text(encoding="utf-8")
    if name is None:
        text = text.replace("name: my-study", f"name: {_name_after(destination)}")
    try:
        with destination.open("xb") as file:
            file.write(text.encode())
    except FileExistsError:
        raise InputError(f"{destination} already exists. Choose another file with --out.") from None
    except OSError as error:
        raise InputError(f"cannot write {destination}: {error.strerror}") from None
    return destination


def _name_after(path: Path) -> str:
    """Return a valid name for the sweep in this file. A file that is just called sweep takes its folder's name."""
    stem = path.absolute().parent.name if path.stem == "sweep" else path.stem
    return "-".join(re.findall(r"\w+", stem))[:80].rstrip("-") or "sweep"

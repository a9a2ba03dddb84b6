"""The files of this installation. Two machines train the same trials only if theirs are the same."""

import hashlib
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGES = ("orchestrator", "trainables", "analysis")


def source_files() -> dict[str, Path]:
    """By their names in a wheel."""
    paths = [ROOT / "ordsweep.py", *(path for package in PACKAGES for path in (ROOT / package).rglob("*"))]
    return {
        path.relative_to(ROOT).as_posix(): path for path in sorted(paths) if path.suffix in (".py", ".yaml", ".html")
    }


@cache
def code_digest() -> str:
    code = [path.read_bytes().replace(b"\r\n", b"\n") for path in source_files().values() if path.suffix == ".py"]
    return hashlib.sha256(b"\0".join(code)).hexdigest()[:12]

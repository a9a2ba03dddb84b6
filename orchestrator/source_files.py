"""List and hash the files of this installation. Two machines train trials alike only if they have the same code."""

import hashlib
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGES = ("orchestrator", "trainables", "analysis")
SUFFIXES = (".py", ".yaml", ".toml", ".html", ".css", ".jinja")  # A stray file of another kind is never uploaded.


def source_files() -> dict[str, Path]:
    """Return the path of every file that ordsweep consists of, keyed by the name that the file has inside a wheel."""
    paths = [ROOT / "ordsweep.py", *(path for package in PACKAGES for path in (ROOT / package).rglob("*"))]
    return {path.relative_to(ROOT).as_posix(): path for path in sorted(paths) if path.suffix in SUFFIXES}


@cache
def code_digest() -> str:
    """Return a short hash of ordsweep's Python files. It is the same for Windows and Unix line endings."""
    code = [path.read_bytes().replace(b"\r\n", b"\n") for path in source_files().values() if path.suffix == ".py"]
    return hashlib.sha256(b"\0".join(code)).hexdigest()[:12]

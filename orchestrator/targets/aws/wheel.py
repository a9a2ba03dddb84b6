"""What `file_mounts` ships to every node: this very installation as a wheel, and the versions of its libraries.

It is made from the installed files, so it needs neither a checkout nor a network.
"""

import base64
import hashlib
import io
import sys
import zipfile
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from orchestrator.source_files import source_files

WHEEL_TAGS = "Wheel-Version: 1.0\nGenerator: ordsweep\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
CUDA = "cu130"  # the build that pip installs of the tested torch


def node_images() -> dict[str, str]:
    """The pinned libraries are this Python's, so the nodes get the same Python."""
    base = f"rayproject/ray:{metadata.version('ray')}-py{sys.version_info.major}{sys.version_info.minor}"
    return {"head_image": f"{base}-cpu", "worker_image": f"{base}-{CUDA}"}


def shipped_files() -> dict[str, bytes]:
    name = f"ordsweep-{metadata.version('ordsweep')}"
    return {f"{name}-py3-none-any.whl": _wheel(name), "requirements.txt": _pinned_requirements().encode()}


def write_shipped_files(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for earlier in folder.glob("ordsweep-*.whl"):
        earlier.unlink()
    for name, content in shipped_files().items():
        (folder / name).write_bytes(content)


def _pinned_requirements() -> str:
    lines = []
    for requirement in map(Requirement, metadata.requires("ordsweep") or []):
        if not requirement.marker or any(requirement.marker.evaluate({"extra": each}) for each in ("timm", "postgres")):
            with suppress(metadata.PackageNotFoundError):  # an extra that is not installed here
                version = metadata.version(requirement.name).partition("+")[0]  # the laptop may have torch+cpu
                extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
                lines.append(f"{requirement.name}{extras}=={version}\n")
    return "".join(lines)


def _wheel(name: str) -> bytes:
    installed = metadata.distribution("ordsweep")
    files = {inside: path.read_bytes() for inside, path in source_files().items()}
    for part in ("METADATA", "entry_points.txt"):
        files[f"{name}.dist-info/{part}"] = (installed.read_text(part) or "").encode()
    files[f"{name}.dist-info/WHEEL"] = WHEEL_TAGS.encode()
    record = [f"{inside},sha256={_digest(content)},{len(content)}\n" for inside, content in files.items()]
    files[f"{name}.dist-info/RECORD"] = "".join([*record, f"{name}.dist-info/RECORD,,\n"]).encode()
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for inside, content in files.items():
            # With ZipInfo's fixed date, the same code gives the same bytes.
            archive.writestr(zipfile.ZipInfo(inside), content, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()

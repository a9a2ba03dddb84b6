"""The rules of the source tree that import-linter cannot check."""

import ast
import re
from pathlib import Path

from orchestrator.source_files import PACKAGES, source_files
from tests.support import CHECKOUT

MODULES = {name: ast.parse(path.read_bytes()) for name, path in source_files().items() if name.endswith(".py")}


def test_every_folder_says_what_its_job_is():
    folders = {Path(name).parent for name in MODULES} - {Path()}
    assert [folder for folder in folders if not ast.get_docstring(MODULES[f"{folder}/__init__.py"])] == []


def test_a_cluster_is_sent_every_file_of_the_packages():
    files = {path for package in PACKAGES for path in (CHECKOUT / package).rglob("[!.]*") if path.is_file()}
    assert {path for path in files if path.suffix != ".pyc"} - set(source_files().values()) == set()


def test_only_the_fall_back_on_aws_imports_private_modules_of_another_library():
    def imported(node):
        if isinstance(node, ast.ImportFrom):
            return [f"{node.module}.{alias.name}" for alias in node.names]
        return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []

    users = {
        name
        for name, module in MODULES.items()
        for node in ast.walk(module)
        if any("._" in path for path in imported(node))
    }
    assert users == {"orchestrator/targets/aws/ray_internals.py"}


def test_every_source_path_that_the_docs_name_exists():
    pages = " ".join(page.read_text() for page in [CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md")])
    named = set(re.findall(r"`((?:orchestrator|trainables|analysis|tests|benchmarks)/[\w./]*)`", pages))
    assert len(named) > 20
    assert sorted(path for path in named if not (CHECKOUT / path).exists()) == []

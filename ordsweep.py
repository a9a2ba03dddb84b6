"""Compare ordinal image classifiers over datasets, architectures and splits.

This module is the whole public Python interface, and docs/python.md describes it. Each name is imported when it is
first used, so that `import ordsweep` is quick.
"""

import importlib
import sys
from pathlib import Path
from typing import Any

_MODULE_OF = {
    "Backbone": "trainables.networks.backbones",
    "DataDescription": "orchestrator.commands.data",
    "Deletion": "orchestrator.tidying.items",
    "Head": "trainables.methods.heads",
    "InputError": "analysis.errors",
    "Method": "trainables.methods.base",
    "Metric": "analysis.scoring.metrics",
    "PlanSummary": "orchestrator.commands.plan",
    "RegisteredModel": "orchestrator.models.registering",
    "Report": "analysis.report.manifest",
    "RunError": "analysis.errors",
    "RunSummary": "orchestrator.commands.run_summary",
    "Status": "analysis.stored.status",
    "SweepSummary": "orchestrator.commands.status",
    "bundle": "orchestrator.commands.bundle",
    "clean": "orchestrator.commands.tidying",
    "data": "orchestrator.commands.data",
    "delete": "orchestrator.commands.tidying",
    "evaluate": "orchestrator.commands.evaluate",
    "explain": "orchestrator.commands.explain",
    "export": "orchestrator.commands.export",
    "load_sweep": "orchestrator.sweep.sweep_file",
    "plan": "orchestrator.commands.plan",
    "predict": "orchestrator.commands.predict",
    "promote": "orchestrator.commands.register",
    "pull": "orchestrator.commands.pull",
    "register": "orchestrator.commands.register",
    "rename": "orchestrator.commands.tidying",
    "report": "orchestrator.commands.report",
    "run": "orchestrator.commands.run",
    "status": "orchestrator.commands.status",
    "stop": "orchestrator.commands.stop",
    "submit": "orchestrator.commands.submit",
    "sweeps": "orchestrator.commands.status",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("ordsweep")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'ordsweep' has no attribute {name!r}")
    _import_own_packages()
    importlib.import_module("orchestrator.environment").set_environment()
    return getattr(importlib.import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return __all__


def _import_own_packages() -> None:
    """Import ordsweep's three packages from the folder that holds this file.

    They have common names, so a plain import could find a user's own `analysis.py` first.
    """
    folder = Path(__file__).parent
    sys.path.insert(0, str(folder))
    try:
        for package in ("analysis", "trainables", "orchestrator"):
            imported_file = importlib.import_module(package).__file__
            if imported_file is None or Path(imported_file).parent.resolve() != (folder / package).resolve():
                raise ImportError(
                    f"ordsweep needs the module name {package!r}, which {imported_file} has taken. Rename that module."
                )
    finally:
        sys.path.remove(str(folder))

"""Compare ordinal image classifiers over datasets, architectures and splits.

This module is the whole public Python interface; docs/python.md describes it. Names load when they are first used.
"""

import importlib
import sys
from pathlib import Path
from typing import Any

_MODULE_OF = {
    "Backbone": "trainables.networks.backbones",
    "DataDescription": "orchestrator.commands.data",
    "Head": "trainables.methods.heads",
    "InputError": "analysis.errors",
    "Method": "trainables.methods.base",
    "Metric": "analysis.scoring.metrics",
    "PlanSummary": "orchestrator.commands.plan",
    "RegisteredModel": "orchestrator.registry.registering",
    "Report": "analysis.report.folder",
    "RunError": "analysis.errors",
    "RunSummary": "orchestrator.commands.run",
    "Status": "analysis.results.runs",
    "data": "orchestrator.commands.data",
    "export": "orchestrator.commands.export",
    "load_sweep": "orchestrator.sweep.sweep_file",
    "plan": "orchestrator.commands.plan",
    "predict": "orchestrator.commands.predict",
    "pull": "orchestrator.commands.pull",
    "register": "orchestrator.commands.register",
    "report": "orchestrator.commands.report",
    "run": "orchestrator.commands.run",
    "status": "orchestrator.commands.status",
    "stop": "orchestrator.commands.stop",
    "submit": "orchestrator.commands.submit",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("ordsweep")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'ordsweep' has no attribute {name!r}")
    _import_own_packages()
    return getattr(importlib.import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return __all__


def _import_own_packages() -> None:
    """Their names are common: a script's own `analysis.py` would otherwise be found first."""
    folder = Path(__file__).parent
    sys.path.insert(0, str(folder))
    try:
        for package in ("analysis", "trainables", "orchestrator"):
            found = importlib.import_module(package).__file__
            if found is None or Path(found).parent.resolve() != (folder / package).resolve():
                raise ImportError(f"ordsweep needs the module name {package!r}, which {found} has taken. Rename that.")
    finally:
        sys.path.remove(str(folder))

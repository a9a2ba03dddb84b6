"""Two ways to use the folder of `export --onnx`: as an MLflow model, and by calling its graph directly."""

import contextlib
import sys
from pathlib import Path
from types import SimpleNamespace

import jinja2
import pandas as pd
import pytest

from orchestrator.models.description import ModelDescription


def assert_same_answers(found, expected):
    pd.testing.assert_frame_equal(found, expected, atol=1e-4, rtol=0)


def call_the_graph(folder, **given):
    """Run a program that uses only model.onnx and the files beside it, and return its variables."""
    model = ModelDescription.read(folder)
    program = jinja2.Template(
        Path(__file__).with_name("calling_the_graph.py.jinja").read_text(), trim_blocks=True
    ).render(
        settings=model.settings,
        files_per_case=model.grades_cases and model.files_per_case,
        has_variables=bool(model.variables),
        has_images=not model.only_variables,
        input="features" if model.settings.features else "pixels",
    )
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        exec(program, given)
    for file in folder.glob("*.py"):
        sys.modules.pop(file.stem, None)
    return SimpleNamespace(**given)

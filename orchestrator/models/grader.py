"""The code of a model that turns files into answers, whether torch or onnxruntime runs its network.

A case is a list of files. For a model of single images, each has one. A case may also have variables, such as an age.

This file is copied into each model, so it must import nothing from ordsweep. It leaves MLflow to `served_model`.
"""

import ctypes
import hashlib
import json
import math
import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import numpy as np
from PIL import Image

BATCH_SIZE = 64
PIXELS_AT_ONCE = 2**19  # With more, a CPU spends a third of its time waiting for memory.
MAX_FILES_AT_ONCE = 8
PLAIN_TYPES = {"long": "int64", "double": "float64", "boolean": "bool"}
NULLABLE_TYPES = {"long": "Int64", "double": "Float64", "boolean": "boolean"}

Content = bytes | np.ndarray | list[bytes]  # one file's; a list holds the DICOM slices of one volume
Read = Callable[[Any], Content] | None
Cells = Sequence[Mapping[str, Any]]  # the rows of a table that are about one case, which hold its variables
Program = Callable[..., list[np.ndarray]]  # It takes images or features, and then any encoded variables.


def import_source(source: str, file_name: str) -> ModuleType:
    """Import Python code under a name made from its hash, and leave no __pycache__ in the model's folder.

    That name cannot clash with the host program's modules, or with another model's version of the same file.
    """
    name = f"grader_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    module = sys.modules[name] = ModuleType(name)
    exec(compile(source, file_name, "exec"), vars(module))
    return module


def torch_program(source: str, tensors: Mapping[str, Any]) -> Program:
    """Return the traced network that `exported_program` wrote as calls of torch's operators."""
    code = import_source(source, "<program>")
    weights = [tensors[name] for name in code.TENSORS]
    return taking_arrays(lambda *inputs: code.forward(None, *weights, *inputs))


def taking_arrays(network: Callable[..., Any]) -> Program:
    import torch

    @torch.inference_mode()
    def run(*inputs: np.ndarray) -> list[np.ndarray]:
        outputs = network(*map(torch.as_tensor, inputs))
        return [each.numpy() for each in (outputs if isinstance(outputs, tuple) else [outputs])]

    return run


def _load_torch(artifacts: Path, names: list[str], description: dict[str, Any]) -> list[Program]:
    import torch

    try:
        if (earlier := artifacts / "program.pt2").exists():  # Releases 0.1.0 and 0.2.0 wrote this.
            return [taking_arrays(torch.export.load(earlier).module())]
        weights = _read_tensors(artifacts / "weights.safetensors")
        return [
            torch_program(file.read_text("utf-8"), weights | _read_tensors(file.with_suffix(".safetensors")))
            for file in (artifacts / f"{name}.py" for name in names)
        ]
    except Exception as error:
        raise RuntimeError(
            f"torch {torch.__version__} cannot load this model, which torch {description['torch']} wrote. "
            "Install the model's requirements.txt, or rebuild the model from its weights with `ordsweep export`."
        ) from error


def _read_tensors(file: Path) -> dict[str, Any]:
    """Copy the tensors. Mapped ones would change under a running server if another version overwrote the file."""
    from safetensors.torch import load_file

    return {name: tensor.clone() for name, tensor in load_file(file).items()}


def _load_onnx(artifacts: Path, names: list[str], description: dict[str, Any]) -> list[Program]:
    """Load the parts of model.onnx that `onnx_model` wrote, which point into that file for their weights."""
    try:
        import onnxruntime
    except ModuleNotFoundError:
        raise RuntimeError("an ONNX model needs a library: pip install onnxruntime") from None

    whole = artifacts.with_name("model.onnx")
    content = whole.read_bytes() if whole.exists() else b""
    if hashlib.sha256(content).hexdigest() != description["onnx_hash"]:
        raise RuntimeError("model.onnx is missing or has been changed since it was exported. Export it again.")
    options = onnxruntime.SessionOptions()
    options.add_external_initializers_from_files_in_memory([whole.name], [content], [len(content)])
    # By default it pins a thread to each of the machine's cores and lets them spin, which a busy neighbour punishes.
    options.intra_op_num_threads = _n_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")

    def program(file: Path) -> Program:
        session = onnxruntime.InferenceSession(file.read_bytes(), options, ["CPUExecutionProvider"])
        taken = [each.name for each in session.get_inputs()]  # A model of only variables takes no images.
        return lambda *inputs: session.run(None, dict(zip(taken, inputs[-len(taken) :], strict=True)))

    return [program(artifacts / f"{name}.onnx") for name in names]


def _n_threads() -> int:
    """Count the cores that this process may use. As in torch, OMP_NUM_THREADS sets a lower number."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, int(wanted) or cores) if (wanted := os.getenv("OMP_NUM_THREADS", "")).isdecimal() else cores


def output_columns(description: dict[str, Any]) -> dict[str, str]:
    """Return MLflow's type for each column of the answer. Those that a model of 0.1.0 lacks come last."""
    probabilities = [] if description["kind"] == "score" else [f"p_{name}" for name in description["classes"]]
    columns = {"label": "string", "rank": "long", **dict.fromkeys(["expected_rank", *probabilities], "double")}
    joins_files = description.get("files_per_case") and not description.get("only_variables")
    columns = ({"case": "string"} if joins_files else {}) | columns | {"error": "string"}
    if calibration := description.get("calibration"):
        columns |= {"grade_low": "string", "grade_high": "string"}
        if calibration["refer_from"] is not None:
            columns |= {"referral_probability": "double", "refer": "boolean"}
    return columns | dict.fromkeys(["warning", "model_version", "model_hash"], "string")


class Grader:
    """A network with the code that prepares its images and reads its outputs. `code` has those modules by name.

    In a model of cases, `network` is the trunk alone, and `pooling` turns one case's features into its outputs.
    Whichever of them gives the outputs takes any encoded `variables`. A model of only variables gets empty images.
    """

    def __init__(
        self, description: dict[str, Any], code: Mapping[str, Any], network: Program, pooling: Program | None = None
    ) -> None:
        self.description, self.code, self.network, self.pooling = description, code, network, pooling
        self.settings = code["preprocessing"].Preprocessing(**description["preprocessing"])
        self.variables = [code["variables"].Variable(**each) for each in description.get("variables", [])]
        self.only_variables = description.get("only_variables", False)
        self.unit = "case" if self.pooling or self.only_variables else "image"
        self.version: dict[str, str | None] = {}

    @classmethod
    def load(cls, artifacts: Path) -> Self:
        """Load a model's own files from its folder `artifacts`, or raise RuntimeError."""
        description = json.loads((artifacts / "grader.json").read_bytes())
        code = {
            file.stem: import_source(file.read_text("utf-8"), str(file))
            for name in (
                "preprocessing",
                "volumes",
                "feature_files",
                "variables",
                "decisions",
                "calibration",
                "appearance",
            )
            if (file := artifacts / f"{name}.py").exists()
        }
        names = ["program", "pooling"] if "case" in output_columns(description) else ["program"]
        load_programs = _load_onnx if description.get("onnx_hash") else _load_torch
        grader = cls(description, code, *load_programs(artifacts, names, description))
        if (file := artifacts / "version.json").exists():  # It is added once the registry has numbered the version.
            grader.version = json.loads(file.read_bytes())
        if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
            libc.malloc_trim(0)  # glibc would keep the memory of the copies that loading made.
        return grader

    def grade(
        self, cases: Sequence[Sequence[Any]], read: Read = None, cells: Sequence[Cells] = ()
    ) -> list[dict[str, Any]]:
        """Return a row for each case, with either its answer and the network's `outputs`, or an `error`.

        A case is a list of its files' contents, or of whatever `read` turns into these. If the model has variables,
        it needs the `cells` of each case.
        """
        step, cells = 1 if self.pooling else BATCH_SIZE, cells or [()] * len(cases)
        rows: list[dict[str, Any]] = []
        # Pillow and NumPy release the GIL, so threads prepare a batch on several cores.
        with warnings.catch_warnings(), ThreadPoolExecutor(min(_n_threads(), MAX_FILES_AT_ONCE)) as threads:
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # `decode` has its own limit.
            for start in range(0, len(cases), step):
                batch, about = cases[start : start + step], cells[start : start + step]
                rows += (threads.map if len(batch) > 1 else map)(self._take_in, batch, [read] * step, about)
                if readable := [row for row in rows[start:] if "error" not in row]:
                    self._grade_together(readable)
        return rows

    def table(self, rows: Sequence[Mapping[str, Any]], index: Any = None) -> Any:
        """Return the rows that `grade` gave as a data frame, with the columns that a served model answers."""
        import pandas as pd

        columns, rows = output_columns(self.description), [{**row, **self.version} for row in rows]
        # If a row has no answer, pandas' nullable types make its values null in JSON, which does not allow NaN.
        types = NULLABLE_TYPES if any("error" in row for row in rows) else PLAIN_TYPES
        index = pd.RangeIndex(len(rows)) if index is None else index
        series = {
            name: pd.Series([row.get(name) for row in rows], index, types.get(kind, object))
            for name, kind in columns.items()
        }
        return pd.DataFrame(series, index)  # Given no index, pandas takes as long again to join those of the columns.

    def _take_in(self, files: Sequence[Any], read: Read, cells: Cells) -> dict[str, Any]:
        """Return the start of a case's row: its `error`, or else its `warning` and the network's `inputs`."""
        try:
            encoded, doubts = self.encode(cells)
            images = np.empty((1, 0), np.float32) if self.only_variables else self.prepare(files, read)
            unfamiliarity = None if self.only_variables else self.judge(images, len(files))
        except ValueError as error:
            return {"error": str(error)}
        # Doubts about variables do not make a case unfamiliar, because the study graded such cases like any other.
        warning = "; ".join(filter(None, [unfamiliarity, *doubts])) or None
        return {"warning": warning, "is_unfamiliar": unfamiliarity is not None, "inputs": (images, encoded)}

    def _grade_together(self, rows: list[dict[str, Any]]) -> None:
        """Complete the row of one case, or those of several single images."""
        images, encoded = (
            parts[0] if len(parts) == 1 else np.concatenate(parts)
            for parts in zip(*(row.pop("inputs") for row in rows), strict=True)
        )
        raw = self.pool(self.run(images, encoded), encoded)[0]
        is_finite = np.isfinite(raw).reshape(len(rows), -1).all(axis=1)
        answers = iter(self._answers(raw[is_finite], np.array([row["is_unfamiliar"] for row in rows])[is_finite]))
        for row, has_answer in zip(rows, is_finite, strict=True):
            if not has_answer:
                row.clear()
            row |= (
                next(answers) if has_answer else {"error": f"the network's outputs for this {self.unit} are not finite"}
            )

    def encode(self, cells: Cells) -> tuple[np.ndarray, list[str]]:
        """Return one case's encoded variables, as a batch of one, and any warnings about them. Or raise ValueError."""
        if not self.variables:
            return np.empty((1, 0), np.float32), []
        return self.code["variables"].encode_case(self.variables, cells)

    def prepare(self, files: Sequence[Any], read: Read = None) -> np.ndarray:
        """Return all the images of one case, as the network takes them, or raise ValueError. A blank case is black."""
        parts, n_bytes, all_are_blank = [], 0, True
        for number, file in enumerate(files, start=1):
            subject = f"file {number} of the case" if self.pooling else "the image"
            try:
                images, is_blank = self._open(read(file) if read else file)
            except ModuleNotFoundError as error:  # An ONNX model has no torch, for example, which a .pt file needs.
                raise ValueError(f"{subject} can be read only with {error.name}, which is not installed") from error
            except Exception as error:  # No error in one case may keep the others from being graded.
                raise ValueError(f"{subject} {error}") from error
            n_bytes += images.nbytes
            if self.pooling and n_bytes > (limit := self.code["preprocessing"].MAX_CASE_BYTES):
                raise ValueError(f"{subject} takes its images past the limit of {limit // 2**30} GiB")
            parts.append(images)
            all_are_blank &= is_blank
        images = np.concatenate(parts)
        return np.zeros_like(images) if all_are_blank else images

    def _open(self, content: Content) -> tuple[np.ndarray, bool]:
        """Return one file's images, and whether it is blank, which its padding would hide from `judge`."""
        preprocessing = self.code["preprocessing"]
        if self.settings.features:
            return self.code["feature_files"].read_features(content, self.settings), False
        if self.settings.depth:
            volume: Any = content
            if not isinstance(content, self.code["volumes"].Volume):  # `ordsweep evaluate` has prepared it already.
                volume = self.code["volumes"].prepare_volume(content, self.settings, preprocessing)
            return volume.images, volume.is_blank
        decoded = preprocessing.decode(content, self.settings, set())
        is_blank = "appearance" in self.code and self.code["appearance"].is_blank(decoded)
        return preprocessing.fit(decoded, self.settings, set())[None], is_blank

    def judge(self, images: np.ndarray, n_files: int) -> str | None:
        """Return a case's warning, which is None if it looks familiar. Raise ValueError if it is blank."""
        if not (fitted := self.description.get("appearance")):  # Release 0.1.0 fitted none.
            return None
        appearance = self.code["appearance"]
        if (warning := appearance.Appearance(**fitted).warning(images)) == appearance.BLANK:
            raise ValueError(f"the {self.unit} is blank")
        fewest, most = self.description.get("files_per_case") or (1, 1)
        if not fewest <= n_files <= most:
            usual = fewest if fewest == most else f"{fewest} to {most}"
            return f"the study's cases had {usual} file{'s' if most > 1 else ''}, and this has {n_files}"
        return warning and f"the {self.unit} looks unlike the training {self.unit}s"

    def run(self, images: np.ndarray, encoded: np.ndarray | None = None) -> np.ndarray:
        """Return the raw outputs of single images. In a model of cases, return their features, for `pool`."""
        per_row = self.description.get("images_per_row", 1)
        count = min(BATCH_SIZE, PIXELS_AT_ONCE // math.prod(images.shape[1:-1]))
        step, inputs = max(count // per_row, 1) * per_row, [images]
        inputs += [np.asarray(encoded)] if self.variables and not self.pooling else []
        chunks = ([each[start : start + step] for each in inputs] for start in range(0, len(images), step))
        return np.concatenate([self.network(*chunk)[0] for chunk in chunks])

    def pool(self, features: np.ndarray, encoded: np.ndarray | None = None) -> list[np.ndarray]:
        """Return one case's raw outputs, as a batch of one, and the share that each row of features has in them."""
        if self.pooling is None:
            return [features, np.ones(1)]
        return self.pooling(features, encoded) if self.variables else self.pooling(features)

    def interpret(self, raw: np.ndarray) -> Any:
        """Return the `Outputs` of decisions.py, which give each case's probabilities and expected rank."""
        kind, classes, cuts = (self.description[key] for key in ("kind", "classes", "cuts"))
        return self.code["decisions"].Outputs(kind, raw, len(classes), None if cuts is None else np.array(cuts))

    def _answers(self, raw: np.ndarray, is_unfamiliar: np.ndarray) -> list[dict[str, Any]]:
        """Return each case's grade, and its range and referral as far as the model was fitted for these."""
        classes, kind, outputs = (
            np.array(self.description["classes"], object),
            self.description["kind"],
            self.interpret(raw),
        )
        ranks = self.code["decisions"].RULES[self.description["rule"]].decide(outputs)
        columns = {"label": classes[ranks], "rank": ranks, "expected_rank": outputs.expected_ranks, "outputs": raw}
        if kind != "score":
            columns |= {f"p_{name}": each for name, each in zip(classes, outputs.probabilities.T, strict=True)}
        if fitted := self.description.get("calibration"):
            advice = self.code["calibration"].Calibration(**fitted).answers(raw, kind, ranks, is_unfamiliar)
            # What release 0.2.0 fitted heeds neither the grade nor an unfamiliar image, so that is made sure of here.
            columns["grade_low"] = classes[np.where(is_unfamiliar, 0, advice.low)]
            columns["grade_high"] = classes[np.where(is_unfamiliar, -1, advice.high)]
            if (refer_from := fitted["refer_from"]) is not None:
                refer = advice.refer.astype(bool) | is_unfamiliar | (ranks >= refer_from)
                columns |= {"referral_probability": advice.risk, "refer": refer}
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]

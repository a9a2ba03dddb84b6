"""Convert a model to ONNX, in a folder that is also an MLflow model and needs no torch.

model.onnx stands alone: it includes the decision rule, and for a model of cases it takes all the images of one case.
The served model needs raw outputs instead, and takes a case in chunks, so it runs parts of that graph.
"""

import hashlib
import logging
import math
import shutil
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import safetensors.torch
import torch
from onnx.utils import Extractor
from torch import Tensor, nn
from torch.nn import functional

from analysis.errors import InputError
from analysis.scoring.appearance import BLANK_WITHIN
from analysis.scoring.decisions import RULES
from orchestrator.models import version_name
from orchestrator.models.description import CARD_FILE, ModelDescription, read_weights
from orchestrator.models.earlier_formats import is_of_earlier_format
from orchestrator.models.exported_program import (
    TRIED_BATCH_SIZES,
    Traced,
    example_images,
    example_variables,
    export_pooling,
    export_program,
)
from orchestrator.models.grader import Grader
from orchestrator.models.model_folder import json_text, write_model
from orchestrator.models.seen_images import SEEN_IMAGES_FILE
from orchestrator.models.version_name import version_columns
from trainables.data.preprocessing import Preprocessing
from trainables.training.ensemble import load_model
from trainables.training.weights_header import metadata_of

# ONNX is compared with torch on images of noise. The tolerance is loose, as outputs on noise can be very large.
TOLERANCE = 1e-3
MAX_ONNX_BYTES = 2 * 10**9
LARGEST_OWN_TENSOR = 1024  # bytes; onnxruntime must find shapes and axes in the graph itself.
HOW_TO_CALL = """## This export

This folder runs the model below in onnxruntime, and needs no torch. Install its `requirements.txt`, and give MLflow the
folder's path in place of the model's URI. `model.onnx` by itself gives no ranges, referral or warning, so do not decide
on a referral from its grade alone. `preprocessing.json` describes its input.

"""
RESIZE_INSTRUCTIONS = {
    "crop": "scale to cover the size, keeping the shape, and cut out the centre",
    "pad": "scale to fit inside the size, keeping the shape, and centre it on black (on grey after `graham`)",
    "stretch": "scale each side to the size",
}


class Rule(nn.Module):
    """Turns raw outputs into ranks, expected ranks and any class probabilities.

    This repeats `analysis.scoring.decisions` in operations that ONNX supports. The tests check that the two agree for
    every rule.
    """

    def __init__(self, description: ModelDescription) -> None:
        super().__init__()
        self.kind, self.rule = description.kind, description.rule
        self.ranks = torch.arange(len(description.classes), dtype=torch.float64)
        self.cuts = self.ranks[1:] - 0.5 if description.cuts is None else self.ranks.new_tensor(description.cuts)

    def forward(self, raw: Tensor) -> tuple[Tensor, ...]:
        if self.kind == "score":
            return (raw[:, None] > self.cuts).sum(dim=1), raw
        # codes[k, j] is 1 if class k lies above cut j. `above` will hold the probability of lying above each cut.
        codes = (self.ranks[:, None] > self.ranks[:-1]).double()
        if self.kind == "distribution":
            probabilities = raw.softmax(dim=1)
            above = probabilities @ codes
        else:
            above = 1 / (1 + (-raw).exp())
            # This running minimum makes the exceedances non-increasing, so that no class probability is negative.
            falling = torch.where(codes[1:] > 0, above[:, None, :], 1.0).amin(dim=2)
            probabilities = functional.pad(falling, (1, 0), value=1) - functional.pad(falling, (0, 1))
        expected = (probabilities * self.ranks).sum(dim=1)
        rules = {
            "mode": lambda: probabilities.argmax(dim=1),
            "rounded_mean": lambda: (expected[:, None] > self.cuts).sum(dim=1),
            "cut_points": lambda: (expected[:, None] > self.cuts).sum(dim=1),
            "median": lambda: (probabilities.cumsum(dim=1)[:, :-1] < 0.5).sum(dim=1),
            "least_cost": lambda: (probabilities @ (self.ranks[:, None] - self.ranks) ** 2).argmin(dim=1),
            "nearest_code": lambda: ((above[:, None, :] - codes) ** 2).sum(dim=2).argmin(dim=1),
            "first_below_half": lambda: ((above < 0.5).long().cumsum(dim=1) == 0).sum(dim=1),
            "count_above_half": lambda: (above > 0.5).sum(dim=1),
        }
        return rules[self.rule](), expected, probabilities


class _Whole(nn.Module):
    """A network and its rule. A blank image or case gets the rank -1. The last output is that of the `program`."""

    def __init__(self, network: Any, description: ModelDescription) -> None:
        super().__init__()
        self.network, self.rule, self.description = network, Rule(description), description

    def forward(self, given: Tensor, variables: Tensor | None = None) -> tuple[Tensor, ...]:
        model = self.description
        images, variables = (given[:, :0], given) if model.only_variables else (given, variables)
        if model.grades_cases:
            raw = self.network.grade(inner := self.network.features(images), variables=variables)
        else:
            raw = inner = self.network(images) if variables is None else self.network(images, variables=variables)
        rank, expected, *probabilities = self.rule(raw.double())
        if images.ndim > 2 and not is_of_earlier_format(model):
            spread = (images.float().amax(dim=(1, 2)) - images.float().amin(dim=(1, 2))).amax(dim=1)
            is_blank = (spread.amax(dim=0, keepdim=True) if model.grades_cases else spread) <= BLANK_WITHIN
            rank, expected = torch.where(is_blank, -1, rank), torch.where(is_blank, math.nan, expected)
        return rank, expected, *probabilities, inner


def write_onnx(folder: Path, model: Path, description: ModelDescription) -> None:
    """Write an MLflow model that runs in onnxruntime, with model.onnx and what is needed to call that directly."""
    if len(weights := read_weights(model)) > MAX_ONNX_BYTES:
        raise InputError(
            "this model's weights exceed 2 GB, which is all that one ONNX file holds. Export it without --onnx."
        )
    network, version = load_model(weights), version_columns(model)
    whole, parts = convert_to_onnx(network, description)
    whole.doc_string = version["model_version"] or ""
    onnx.helper.set_model_props(whole, {key: value for key, value in version.items() if value})
    content = whole.SerializeToString()
    description = description.model_copy(update={"onnx_hash": hashlib.sha256(content).hexdigest()})
    # `evaluate` reads the trials from the file of weights, which needs no tensors for that.
    artifacts = write_model(folder, safetensors.torch.save({}, metadata_of(weights)), description)
    (folder / "model.onnx").write_bytes(content)
    for name, part in parts.items():
        _point_at_weights(part, content)
        (artifacts / f"{name}.onnx").write_bytes(part.SerializeToString())
    # The model's own code replaces today's, so that both folders give the same answers.
    own_code = [] if is_of_earlier_format(description) else [f"{name}.py" for name in description.copied_modules]
    for file in (model / "artifacts" / name for name in (SEEN_IMAGES_FILE, version_name.FILE, *own_code)):
        if file.exists():
            shutil.copyfile(file, artifacts / file.name)
    _require_same_answers_as_torch(folder, network, description)
    _describe_graph(folder, model, description, [output.name for output in whole.graph.output])
    (folder / CARD_FILE).write_text(HOW_TO_CALL + (model / CARD_FILE).read_text("utf-8"), "utf-8")


def _point_at_weights(part: onnx.ModelProto, whole: bytes) -> None:
    """Replace each large tensor by its place in model.onnx, so that the folder holds the weights once."""
    start = 0
    for tensor in part.graph.initializer:  # They are in the same order in both, so each search is short.
        if len(data := tensor.raw_data) > LARGEST_OWN_TENSOR and (found := whole.find(data, start)) >= 0:
            onnx.external_data_helper.set_external_data(tensor, "model.onnx", start := found, len(data))
            tensor.ClearField("raw_data")


def _describe_graph(folder: Path, model: Path, description: ModelDescription, outputs: list[str]) -> None:
    """Write how to prepare the input of model.onnx, and the code that does so."""
    fitted = sorted({"calibration", "appearance"} & description.copied_modules.keys())
    settings = description.settings
    about_images = {
        "input": {
            "name": _input_name(description),
            "type": str(settings.image_type),
            "shape": [_first_axis(description), *settings.image_shape],
            **({} if settings.features else {"channels": "RGB"}),
        },
        "settings": description.preprocessing,
        "steps": list(_preprocessing_steps(description)),
        "exactly": _preparing_call(settings),
    }
    explanation = {
        **version_columns(model),
        **({} if description.only_variables else about_images),
        "outputs": outputs,
        **description.model_dump(include={"classes", "kind", "rule", *fitted}),
        **(description.model_dump(include={"variables"}) if description.variables else {}),
    }
    (folder / "preprocessing.json").write_text(json_text(explanation), encoding="utf-8")
    for name in description.copied_modules.keys() - {"decisions"}:  # The graph has the rule.
        source = folder if name in fitted else model  # Even a model of an earlier format reads files by its own code.
        shutil.copyfile(source / "artifacts" / f"{name}.py", folder / f"{name}.py")


def _input_name(description: ModelDescription) -> str:
    return "variables" if description.only_variables else "features" if description.settings.features else "pixels"


def _example_inputs(count: int, network: nn.Module, description: ModelDescription) -> dict[str, Tensor]:
    """Return the graph's inputs, by their names, for `count` images."""
    images = (
        {} if description.only_variables else {_input_name(description): example_images(count, description.settings)}
    )
    return images | example_variables(1 if description.grades_cases else count, network)


def _first_axis(description: ModelDescription) -> str:
    return "images_of_one_case" if description.grades_cases else "batch"


def _preparing_call(settings: Preprocessing) -> str:
    given = "file_bytes, preprocessing.Preprocessing(**settings)"
    if settings.features:
        return f"feature_files.read_features({given}), from feature_files.py"
    if settings.depth:
        return f"volumes.prepare_volume({given}, preprocessing).images, from volumes.py"
    return f"preprocessing.prepare({given}), from preprocessing.py"


def _preprocessing_steps(description: ModelDescription) -> Iterator[str]:
    if description.settings.features:
        yield "read a row of features for each tile, from the encoder that made the study's"
    elif description.settings.depth:
        yield "orient the volume, slice it in the plane, apply the window, and bring it to the size and spacing"
        yield "give each slice as 8-bit grey in all three channels, and keep a volume's slices together and in order"
    else:
        yield from _steps_for_a_picture(description.preprocessing)
    if description.grades_cases:
        yield "join the images of all the files of one case along the first axis, and make one call for each case"


def _steps_for_a_picture(settings: dict[str, Any]) -> Iterator[str]:
    yield "decode, turn upright by the EXIF orientation, put any transparency on black, and convert to 8-bit RGB"
    yield "for DICOM, apply the modality and VOI transforms (or the window in the settings), and invert MONOCHROME1"
    if settings.get("exact_levels"):
        yield "make DICOM's pixels square, and convert a colour profile to sRGB"
    if settings["fundus"] != "none":
        yield "cut out the square around the fundus"
    if settings["fundus"] == "graham":
        yield "subtract the local mean colour (Graham 2015)"
    yield f"{RESIZE_INSTRUCTIONS[settings['resize']]}, with Pillow's bilinear filter"
    yield "pass the values 0 to 255 as they are: the model scales and normalises them"


def convert_to_onnx(
    network: nn.Module, description: ModelDescription
) -> tuple[onnx.ModelProto, dict[str, onnx.ModelProto]]:
    """Return the graph whose first output is the name of the predicted class, and the parts that `grader` runs."""
    names = ["rank", "expected_rank"] if description.kind == "score" else ["rank", "expected_rank", "probabilities"]
    inputs = list(_example_inputs(1, network, description))
    further: dict[str, Any] = {}
    if description.grades_cases:
        further["of_all_rows"] = example_variables(1, network)
    elif not description.only_variables:
        further["of_each_row"] = partial(example_variables, network=network)

    def example(count: int) -> Tensor:
        return _example_inputs(count, network, description)[inputs[0]]

    traced = export_program(_Whole(network, description), example, description.images_per_row, **further)
    model = _converted(traced, inputs, [*names, "inner"])
    parts = {"program": Extractor(model).extract_model(inputs[:1] if description.grades_cases else inputs, ["inner"])}
    if description.grades_cases:
        parts["pooling"] = _converted(export_pooling(network, description), ["rows", *inputs[1:]], ["raw", "shares"])
    model.graph.output.pop()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = _first_axis(description)
    if not description.grades_cases:
        for value in [*model.graph.input, *model.graph.output]:
            value.type.tensor_type.shape.dim[0].dim_param = "batch"
    text, classes = onnx.TensorProto.STRING, np.array([*description.classes, ""], dtype=object)  # "" is for -1.
    model.graph.initializer.append(onnx.numpy_helper.from_array(classes, "classes"))
    model.graph.node.append(onnx.helper.make_node("Gather", ["classes", "rank"], ["label"]))
    model.graph.output.insert(
        0, onnx.helper.make_tensor_value_info("label", text, [1 if description.grades_cases else "batch"])
    )
    return model, parts


def _converted(traced: Traced, inputs: list[str], outputs: list[str]) -> onnx.ModelProto:
    aten: Any = torch.ops.aten
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = traced.exported.run_decompositions(
            {aten.log_sigmoid.default: _log_sigmoid, aten.special_log_ndtr.default: _log_normal_cdf}
        )
        try:
            exported: Any = torch.onnx.export(program, input_names=inputs, output_names=outputs, verbose=False)
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).splitlines()[0]
            raise InputError(f"this network cannot be converted to ONNX: {cause}") from error
    model = exported.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # These hold stack traces, which would reveal this machine's folders.
    return model


def _log_sigmoid(values: Tensor) -> Tensor:
    """Compute log(sigmoid(x)) stably. The exporter's version rounds the sigmoid to zero for very negative x."""
    return values.clamp(max=0) - (1 + (-values.abs()).exp()).log()


def _log_normal_cdf(values: Tensor) -> Tensor:
    """Approximate the logarithm of the normal distribution function, for which ONNX has no operator.

    This is formula 26.2.17 of Abramowitz and Stegun, whose error in the probability is below 7.5e-8.
    """
    t = 1 / (1 + 0.2316419 * values.abs())
    series = t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    log_tail = series.log() - values**2 / 2 - math.log(2 * math.pi) / 2
    return torch.where(values < 0, log_tail, (1 - log_tail.exp()).log())


def _require_same_answers_as_torch(folder: Path, network: nn.Module, description: ModelDescription) -> None:
    session, served = onnxruntime.InferenceSession(folder / "model.onnx"), Grader.load(folder / "artifacts")
    for count in TRIED_BATCH_SIZES:
        inputs = _example_inputs(count * description.images_per_row, network, description)
        images = torch.empty(count, 0) if description.only_variables else inputs[_input_name(description)]
        with torch.no_grad():
            wanted = served.interpret(network(images, variables=inputs.get("variables")).numpy())
        arrays = {name: each.numpy() for name, each in inputs.items()}
        ranks, expected = session.run(["rank", "expected_rank"], arrays)
        raw = served.pool(served.run(images.numpy(), encoded := arrays.get("variables")), encoded)[0]
        agrees = np.allclose(
            [expected, served.interpret(raw).expected_ranks], wanted.expected_ranks, TOLERANCE, TOLERANCE
        )
        if not (agrees and np.array_equal(ranks, RULES[description.rule].decide(wanted))):
            raise InputError("this network gives different answers in onnxruntime and in torch, so it was not exported")

"""Convert a model to ONNX. The graph includes the decision rule, so it outputs classes.

The graph of a model of cases takes all the images of one case, and gives one answer.
"""

import logging
import math
import shutil
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn
from torch.nn import functional

from analysis.errors import InputError
from analysis.scoring.appearance import BLANK_WITHIN
from analysis.scoring.decisions import RULES, Outputs
from orchestrator.models.description import CARD_FILE, ModelDescription
from orchestrator.models.earlier_formats import is_of_earlier_format
from orchestrator.models.exported_program import TRIED_BATCH_SIZES, example_images, example_variables, export_program
from orchestrator.models.model_folder import json_text, read_weights
from orchestrator.models.version_name import version_columns
from trainables.data.preprocessing import Preprocessing
from trainables.training.ensemble import load_model

# ONNX is compared with torch on images of noise. The tolerance is loose, as outputs on noise can be very large.
TOLERANCE = 1e-3
MAX_ONNX_BYTES = 2 * 10**9
RESIZE_INSTRUCTIONS = {
    "crop": "scale to cover the size, keeping the shape, and cut out the centre",
    "pad": "scale to fit inside the size, keeping the shape, and centre it on black (on grey after `graham`)",
    "stretch": "scale each side to the size",
}


class NetworkWithRule(nn.Module):
    """A network followed by its decision rule. It returns ranks, expected ranks and any class probabilities.

    This repeats `analysis.scoring.decisions` in operations that ONNX supports. The tests check that the two agree for
    every rule.
    """

    def __init__(self, network: nn.Module, description: ModelDescription) -> None:
        super().__init__()
        self.network, self.kind, self.rule = network, description.kind, description.rule
        self.ranks = torch.arange(len(description.classes), dtype=torch.float64)
        self.cuts = self.ranks[1:] - 0.5 if description.cuts is None else self.ranks.new_tensor(description.cuts)

    def forward(self, pixels: Tensor, variables: Tensor | None = None) -> tuple[Tensor, ...]:
        raw = (self.network(pixels) if variables is None else self.network(pixels, variables=variables)).double()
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


class NoGradeIfBlank(nn.Module):
    """Gives a blank image or case the rank -1 and no expected rank, where the served model gives an error."""

    def __init__(self, grader: NetworkWithRule, grades_cases: bool) -> None:
        super().__init__()
        self.grader, self.grades_cases = grader, grades_cases

    def forward(self, pixels: Tensor, variables: Tensor | None = None) -> tuple[Tensor, ...]:
        (rank, expected, *probabilities), values = self.grader(pixels, variables), pixels.float()
        spread = (values.amax(dim=(1, 2)) - values.amin(dim=(1, 2))).amax(dim=1)
        is_blank = (spread.amax(dim=0, keepdim=True) if self.grades_cases else spread) <= BLANK_WITHIN
        return torch.where(is_blank, -1, rank), torch.where(is_blank, math.nan, expected), *probabilities


class WithoutImages(nn.Module):
    """Takes the variables alone, for a network that looks at nothing else."""

    def __init__(self, grader: NetworkWithRule) -> None:
        super().__init__()
        self.grader = grader

    def forward(self, variables: Tensor) -> tuple[Tensor, ...]:
        return self.grader(variables[:, :0], variables)


def write_onnx(folder: Path, model: Path, description: ModelDescription) -> None:
    """Write model.onnx to a new folder, with the model's card and code, and with how to prepare the graph's input."""
    if len(weights := read_weights(model)) > MAX_ONNX_BYTES:
        raise InputError(
            "this model's weights exceed 2 GB, which is all that one ONNX file holds. Export it without --onnx."
        )
    folder.mkdir()
    network, version = load_model(weights), version_columns(model)
    converted = convert_to_onnx(network, description)
    converted.doc_string = version["model_version"] or ""
    onnx.helper.set_model_props(converted, {key: value for key, value in version.items() if value})
    onnx.save(converted, folder / "model.onnx")
    _require_same_answers_as_torch(folder / "model.onnx", network, description)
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
        **version,
        **({} if description.only_variables else about_images),
        "outputs": [output.name for output in converted.graph.output],
        **description.model_dump(include={"classes", "kind", "rule", *fitted}),
        **(description.model_dump(include={"variables"}) if description.variables else {}),
    }
    (folder / "preprocessing.json").write_text(json_text(explanation), encoding="utf-8")
    for name, module in description.copied_modules.items():
        if name != "decisions":  # The graph has the rule. Files are read by the model's own code, not by today's.
            source = str(module.__file__) if name in fitted else model / "artifacts" / f"{name}.py"
            shutil.copyfile(source, folder / f"{name}.py")
    card = (model / CARD_FILE).read_text(encoding="utf-8")
    (folder / CARD_FILE).write_text(_how_to_call(description) + card if "appearance" in fitted else card, "utf-8")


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


def _how_to_call(description: ModelDescription) -> str:
    text = Path(__file__).with_name("onnx_card.md.jinja").read_text("utf-8")
    values = {
        "settings": description.settings,
        "files_per_case": description.grades_cases and description.files_per_case,
        "has_variables": bool(description.variables),
        "has_images": not description.only_variables,
    }
    return jinja2.Template(text, trim_blocks=True).render(values, input=_input_name(description)) + "\n\n"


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


def convert_to_onnx(network: nn.Module, description: ModelDescription) -> onnx.ModelProto:
    """Return the network and its rule as an ONNX graph, whose first output is the name of the predicted class."""
    names = ["rank", "expected_rank"] if description.kind == "score" else ["rank", "expected_rank", "probabilities"]
    grader = NetworkWithRule(network, description)
    grades_all = is_of_earlier_format(description) or description.settings.features
    whole: nn.Module = grader if grades_all else NoGradeIfBlank(grader, description.grades_cases)
    inputs = list(_example_inputs(1, network, description))
    further: dict[str, Any] = {"of_each_row": partial(example_variables, network=network)}
    if description.only_variables:
        whole, further = WithoutImages(grader), {}
    elif description.grades_cases:
        further = {"of_all_rows": example_variables(1, network)}

    def example(count: int) -> Tensor:
        return _example_inputs(count, network, description)[inputs[0]]

    aten: Any = torch.ops.aten
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = export_program(whole, example, description.images_per_row, **further).exported.run_decompositions(
            {aten.log_sigmoid.default: _log_sigmoid, aten.special_log_ndtr.default: _log_normal_cdf}
        )
        try:
            exported: Any = torch.onnx.export(program, input_names=inputs, output_names=names, verbose=False)
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).splitlines()[0]
            raise InputError(f"this network cannot be converted to ONNX: {cause}") from error
    model = exported.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # These hold stack traces, which would reveal this machine's folders.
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


def _require_same_answers_as_torch(file: Path, network: nn.Module, description: ModelDescription) -> None:
    session, cuts = onnxruntime.InferenceSession(file), description.cuts
    for count in TRIED_BATCH_SIZES:
        inputs = _example_inputs(count * description.images_per_row, network, description)
        images = torch.empty(count, 0) if description.only_variables else inputs[_input_name(description)]
        with torch.no_grad():
            raw = network(images, variables=inputs.get("variables")).numpy()
        torch_outputs = Outputs(
            description.kind, raw, len(description.classes), None if cuts is None else np.array(cuts)
        )
        ranks, expected = session.run(["rank", "expected_rank"], {name: each.numpy() for name, each in inputs.items()})
        agrees = np.allclose(expected, torch_outputs.expected_ranks, rtol=TOLERANCE, atol=TOLERANCE)
        if not (agrees and np.array_equal(ranks, RULES[description.rule].decide(torch_outputs))):
            raise InputError("this network gives different answers in onnxruntime and in torch, so it was not exported")

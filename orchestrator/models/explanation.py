"""Find the parts of an image on which a model's grade rests, and draw them.

Each part of the image is blurred in turn (Captum's occlusion). That needs no gradients and no choice of a layer, so it
means the same for convolutional networks, transformers, ensembles and a plugin's network.
"""

import io

import numpy as np
import torch
from captum.attr import Occlusion
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from PIL import Image, ImageFilter

from orchestrator.models.served_model import Grader

IMAGES_AT_ONCE = 8


def occlusion_map(grader: Grader, pixels: np.ndarray, windows: int) -> np.ndarray:
    """Return, for each pixel, by how many grades its surroundings raise the model's expected grade.

    The shorter side of the image holds `windows` windows, and each is moved by half of its width.
    """
    height, width = pixels.shape[:2]
    side = max(min(height, width) // windows, 1)
    blurred = np.asarray(Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(side)))

    def expected_ranks(batch: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(grader.interpret(grader.run(batch.to(torch.uint8))).expected_ranks)

    image, baseline = (torch.tensor(each[None], dtype=torch.float32) for each in (pixels, blurred))
    step = max(side // 2, 1)
    changes = Occlusion(expected_ranks).attribute(
        image, (side, side, 3), strides=(step, step, 3), baselines=baseline, perturbations_per_eval=IMAGES_AT_ONCE
    )
    return changes[0, :, :, 0].numpy()


def peak_of(changes: np.ndarray) -> tuple[int, int]:
    """Return the row and column in the middle of the patch that changes the grade the most."""
    rows, columns = np.nonzero(np.abs(changes) == np.abs(changes).max())
    return int(rows[len(rows) // 2]), int(np.median(columns[rows == rows[len(rows) // 2]]))


def draw_explanation(pixels: np.ndarray, changes: np.ndarray, title: str) -> bytes:
    """Return a PNG of the image as the model saw it, beside the same image under the map."""
    figure = Figure(figsize=(9, min(max(4 * pixels.shape[0] / pixels.shape[1], 2), 8) + 0.6), layout="constrained")
    plain, marked = figure.subplots(1, 2)
    plain.imshow(pixels)
    marked.imshow(pixels.mean(axis=2), cmap="gray", vmin=0, vmax=255)
    # A small change stays pale, so that an image on which nothing matters does not look as if something did.
    largest = max(float(np.abs(changes).max()), 0.05)
    colours = ScalarMappable(Normalize(-largest, largest), "RdBu_r")
    # Where nothing changes, the map is transparent and does not hide the image.
    marked.imshow(colours.to_rgba(changes, alpha=0.8 * np.sqrt(np.abs(changes) / largest)), interpolation="bilinear")
    figure.colorbar(colours, ax=marked, label="lowers (blue) or raises (red)\nthe expected grade", shrink=0.8)
    figure.suptitle(title, parse_math=False)
    for axes in (plain, marked):
        axes.set_axis_off()
    figure.savefig(file := io.BytesIO(), format="png", dpi=130)
    return file.getvalue()
